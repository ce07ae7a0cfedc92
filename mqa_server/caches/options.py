"""What a cache is created with."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

import numpy as np

from mqa_kernels import InvalidArgument
from mqa_kernels.checks import check_int
from mqa_server.caches.descales import Descales
from mqa_server.caches.spec import Spec

MAX_NAME_LENGTH = 128
MAX_LAYERS = 1024
IDLE_SECONDS = 0.1, 1e9
"""The least and the most."""


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """Making one runs the checks that do not depend on the server's limits or other caches."""

    name: str
    spec: Spec
    layers: int
    num_blocks: int
    given_descales: dict[str, list[float]] = field(default_factory=dict)
    idle_seconds: float | None = None
    descales: Descales = field(init=False)

    def __post_init__(self) -> None:
        check_int("layers", self.layers, 1, MAX_LAYERS)
        check_int("num_blocks", self.num_blocks, 1, 2**31 // self.spec.block_layout.block_size - 1)
        checked_name(self.name)
        least, most = IDLE_SECONDS
        if self.idle_seconds is not None and not least <= self.idle_seconds <= most:
            raise InvalidArgument(
                f"idle_seconds is {self.idle_seconds}; it must be from {least:g} to {most:g}"
            )
        descales = Descales.of(self.given_descales, self.spec, self.layers)
        object.__setattr__(self, "descales", descales)

    def difference_from(self, wanted: "CacheOptions") -> str | None:
        """The first thing, in words, that keeps this cache from standing in for the wanted one."""
        pairs = zip(self._facts(), wanted._facts(), strict=True)
        return next((f"{what} is {x}, not {y}" for (what, x), (_, y) in pairs if x != y), None)

    def _facts(self) -> Iterator[tuple[str, object]]:
        """The kind and the layers come first, as they decide which facts follow."""
        yield from (("kind", self.spec.kind), ("layers", self.layers))
        yield from (("num_blocks", self.num_blocks), *asdict(self.spec).items())
        for name in self.spec.descale_names:
            if not self.descales:
                yield name, None
            for layer, value in enumerate(self.descales.by_name.get(name, ())):
                yield f"{name}[{layer}]", str(np.float32(value))


def checked_name(name: str) -> str:
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise InvalidArgument(
            f"name is {name[: MAX_NAME_LENGTH + 1]!r}; "
            f"it must be 1 to {MAX_NAME_LENGTH} printable characters"
        )
    return name
