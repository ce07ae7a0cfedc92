"""The timed decode and prefill: large enough to keep a device busy, in bounded memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from mqa_kernels import Backend, Device, Rows
from mqa_kernels.conformance.compare import Accuracy
from mqa_kernels.conformance.samples import Rng
from mqa_kernels.conformance.timing import Run
from mqa_kernels.conformance.variants import ReadVariant

WORKLOADS = ("decode", "prefill")

# The pool's bytes, the decode's rows and the prefill's rows.
_GPU_SIZES = (256 << 20, 64, 1024)
_CPU_SIZES = (2 << 20, 4, 32)
_DISTINCT_BYTES = 2 << 20
_MAX_QUERY_ELEMENTS = 1 << 23
_MIN_KEYS, _MAX_KEYS = 256, 32768


class Batch(NamedTuple):
    name: str
    cache: Any
    rows: Rows
    key_bytes: int
    """Of the cache that the rows read, with each key counted once."""
    checked: list[int]
    """The few rows that are compared with the reference."""
    host_cache: Any
    host_rows: Rows
    """The checked rows, with the same keys in `host_cache`."""


class Workload(NamedTuple):
    rows: Rows
    bytes: int
    """What must cross the memory bus at the least: the keys once, the queries and the result."""
    flops: int
    plan: Callable[[Backend], Run]
    check: Callable[[torch.Tensor], Accuracy]


def make_batches(variant: ReadVariant, device: Device, rng: Rng) -> list[Batch]:
    """The cache's blocks are copies of a few, so that the host need hold only those."""
    layout, size, on_cpu = variant.layout, variant.layout.block_size, device.arch == "cpu"
    pool_bytes, *row_counts = _CPU_SIZES if on_cpu else _GPU_SIZES
    sample = variant.sample([max(1, _DISTINCT_BYTES // layout.block_bytes) * size], rng)
    count = max(1, min(pool_bytes // layout.block_bytes, _GPU_SIZES[1] * _MAX_KEYS // size))
    originals = 1 + rng.below(len(sample.blocks) - 1, count)
    where = device.torch_device
    cache = variant.place(sample.blocks.to(where)[originals.to(where)], device)

    def tables(sequences: int, context: int) -> torch.Tensor:
        return rng.permutation(sequences * -(-context // size)).view(sequences, -1) % count

    def batch(name: str, rows: Rows) -> Batch:
        key_bytes = int(len(rows.block_tables) * rows.longest * layout.block_bytes // size)
        checked = sorted({0, len(rows) // 3, len(rows) - 1})
        few = rows[checked]
        host_rows = replace(few, block_tables=originals.numpy()[few.block_tables])
        return Batch(f"a large {name}", cache, rows, key_bytes, checked, sample.cache, host_rows)

    most_rows = max(4, _MAX_QUERY_ELEMENTS // (variant.heads * layout.head_dim))
    decode_rows, prefill_rows = (min(rows, most_rows) for rows in row_counts)
    context = min(max(count * size // decode_rows, _MIN_KEYS), _MAX_KEYS)
    keys = variant.prefill_keys[on_cpu]
    decode = Rows.decode(tables(decode_rows, context), [context] * decode_rows)
    prefill = Rows.prefill(tables(1, keys), [keys], [0, prefill_rows])
    return [*map(batch, WORKLOADS, (decode, prefill))]
