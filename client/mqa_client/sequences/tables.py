"""The block tables of a group of caches that share block ids. They are updated in place."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from mqa_client.errors import OutOfBlocks
from mqa_client.sequences.batch import Batch
from mqa_client.sequences.pool import BlockPool
from mqa_client.wire.tensors import Array


class Growth(NamedTuple):
    """The table entries that need a new block before a step can write."""

    rows: Array
    columns: Array
    old_blocks: Array
    """What each entry has now: -1, or a block that must be copied to the new one."""
    overwritten: Array
    """The blocks that the step writes in place."""


class Tables(ABC):
    """A row for each sequence. Entries with no block are -1."""

    def __init__(self, caches: list[Any]) -> None:
        self.caches = caches
        self.pool = BlockPool(min(cache.info.num_blocks for cache in caches))
        self.blocks = np.full((0, 1), -1, np.int32)

    @abstractmethod
    def columns_for(self, length: int) -> int:
        """How many entries a sequence of this length uses."""

    @abstractmethod
    def shortest_cut(self, row: int, length: int) -> int:
        """The least length, other than 0, from which the sequence could continue."""

    @abstractmethod
    def plan(self, batch: Batch) -> Growth:
        """Changes nothing. Raises `OutOfBlocks` if the pool is too small for the step."""

    @abstractmethod
    def arguments(self, batch: Batch) -> dict[str, Array]:
        """What a cache's `step` needs from these tables."""

    def resize(self, rows: int = 0, columns: int = 0) -> None:
        """Makes room for at least so many."""
        height, width = self.blocks.shape
        if rows > height or columns > width:
            more = (0, max(rows - height, 0)), (0, 0 if columns <= width else 2 * columns - width)
            self.blocks = np.pad(self.blocks, more, constant_values=-1)

    def fork(self, parent: int, child: int, length: int) -> None:
        blocks = self.blocks[parent, : self.columns_for(length)]
        self.blocks[child, : len(blocks)] = blocks
        self.pool.share(blocks)

    def truncate(self, row: int, length: int) -> None:
        dropped = self.blocks[row, self.columns_for(length) :]
        # Last first, so that a prefix is evicted from its end and its start stays useful.
        self.pool.release(dropped[::-1])
        dropped[:] = -1

    def require(self, count: int) -> None:
        if count > self.pool.available:
            raise OutOfBlocks(self.caches[0].info.name, count, self.pool.available)

    def grow(self, growth: Growth) -> Array:
        """Returns the new blocks. The old ones stay held, in case the step is rolled back."""
        if self.pool.hashes:
            self.pool.unpublish(growth.overwritten)
        self.blocks[growth.rows, growth.columns] = new = self.pool.allocate(len(growth.rows))
        return new

    def commit(self, batch: Batch, growth: Growth) -> None:
        self.pool.release(growth.old_blocks)

    def roll_back(self, batch: Batch, growth: Growth) -> None:
        self.pool.release(self.blocks[growth.rows, growth.columns][::-1])
        self.blocks[growth.rows, growth.columns] = growth.old_blocks
