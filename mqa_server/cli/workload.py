"""Decode calls of a given shape on a temporary cache of random data, for `tune` and `bench`."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Annotated, Any

import ml_dtypes
import numpy as np
import typer

from mqa_client import Client, Limits, NotFound
from mqa_client.wire.tensors import Array
from mqa_kernels import MAX_K, InvalidArgument
from mqa_kernels.checks import check_choice, check_int
from mqa_server.caches.spec import Spec
from mqa_server.engine.staging import numpy_dtype
from mqa_server.operations.families import KERNELS
from mqa_server.operations.family import CallShape

OPERATIONS = ("logits", "select", "attend")
PATHS = ("unary", "stream", "lane", "tcp")
DISTINCT_BYTES = 32 << 20
"""How much random data is sent for a layer. The server copies it into the other blocks."""


@dataclass(frozen=True, kw_only=True)
class Shape:
    """`batch` sequences of `context` keys, with `next_n` query rows to each."""

    operation: str = "select"
    format: str | None = None
    """An index cache's format, or a KV cache's dtype. None, here and below, is the usual one."""
    layout: str = "plain"
    heads: int = 64
    kv_heads: int = 8
    head_dim: int | None = None
    block_size: int | None = None
    token_scales: bool = False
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
        for name in ("heads", "next_n", "batch", "layers"):
            check_int(name, getattr(self, name), 1, 2**20)
        check_int("context", self.context, self.next_n, 2**31 - 1)
        check_int("k", self.k, 1, MAX_K)
        if self.window is not None:
            check_int("window", self.window, 1, 2**31 - 1)
        for name in ("window", "token_scales"):
            if getattr(self, name) and name not in _names(self.operation):
                users = " and ".join(other for other in OPERATIONS if name in _names(other))
                raise InvalidArgument(f"{name} is for {users}, not {self.operation}")
        _ = self.spec

    @cached_property
    def spec(self) -> Spec:
        family, _ = KERNELS[self.operation]
        return family.spec(**{**family.usual_spec, **self._given(family.spec)})

    @property
    def cache_options(self) -> dict[str, Any]:
        """Arguments for the client's function that creates such a cache."""
        return self.spec.byte_format

    @property
    def call_options(self) -> dict[str, Any]:
        return self._given(KERNELS[self.operation][1])

    def _given(self, kind: Any) -> dict[str, Any]:
        """Our values for the fields of a dataclass."""
        ours = vars(self) | {"dtype": self.format}
        return {f.name: ours[f.name] for f in fields(kind) if ours.get(f.name) is not None}

    @property
    def rows(self) -> int:
        return self.batch * self.next_n

    @property
    def longest(self) -> int:
        return min(self.context, self.window or self.context)

    @property
    def num_blocks(self) -> int:
        return self.batch * -(-self.context // int(self.spec.block_layout.block_size))


def _names(operation: str) -> set[str]:
    """The options of an operation, and of its kind of cache."""
    family, kind = KERNELS[operation]
    return {field.name for field in (*fields(family.spec), *fields(kind))}


@dataclass(frozen=True)
class Workload:
    shape: Shape
    cache: Any
    batch: dict[str, Array]
    """The arguments that a step's layers share."""
    arguments: dict[str, Any]
    """The rest of a call's arguments, less `layer`."""

    def on(self, client: Client) -> "Workload":
        """The same calls on the same cache, through another client."""
        find = getattr(client, f"{self.shape.spec.kind}_cache")
        return replace(self, cache=find(self.cache.info.name))

    def call(self, layer: int = 0, **options: Any) -> Any:
        """One whole call, outside any step. `options` are further arguments, like `split_kv`."""
        method = getattr(self.cache, self.shape.operation)
        return method(layer=layer, **self.batch, **self.arguments, **options)

    @contextmanager
    def step(self, path: str) -> Iterator[Callable[..., Any]]:
        """Yields a function like `call` that uses `path`. The client must come from `connect`."""
        if path == "unary":
            yield self.call
            return
        with self.cache.step(**self.batch) as step:
            method = getattr(step, self.shape.operation)
            yield lambda layer=0, **options: method(layer=layer, **self.arguments, **options)


def connect(address: str, path: str = "unary", **access: Any) -> Client:
    check_choice("path", path, PATHS)
    return Client(address, lane="tcp" if path == "tcp" else path == "lane", **access)


@contextmanager
def temporary_workload(client: Client, shape: Shape, seed: int = 0) -> Iterator[Workload]:
    """Creates and fills a cache, and deletes it afterwards."""
    limits, random = client.info().limits, np.random.default_rng(seed)
    check_int("batch × next_n", shape.rows, 1, limits.max_rows)
    name = f"workload-{uuid.uuid4().hex}"
    create = getattr(client, f"create_{shape.spec.kind}_cache")
    try:
        cache = create(
            name, layers=shape.layers, num_blocks=shape.num_blocks, **shape.cache_options
        )
        _fill(cache, shape, limits, random)
        yield Workload(shape, cache, _batch(shape, random), _arguments(shape, random))
    finally:
        # By name, because the cache may exist even if `create` was interrupted.
        with suppress(NotFound):
            client.delete_cache(name)


def _normal(random: np.random.Generator, *size: int, dtype: Any = ml_dtypes.bfloat16) -> Array:
    return random.standard_normal(size, np.float32).astype(dtype)


def _tokens(shape: Shape, count: int, random: np.random.Generator) -> dict[str, Array]:
    return {name: _normal(random, count, *size) for name, size in shape.spec.token_shapes.items()}


def _fill(cache: Any, shape: Shape, limits: Limits, random: np.random.Generator) -> None:
    block_size = shape.spec.block_layout.block_size
    token_bytes = sum(array.nbytes for array in _tokens(shape, 1, random).values())
    blocks = min(shape.num_blocks, max(1, DISTINCT_BYTES // (token_bytes * block_size)))
    chunk = max(1, min(limits.max_rows, limits.max_request_bytes // (2 * token_bytes)))
    for first in range(0, blocks * block_size, chunk):
        slots = np.arange(first, min(first + chunk, blocks * block_size))
        tokens = _tokens(shape, len(slots), random)
        for layer in range(shape.layers):
            cache.write(layer=layer, slots=slots, **tokens)
    for first in range(blocks, shape.num_blocks, blocks):
        targets = np.arange(first, min(first + blocks, shape.num_blocks))
        cache.copy_blocks(source_ids=targets - first, target_ids=targets)


def _batch(shape: Shape, random: np.random.Generator) -> dict[str, Array]:
    # `_fill` repeats its data. Neighbouring blocks give a sequence the fewest repeated keys.
    blocks = np.arange(shape.num_blocks, dtype=np.int32).reshape(shape.batch, -1)
    tables = random.permuted(blocks, axis=1)
    batch = {"block_tables": tables, "context_lens": np.full(shape.batch, shape.context, np.int32)}
    if shape.append:
        block_size = shape.spec.block_layout.block_size
        block, place = np.divmod(np.arange(shape.context - shape.next_n, shape.context), block_size)
        batch["slots"] = (tables[:, block].astype(np.int64) * block_size + place).ravel()
    return batch


def _arguments(shape: Shape, random: np.random.Generator) -> dict[str, Any]:
    arguments: dict[str, Any] = _tokens(shape, shape.rows, random) if shape.append else {}
    family, _ = KERNELS[shape.operation]
    for name, row in family.row_types(shape.spec, CallShape(heads=shape.heads)).items():
        arguments[name] = _normal(random, shape.rows, *row.shape[1:], dtype=numpy_dtype(row.dtype))
    return arguments | shape.call_options


def _option(help: str, *flags: str) -> Any:
    return typer.Option(*flags, help=help, rich_help_panel="Shape")


Operation = Annotated[str, _option("logits, select or attend.")]
Format = Annotated[
    str | None, _option("By default fp8_e4m3fn, or bfloat16 for attend.", "--format", "--dtype")
]
Layout = Annotated[str, _option("plain or shuffled; for attend, also shuffled_keys.")]
Heads = Annotated[int, _option("Query heads.")]
KVHeads = Annotated[int, _option("For attend: key and value heads.")]
HeadDim = Annotated[int | None, _option("By default 128, or 64 for attend.")]
BlockSize = Annotated[int | None, _option("By default 64, or 128 for attend in FP8.")]
TokenScales = Annotated[bool, _option("For attend in FP8: a scale to each key and value.")]
TopK = Annotated[int, _option("For select: keys to choose.")]
Window = Annotated[int | None, _option("For attend: the keys that a row sees.")]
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
