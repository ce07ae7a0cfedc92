"""Query rows: the one description of a batch that every kernel works from."""

from collections.abc import Sized
from dataclasses import dataclass, replace

import numpy as np

from mqa_kernels.checks import (
    IndexLike,
    Indices,
    check_int,
    check_prefix_sums,
    check_range,
    check_shape,
    host_indices,
)
from mqa_kernels.errors import InvalidArgument

MAX_CONTEXT = 2**24
"""Positions stay exact in float32, and well inside int32."""

TABLE_PADDING = 256
"""Checked tables reach a multiple of this many keys, so kernels read whole tiles unmasked."""

CONTIGUOUS_BLOCK = 64
"""Contiguous keys are read as a paged cache with blocks of this size, in order."""


def checked_ranges(
    row_starts: IndexLike, row_ends: IndexLike, limit: int
) -> tuple[Indices, Indices]:
    """Checks that ranges lie within `[0, limit)`, and makes every empty one `[0, 0)`."""
    starts = host_indices("row_starts", row_starts, ("rows",))
    ends = host_indices("row_ends", row_ends, starts.shape)
    starts, ends = starts * (starts < ends), ends * (starts < ends)
    check_range("row_starts", starts, 0, limit)
    check_range("row_ends", ends, 0, limit)
    return starts, ends


def rows_per_sequence(num_rows: int, batch: int) -> int:
    next_n = num_rows // batch if batch else 0
    if next_n * batch != num_rows or (batch and not next_n):
        raise InvalidArgument(
            f"q has {num_rows} rows; it must have the same number, 1 or more, "
            f"for each of the {batch} sequences of block_tables"
        )
    return next_n


def _padded_tables(block_tables: IndexLike) -> Indices:
    """Pads lists of unequal length with -1, which `Rows.checked` refuses if a row needs it."""
    lists = block_tables if isinstance(block_tables, list | tuple) else ()
    if len({len(x) for x in lists if isinstance(x, Sized) and getattr(x, "ndim", 1) > 0}) < 2:
        return host_indices("block_tables", block_tables, ("batch", "max_blocks"))
    tables = [host_indices(f"block_tables[{i}]", x, ("blocks",)) for i, x in enumerate(lists)]
    padded = np.full((len(tables), max(map(len, tables))), -1, np.int64)
    for row, table in zip(padded, tables, strict=True):
        row[: len(table)] = table
    return padded


