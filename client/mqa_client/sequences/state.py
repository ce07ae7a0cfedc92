"""Tables of DeepSeek V4's compressor caches, in which a sequence has one block of state."""

from typing import Any

import numpy as np

from mqa_client.sequences.batch import Batch
from mqa_client.sequences.tables import Growth, Tables
from mqa_client.wire.tensors import Array


class StateTables(Tables):
    """The state is a ring of the last tokens, so a step overwrites what an earlier length needs."""

    def __init__(self, caches: list[Any]) -> None:
        super().__init__(caches)
        self._speculative_tokens: int = min(x.info.spec.speculative_tokens for x in caches)
        self._furthest = np.zeros(0, np.int64)
        """By row, the greatest length that has been written to its ring."""

    def columns_for(self, length: int) -> int:
        return min(length, 1)

    def shortest_cut(self, row: int, length: int) -> int:
        return int(self._furthest[row]) - self._speculative_tokens

    def resize(self, rows: int = 0, columns: int = 0) -> None:
        super().resize(rows, columns)
        self._furthest = np.pad(self._furthest, (0, len(self.blocks) - len(self._furthest)))

    def fork(self, parent: int, child: int, length: int) -> None:
        super().fork(parent, child, length)
        self._furthest[child] = self._furthest[parent]

    def truncate(self, row: int, length: int) -> None:
        super().truncate(row, length)
        if not length:
            self._furthest[row] = 0

    def plan(self, batch: Batch) -> Growth:
        blocks = self.blocks[batch.rows, 0]
        # The ring cannot go back over a longer step, which therefore works on a copy.
        is_short = batch.counts <= self._speculative_tokens + 1
        in_place = is_short & (self.pool.holders[blocks] == 1)
        new = (~in_place & (batch.counts > 0)).nonzero()[0]
        self.require(len(new))
        return Growth(batch.rows[new], np.zeros_like(new), blocks[new], blocks[in_place])

    def arguments(self, batch: Batch) -> dict[str, Array]:
        return {"state_ids": self.blocks[batch.rows, 0]}

    def commit(self, batch: Batch, growth: Growth) -> None:
        super().commit(batch, growth)
        self._advance(batch)

    def roll_back(self, batch: Batch, growth: Growth) -> None:
        super().roll_back(batch, growth)
        # Some layers may have run, and have moved the rings that were written in place.
        of_copied = self._furthest[growth.rows]
        self._advance(batch)
        self._furthest[growth.rows] = of_copied

    def _advance(self, batch: Batch) -> None:
        self._furthest[batch.rows] = np.maximum(self._furthest[batch.rows], batch.stops)
