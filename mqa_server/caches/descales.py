"""The scales that an FP8 cache was created with. Its calls then need not give them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from mqa_kernels import InvalidArgument
from mqa_kernels.checks import check_float
from mqa_server.caches.spec import Spec


@dataclass(frozen=True)
class Descales:
    by_name: Mapping[str, list[float]] = field(default_factory=dict)
    """A value for each layer, under each of the spec's `descale_names`. It is empty for a cache
    that leaves its scales to the caller."""

    @classmethod
    def of(cls, given: Mapping[str, Sequence[float]], spec: Spec, layers: int) -> Self:
        """Each name has one value for all layers, or one for each. A name left out has 1."""
        for name, values in given.items():
            if name not in spec.descale_names:
                takes = " and ".join(spec.descale_names) or "no descale"
                raise InvalidArgument(f"{name} is set; {spec} takes {takes}")
            if len(values) not in (1, layers):
                raise InvalidArgument(
                    f"{name} has {len(values)} values; it must have 1, or one for each of the "
                    f"{layers} layers"
                )
            for layer, value in enumerate(values):
                check_float(f"{name}[{layer}]" if len(values) > 1 else name, value)
        names = spec.descale_names if given else ()
        # In float32, so that they equal the same numbers in a request.
        return cls({n: np.full(layers, given.get(n, 1), np.float32).tolist() for n in names})

    def __bool__(self) -> bool:
        return bool(self.by_name)

    @cached_property
    def packed(self) -> list[bytes]:
        """The scales of each layer as bytes, or an empty list."""
        return [np.array(row).tobytes() for row in zip(*self.by_name.values(), strict=True)]

    def of_layer(self, layer: int) -> dict[str, float]:
        return {name: values[layer] for name, values in self.by_name.items()}

    def added_to(self, scalars: Mapping[str, float], layer: int) -> dict[str, float]:
        """A call may repeat the layer's scales. Any others would misread its keys."""
        own = self.of_layer(layer)
        for name, value in own.items():
            if scalars.get(name, value) != value:
                raise InvalidArgument(
                    f"{name} is {np.float32(scalars[name])!s}; layer {layer} of this cache was "
                    f"created with {np.float32(value)!s}, so give that or leave it out"
                )
        return {**scalars, **own}

    def check_blocks(self, theirs: Mapping[str, Sequence[float]], layer: int) -> None:
        """Refuses blocks that were stored under other scales than this layer's."""
        own = self.of_layer(layer)
        for name, values in theirs.items():
            if list(values) != [own.get(name, 1.0)]:
                found = ", ".join(map(str, np.array(values[:4], np.float32)))
                ours = np.float32(own[name]) if name in own else "none"
                raise InvalidArgument(
                    f"the blocks have a {name} of {found}; layer {layer} of this cache was "
                    f"created with {ours!s}"
                )