@dataclass(frozen=True)
class Rows:
    """Row r sees keys `[starts[r], ends[r])` of the sequence `block_tables[sequences[r]]`.

    Build one with a class method, which checks its arguments. An empty row is `[0, 0)`.
    `block_tables` may be lists of unequal length.
    """

    block_tables: Indices
    sequences: Indices
    starts: Indices
    ends: Indices
    first_new: Indices
    """For each row, the position of its sequence's first new token. ALiBi measures from there."""

    @classmethod
    def decode(
        cls, block_tables: IndexLike, context_lens: IndexLike, num_rows: int | None = None
    ) -> "Rows":
        """Every sequence has the same number of rows, `next_n`: `num_rows` over the batch size.

        Lengths `[batch]` count the new tokens, whose rows are causal among themselves.
        Lengths `[batch, next_n]` give each row's end, and a row with an end below 1 is empty.
        """
        tables = _padded_tables(block_tables)
        lens = host_indices("context_lens", context_lens)
        batch = len(tables)
        num_rows = check_int("num_rows", lens.size if num_rows is None else num_rows, 0, 2**31)
        next_n = rows_per_sequence(num_rows, batch)
        if lens.ndim == 2:
            check_shape("context_lens", lens.shape, (batch, next_n if batch else "next_n"))
            check_range("context_lens", lens, -MAX_CONTEXT, MAX_CONTEXT)
            ends = np.maximum(lens.ravel(), 0)
            first_new = ends - 1
        else:
            check_shape("context_lens", lens.shape, (batch,))
            check_range("context_lens", lens, 0, MAX_CONTEXT)
            if next_n == 1:
                return cls(tables, np.arange(batch), np.zeros(batch, np.int64), lens, lens - 1)
            ends = np.maximum(lens[:, None] + np.arange(1 - next_n, 1), 0).ravel()
            first_new = (lens - next_n).repeat(next_n)
        return cls(tables, np.arange(batch).repeat(next_n), ends * 0, ends, first_new)

    @classmethod
    def prefill(
        cls,
        block_tables: IndexLike,
        context_lens: IndexLike,
        cu_seqlens_q: IndexLike,
        num_rows: int | None = None,
    ) -> "Rows":
        """Sequence b has the causal rows `[cu_seqlens_q[b], cu_seqlens_q[b + 1])`.

        Its length counts them. Rows past the last sequence, up to `num_rows`, are empty.
        """
        tables = _padded_tables(block_tables)
        lens = host_indices("context_lens", context_lens, (len(tables),))
        check_range("context_lens", lens, 0, MAX_CONTEXT)
        offsets = host_indices("cu_seqlens_q", cu_seqlens_q, (len(tables) + 1,))
        check_prefix_sums("cu_seqlens_q", offsets, 2**31 if num_rows is None else num_rows)
        counts = np.diff(offsets)
        sequences = np.arange(len(tables)).repeat(counts)
        first_new = (lens - counts)[sequences]
        ends = (first_new + np.arange(1, offsets[-1] + 1) - offsets[sequences]).clip(0)
        padding = np.zeros(0 if num_rows is None else num_rows - len(ends), np.int64)
        if len(padding) and not len(tables):
            raise InvalidArgument(f"q has {num_rows} rows; block_tables has no sequence for them")
        sequences, ends, first_new = (np.append(x, padding) for x in (sequences, ends, first_new))
        return cls(tables, sequences, np.zeros_like(ends), ends, first_new)

    @classmethod
    def ranges(
        cls,
        block_tables: IndexLike,
        row_sequences: IndexLike,
        row_starts: IndexLike,
        row_ends: IndexLike,
    ) -> "Rows":
        """Each row names its sequence and its range. One that ends by its start is empty."""
        tables = _padded_tables(block_tables)
        starts, ends = checked_ranges(row_starts, row_ends, MAX_CONTEXT)
        sequences = host_indices("row_sequences", row_sequences, ends.shape)
        check_range("row_sequences", sequences, 0, len(tables) - 1)
        return cls(tables, sequences, starts, ends, ends - 1)

    @classmethod
    def contiguous(cls, row_starts: IndexLike, row_ends: IndexLike, num_keys: int) -> "Rows":
        """Ranges over `IndexCache.contiguous`."""
        check_int("the number of keys", num_keys, 0, MAX_CONTEXT)
        starts, ends = checked_ranges(row_starts, row_ends, num_keys)
        table = np.arange(-(-num_keys // CONTIGUOUS_BLOCK))
        return cls(table[None], np.zeros_like(ends), starts, ends, ends - 1)

    def __getitem__(self, rows: slice | list[int]) -> "Rows":
        """Some of the rows, with only their own sequences' tables."""
        used, sequences = np.unique(self.sequences[rows], return_inverse=True)
        ranges = (self.starts[rows], self.ends[rows], self.first_new[rows])
        return Rows(self.block_tables[used], sequences, *ranges)

    def __len__(self) -> int:
        return len(self.ends)

    @property
    def longest(self) -> int:
        return int(self.ends.max(initial=0))

    def windowed(self, window: int) -> "Rows":
        """Keeps each row's last `window` keys."""
        return replace(self, starts=np.maximum(self.starts, self.ends - window))

    def slots(self, row: int, block_size: int) -> Indices:
        """The cache slot of each key that a row sees."""
        keys = np.arange(self.starts[row], self.ends[row])
        blocks = self.block_tables[self.sequences[row], keys // block_size]
        if (blocks < 0).any():
            first = blocks.argmin()
            raise InvalidArgument(
                f"block_tables[{self.sequences[row]}, {keys[first] // block_size}] is "
                f"{blocks[first]}; row {row} reads it, so it must be 0 or more"
            )
        return np.asarray(blocks * block_size + keys % block_size)

    def checked(self, block_size: int, num_blocks: int) -> "Rows":
        """Checks every block id that a row needs, and returns rows that are safe to launch.

        Entries that no row needs become 0. Neighbouring sequences with equal tables become one,
        so that their rows can share keys.
        """
        self._check_table_width(block_size)
        trimmed = replace(self, block_tables=self.block_tables[:, : -(-self.longest // block_size)])
        is_new = np.ones(len(self.block_tables), bool)
        is_new[1:] = (trimmed.block_tables[1:] != trimmed.block_tables[:-1]).any(axis=1)
        merged = replace(
            self,
            block_tables=trimmed.block_tables[is_new],
            sequences=(is_new.cumsum() - 1)[self.sequences],
        )
        used = merged.block_tables * merged._needed_entries(block_size)
        if used.size and (used.min() < 0 or used.max() >= num_blocks):
            needed = trimmed.block_tables * trimmed._needed_entries(block_size)
            check_range("block_tables", needed, 0, num_blocks - 1)

        padded_keys = -(-self.longest // TABLE_PADDING) * TABLE_PADDING
        tables = np.zeros((len(used), -(-padded_keys // block_size)), np.int64)
        tables[:, : used.shape[1]] = used
        return replace(merged, block_tables=tables)

    def _check_table_width(self, block_size: int) -> None:
        entries = self.block_tables.shape[1]
        if self.longest > entries * block_size:
            raise InvalidArgument(
                f"context_lens or row_ends: row {self.ends.argmax()} ends at key {self.longest}, "
                f"but block_tables covers {entries * block_size} ({entries} blocks of {block_size})"
            )

    def _needed_entries(self, block_size: int) -> np.ndarray:
        """Marks the table entries that lie in some row's range."""
        batch, entries = self.block_tables.shape
        base, size = self.sequences * entries, batch * entries + 1
        opened = np.bincount(base + self.starts // block_size, minlength=size)
        closed = np.bincount(base - (-self.ends // block_size), minlength=size)
        return (opened - closed).cumsum()[:-1].reshape(batch, entries) > 0
