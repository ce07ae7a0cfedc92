"""Tables of caches in which a block holds a run of tokens."""

from typing import Any

import numpy as np

from mqa_client.sequences.batch import Batch, ranges
from mqa_client.sequences.tables import Growth, Tables
from mqa_client.wire.tensors import Array


class PagedTables(Tables):
    """For caches that keep every token."""

    def __init__(self, caches: list[Any], block_tokens: int) -> None:
        super().__init__(caches)
        self.block_tokens = block_tokens

    def columns_for(self, length: Any) -> Any:
        return -(-length // self.block_tokens)

    def first_visible(self, length: Any) -> Any:
        """The first column that the next token of a sequence of this length attends to."""
        return 0 * length

    def shortest_cut(self, row: int, length: int) -> int:
        return 0

    def plan(self, batch: Batch) -> Growth:
        rows, columns = self._written_entries(batch)
        self.resize(columns=self.columns_for(batch.longest))
        blocks = self.blocks[rows, columns]
        holders = self.pool.holders[blocks]
        needs_block = holders != 1
        if len(shared := (holders > 1).nonzero()[0]):
            starts = dict(zip(batch.rows.tolist(), batch.starts.tolist(), strict=True))
            needs_block[self._keepers(shared, blocks, rows, starts)] = False
        new = needs_block.nonzero()[0]
        self.require(len(new))
        return Growth(rows[new], columns[new], blocks[new], blocks[~needs_block])

    def _written_entries(self, batch: Batch) -> tuple[Array, Array]:
        firsts = batch.starts // self.block_tokens
        if batch.common_count == 1:
            return batch.rows, firsts
        spans = (self.columns_for(batch.stops) - firsts) * (batch.counts > 0)
        if (total := int(spans.sum())) > self.pool.size:
            # This can never fit, so refuse it before making arrays of that size.
            self.require(total - self._blocks_written_in_place(batch))
        return batch.rows.repeat(spans), ranges(firsts, spans)

    def _blocks_written_in_place(self, batch: Batch) -> int:
        in_mid_block = (batch.starts % self.block_tokens > 0) & (batch.counts > 0)
        entries = batch.rows[in_mid_block], batch.starts[in_mid_block] // self.block_tokens
        blocks, writers = np.unique(self.blocks[entries], return_counts=True)
        return int(np.count_nonzero(self.pool.holders[blocks] == writers))

    def _keepers(
        self, shared: Array, blocks: Array, rows: Array, starts: dict[int, int]
    ) -> list[int]:
        """If all the holders of a block write to it, one of them can keep it and spare a copy.

        That is the longest, whose new tokens overwrite none that the others need after a rollback.
        `shared` and the result are indices into `blocks` and `rows`.
        """
        writers: dict[int, list[int]] = {}
        for entry, block in zip(shared.tolist(), blocks[shared].tolist(), strict=True):
            writers.setdefault(block, []).append(entry)
        return [
            max(entries, key=lambda entry: starts[int(rows[entry])])
            for block, entries in writers.items()
            if len(entries) == self.pool.holders[block]
        ]

    def arguments(self, batch: Batch) -> dict[str, Array]:
        columns, offsets = np.divmod(batch.positions, self.block_tokens)
        blocks = self.blocks[batch.token_rows, columns].astype(np.int64)
        return {"block_tables": self._of(batch), "slots": blocks * self.block_tokens + offsets}

    def _of(self, batch: Batch) -> Array:
        return self.blocks[batch.rows, : max(self.columns_for(batch.longest), 1)]


class EntryTables(PagedTables):
    """For DeepSeek V4's compressed entries, whose slots the server works out."""

    def arguments(self, batch: Batch) -> dict[str, Array]:
        return {"entry_tables": self._of(batch)}


class WindowTables(PagedTables):
    """For sliding-window caches, which give back the blocks that have left the window."""

    def __init__(
        self, caches: list[Any], block_tokens: int, window: int, speculative_tokens: int
    ) -> None:
        super().__init__(caches, block_tokens)
        self.window = window
        self._speculative_tokens = speculative_tokens

    def first_visible(self, length: Any) -> Any:
        return np.maximum(length - (self.window - 1), 0) // self.block_tokens

    def shortest_cut(self, row: int, length: int) -> int:
        released = int(np.count_nonzero(self.blocks[row, : self.columns_for(length)] < 0))
        return released and released * self.block_tokens + self.window - 1

    def commit(self, batch: Batch, growth: Growth) -> None:
        super().commit(batch, growth)
        before = self.first_visible(batch.starts - self._speculative_tokens)
        counts = self.first_visible(batch.stops - self._speculative_tokens) - before
        if len(moved := counts.nonzero()[0]):
            counts = counts[moved]
            left = batch.rows[moved].repeat(counts), ranges(before[moved], counts)
            self.pool.release(self.blocks[left])
            self.blocks[left] = -1
