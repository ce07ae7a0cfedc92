"""The shape of the decode calls that `tune` and `bench` make, and the options that give it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import typer

from mqa_kernels import MAX_K, InvalidArgument
from mqa_kernels.checks import check_choice, check_int
from mqa_server.caches.spec import Spec
from mqa_server.operations.families import TUNED
from mqa_server.operations.family import Family, KernelOperation
from mqa_server.operations.latent.call import SPARSE


class Kind(NamedTuple):
    """What a value of `--operation` calls."""

    method: str
    """The client's."""
    tuned_as: str
    options: tuple[str, ...]
    """Those that it takes, of the options that not every kind does."""

    @property
    def family(self) -> Family:
        return TUNED[self.tuned_as][0]

    @property
    def operation(self) -> type[KernelOperation]:
        return TUNED[self.tuned_as][1]


_BLOCKS = ("layout", "head_dim")
OPERATIONS = {
    "logits": Kind("logits", "logits", _BLOCKS),
    "select": Kind("select", "select", _BLOCKS),
    "attend": Kind("attend", "attend", (*_BLOCKS, "window", "token_scales")),
    "latent_attend": Kind("attend", "latent_attend", ("window",)),
    "sparse_attend": Kind("attend", SPARSE, ()),
    "select_attend": Kind("select_attend", SPARSE, (*_BLOCKS, "index_format", "index_heads")),
}


@dataclass(frozen=True, kw_only=True)
class Shape:
    """`batch` sequences of `context` keys, with `next_n` query rows to each."""

    operation: str = "select"
    format: str | None = None
    """A cache's format, or a KV cache's dtype. None, here and below, is the usual one."""
    layout: str = "plain"
    heads: int = 64
    kv_heads: int = 8
    head_dim: int | None = None
    block_size: int | None = None
    token_scales: bool = False
    index_format: str | None = None
    index_heads: int = 64
    k: int = 2048
    window: int | None = None
    next_n: int = 1
    batch: int = 1
    context: int = 8192
    layers: int = 1
    append: bool = False
    """Whether each call first writes its rows' own keys."""

    def __post_init__(self) -> None:
        check_choice("operation", self.operation, OPERATIONS)
        for name in ("heads", "index_heads", "next_n", "batch", "layers"):
            check_int(name, getattr(self, name), 1, 2**20)
        check_int("context", self.context, self.next_n, 2**31 - 1)
        check_int("k", self.k, 1, MAX_K)
        if self.window is not None:
            check_int("window", self.window, 1, 2**31 - 1)
        for field in fields(self):
            users = [name for name, kind in OPERATIONS.items() if field.name in kind.options]
            if users and self.operation not in users and getattr(self, field.name) != field.default:
                wanted = " and ".join(users)
                raise InvalidArgument(f"{field.name} is for {wanted}, not {self.operation}")
        _ = self.spec, self.index

    @property
    def kind(self) -> Kind:
        return OPERATIONS[self.operation]

    @cached_property
    def spec(self) -> Spec:
        family = self.kind.family
        return family.spec(**{**family.usual_spec, **self._given(family.spec)})

    @property
    def index(self) -> "Shape | None":
        """The selection that each call makes first, on an index cache of its own."""
        if self.operation != "select_attend":
            return None
        shared = (*_BLOCKS, "k", "next_n", "batch", "context", "layers", "append")
        return Shape(
            format=self.index_format,
            heads=self.index_heads,
            block_size=self.spec.block_layout.block_size,
            **{name: getattr(self, name) for name in shared},
        )

    @property
    def cache_options(self) -> dict[str, Any]:
        """Arguments for the client's function that creates such a cache."""
        return self.spec.byte_format

    @property
    def call_options(self) -> dict[str, Any]:
        return {} if self.kind.tuned_as == SPARSE else self._given(self.kind.operation)

    def _given(self, kind: Any) -> dict[str, Any]:
        """Our values for the fields of a dataclass."""
        ours = vars(self) | {"dtype": self.format}
        return {f.name: ours[f.name] for f in fields(kind) if ours.get(f.name) is not None}

    @property
    def rows(self) -> int:
        return self.batch * self.next_n

    @property
    def longest(self) -> int:
        """The most keys that a row sees."""
        most = self.k if self.kind.tuned_as == SPARSE else self.window
        return min(self.context, most or self.context)

    @property
    def num_blocks(self) -> int:
        return self.batch * -(-self.context // int(self.spec.block_layout.block_size))


def _option(help: str, *flags: str) -> Any:
    return typer.Option(*flags, help=help, rich_help_panel="Shape")


Operation = Annotated[str, _option(f"One of {', '.join(OPERATIONS)}.")]
Format = Annotated[
    str | None,
    _option("By default fp8_e4m3fn for logits and select, or bfloat16.", "--format", "--dtype"),
]
Layout = Annotated[str, _option("plain or shuffled; for attend, also shuffled_keys.")]
Heads = Annotated[int, _option("Query heads.")]
KVHeads = Annotated[int, _option("For attend: key and value heads.")]
HeadDim = Annotated[int | None, _option("By default 128 in an index cache, or 64 for attend.")]
BlockSize = Annotated[int | None, _option("By default 64, or 128 for attend in FP8.")]
TokenScales = Annotated[bool, _option("For attend in FP8: a scale to each key and value.")]
IndexFormat = Annotated[str | None, _option("For select_attend: by default fp8_e4m3fn.")]
IndexHeads = Annotated[int, _option("For select_attend: the indexer's query heads.")]
TopK = Annotated[int, _option("For select, sparse_attend and select_attend: keys to choose.")]
Window = Annotated[int | None, _option("For attend and latent_attend: the keys that a row sees.")]
NextN = Annotated[int, _option("Query rows to a sequence.")]
Batches = Annotated[list[int] | None, _option("Sequences; by default 1. May be repeated.")]
Contexts = Annotated[
    list[int] | None, _option("Keys in a sequence; by default 8192. May be repeated.")
]


def shapes_of(options: Mapping[str, Any]) -> list[Shape]:
    """From a command's options: every batch size with every context length, smallest first."""
    given = {field.name: options[field.name] for field in fields(Shape) if field.name in options}
    batches, contexts = given.pop("batch") or [Shape.batch], given.pop("context") or [Shape.context]
    return [
        Shape(**given, batch=batch, context=context)
        for batch in sorted(set(batches))
        for context in sorted(set(contexts))
    ]
