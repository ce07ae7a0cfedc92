"""What is known of a batch without reading the device, and the layout of its plan's buffer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from mqa_kernels.device import Backend, Device, is_interpreted
from mqa_kernels.planning.columns import Counts, Item, Row
from mqa_kernels.planning.device_rows import DeviceRows
from mqa_kernels.planning.rows import MAX_CONTEXT, TABLE_PADDING, Rows
from mqa_kernels.planning.schedule import Division

NO_CACHE = -1

_PREFILL_ROWS = 2048
"""So many rows are a prefill, even if each comes with its own copy of the table."""


def bucket(size: int) -> int:
    """Rounds up to the next of four sizes between two powers of two."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


class BatchShape(NamedTuple):
    rows: int
    sequences: int
    max_keys: int
    """No row may end later."""
    max_query_len: int
    causal_runs: int
    """At most so many stretches of rows are each causal, or all empty."""
    is_prefill: bool
    """Whether most rows share their keys with several others."""

    @classmethod
    def of(cls, rows: Rows | DeviceRows, block_size: int, max_keys: int | None) -> "BatchShape":
        count, tables = len(rows), rows.block_tables
        if isinstance(rows, Rows):
            most = int(np.bincount(rows.sequences).max(initial=0))
            is_prefill = count > 2 * _count_last_blocks(rows, block_size)
            return cls(count, len(rows.block_tables), _room_for(rows), most, count, is_prefill)
        if tables is None:
            sequences = 1 if rows.context_lens is None else len(rows.context_lens)
            keys = rows.num_keys or 0
        else:
            sequences, keys = len(tables), tables.shape[1] * block_size
        keys = min(keys, MAX_CONTEXT if max_keys is None else max_keys)
        runs = count if rows.context_lens is None else min(count, 2 * sequences + 1)
        is_prefill = count > 2 * sequences or count >= _PREFILL_ROWS
        return cls(count, sequences, keys, rows.max_query_len, runs, is_prefill)

    def holds(self, rows: Rows, block_size: int) -> bool:
        """Whether a plan of this shape suits these rows."""
        # Only speed depends on the rest, so a decode's next step is spared working that out.
        if self.max_query_len == 1 and self.rows == self.sequences and not self.is_prefill:
            return (len(rows), len(rows.block_tables), _room_for(rows)) == self[:3]
        return BatchShape.of(rows, block_size, None) == self


def _room_for(rows: Rows) -> int:
    """In keys. It is rounded, so that the steps of a decode keep one shape."""
    return min(bucket(-(-rows.longest // TABLE_PADDING)) * TABLE_PADDING, MAX_CONTEXT)


def _count_last_blocks(rows: Rows, block_size: int) -> int:
    """Sequences with a common prefix share their first block, but only copies share their last."""
    tables = rows.block_tables
    if not tables.size or len(rows) <= 2:
        return len(rows)
    lengths = np.ones(len(tables), np.int64)
    np.maximum.at(lengths, rows.sequences, rows.ends)
    last = ((lengths - 1) // block_size).clip(max=tables.shape[1] - 1)
    return 1 + int(np.count_nonzero(np.diff(tables[rows.sequences, last[rows.sequences]])))


class Scheduled(NamedTuple):
    """The scheduler's tables for one division."""

    groups: torch.Tensor
    first_items: torch.Tensor
    items: torch.Tensor
    merges: torch.Tensor


class Arrays(NamedTuple):
    """Views of a plan's int32 buffer. The host reads the first two, in one copy."""

    counts: torch.Tensor
    errors: torch.Tensor
    """Not 0 for a sequence with a bad value. The last is for the rows of no sequence."""
    rows: torch.Tensor
    tables: torch.Tensor
    """Valid block ids wherever an item reads, and anything elsewhere."""
    scheduled: list[Scheduled]


@dataclass(frozen=True, kw_only=True)
class Batch:
    """All that the planning kernels are told, besides the tensors."""

    device: Device
    backend: Backend
    backend_is_default: bool = False
    """The caller named none, so Triton's kernel may stand in for one that does not build."""
    shape: BatchShape
    block_size: int
    num_blocks: int
    """`NO_CACHE` for top-k. 0 is a cache, in which every block id is bad."""
    divisions: tuple[Division, ...] = ()
    has_items: bool = True
    """Otherwise the kernel finds its own work in the rows."""
    window: int = MAX_CONTEXT
    keys_name: str = "width"
    """What the caller calls `shape.max_keys`."""
    # The rest are conventions of the peers' functions.
    clamps_ranges: bool = False
    skips_padding: bool = False
    relative_width: int = 0
    """If not 0, column 0 of the logits is a row's first key, and a row may have so many."""

    @property
    def runs_kernels(self) -> bool:
        """Otherwise the host checks the rows, and nothing divides them."""
        is_gpu = self.device.torch_device.type != "cpu"
        return self.backend != "torch" and (is_gpu or is_interpreted())

    @property
    def reads_cache(self) -> bool:
        return self.num_blocks != NO_CACHE

    @property
    def is_softmax(self) -> bool:
        return any(division.softmax for division in self.divisions)

    @cached_property
    def buffer_size(self) -> int:
        return sum(map(_aligned_size, self._shapes()))

    @property
    def summary_size(self) -> int:
        return len(self.divisions) * len(Counts._fields) + self.shape.sequences + 1

    def with_sequences(self, count: int) -> "Batch":
        return replace(self, shape=self.shape._replace(sequences=count))

    def new_buffer(self) -> torch.Tensor:
        return torch.empty(self.buffer_size, dtype=torch.int32, device=self.device.torch_device)

    def arrays(self, buffer: torch.Tensor) -> Arrays:
        shapes = [*self._shapes()]
        starts = accumulate(map(_aligned_size, shapes), initial=buffer.storage_offset())
        counts, errors, rows, tables, *others = (
            buffer.as_strided(shape, (shape[-1], 1)[-len(shape) :], start)
            for shape, start in zip(shapes, starts, strict=False)
        )
        scheduled = [Scheduled(*others[at : at + 4]) for at in range(0, len(others), 4)]
        return Arrays(counts, errors, rows, tables, scheduled)

    def _shapes(self) -> Iterator[tuple[int, ...]]:
        shape, item = self.shape, len(Item._fields)
        keys = -(-shape.max_keys // TABLE_PADDING) * TABLE_PADDING if self.reads_cache else 0
        yield len(self.divisions), len(Counts._fields)
        yield (shape.sequences + 1,)
        yield shape.rows, len(Row._fields)
        yield shape.sequences, -(-keys // self.block_size)
        for division in self.divisions:
            sizes = (division.max_groups, *division.capacity[:2])
            groups, items, merges = (
                sizes if self.has_items and self.backend != "torch" else (0,) * 3
            )
            yield from ((groups, item), (groups,), (items, item), (merges, item))


def _aligned_size(shape: tuple[int, ...]) -> int:
    """Triton compiles again for a pointer that is not a multiple of 16 bytes."""
    return -(-math.prod(shape) // 4) * 4
