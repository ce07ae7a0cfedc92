"""Decode calls of a given shape on temporary caches of random data, for `tune` and `bench`."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from mqa_client import Client, Limits, NotFound
from mqa_client.wire.tensors import Array
from mqa_kernels.checks import check_choice, check_int
from mqa_server.cli.shape import Shape
from mqa_server.engine.staging import numpy_dtype
from mqa_server.operations.family import CallShape
from mqa_server.operations.latent.select_attend import INDEX_NAMES

PATHS = ("unary", "stream", "lane", "tcp")
DISTINCT_BYTES = 32 << 20
"""How much random data is sent for a layer. The server copies it into the other blocks."""
SOFTMAX_SCALE = 1 / 16
"""For latent attention, which has no default. It is GLM-5's."""


@dataclass(frozen=True)
class Workload:
    shape: Shape
    cache: Any
    batch: dict[str, Array]
    """The arguments that a step's layers share."""
    arguments: dict[str, Any]
    """The rest of a call's arguments, less `layer`."""
    other_caches: tuple[Any, ...] = ()

    def on(self, client: Client) -> "Workload":
        """The same calls on the same cache, through another client."""
        find = getattr(client, f"{self.shape.spec.kind}_cache")
        return replace(self, cache=find(self.cache.info.name))

    def call(self, layer: int = 0, **options: Any) -> Any:
        """One whole call, outside any step. `options` are further arguments, like `split_kv`."""
        method = getattr(self.cache, self.shape.kind.method)
        return method(*self.other_caches, layer=layer, **self.batch, **self.arguments, **options)

    @contextmanager
    def step(self, path: str) -> Iterator[Callable[..., Any]]:
        """Yields a function like `call` that uses `path`. The client must come from `connect`."""
        if path == "unary":
            yield self.call
            return
        with self.cache.step(**self.batch) as step:
            method = partial(getattr(step, self.shape.kind.method), *self.other_caches)
            yield lambda layer=0, **options: method(layer=layer, **self.arguments, **options)


def connect(address: str, path: str = "unary", **access: Any) -> Client:
    check_choice("path", path, PATHS)
    return Client(address, lane="tcp" if path == "tcp" else path == "lane", **access)


@contextmanager
def temporary_workload(client: Client, shape: Shape, seed: int = 0) -> Iterator[Workload]:
    """Creates and fills the caches, and deletes them afterwards."""
    limits, random = client.info().limits, np.random.default_rng(seed)
    check_int("batch × next_n", shape.rows, 1, limits.max_rows)
    with ExitStack() as stack:
        cache, *index = (
            stack.enter_context(_temporary_cache(client, each, limits, random))
            for each in filter(None, (shape, shape.index))
        )
        yield Workload(shape, cache, _batch(shape, random), _arguments(shape, random), (*index,))


@contextmanager
def _temporary_cache(
    client: Client, shape: Shape, limits: Limits, random: np.random.Generator
) -> Iterator[Any]:
    name = f"workload-{uuid.uuid4().hex}"
    create = getattr(client, f"create_{shape.spec.kind}_cache")
    try:
        cache = create(
            name, layers=shape.layers, num_blocks=shape.num_blocks, **shape.cache_options
        )
        _fill(cache, shape, limits, random)
        yield cache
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
    for name, row in shape.kind.family.row_types(shape.spec, CallShape(heads=shape.heads)).items():
        arguments[name] = _normal(random, shape.rows, *row.shape[1:], dtype=numpy_dtype(row.dtype))
    if shape.spec.kind == "latent":
        arguments["softmax_scale"] = SOFTMAX_SCALE
    if shape.operation == "sparse_attend":
        arguments["indices"] = _indices(shape, random)
    if shape.index:
        selection = _arguments(shape.index, random)
        arguments |= {INDEX_NAMES.get(name, name): value for name, value in selection.items()}
    return arguments | shape.call_options


def _indices(shape: Shape, random: np.random.Generator) -> Array:
    """As `select` gives them: each row's own choice, ascending, and then -1."""
    indices = np.full((shape.rows, shape.k), -1, np.int32)
    for number, row in enumerate(indices):
        keys = shape.context - shape.next_n + number % shape.next_n + 1
        row[:keys] = np.sort(random.choice(keys, min(keys, shape.k), replace=False))
    return indices
