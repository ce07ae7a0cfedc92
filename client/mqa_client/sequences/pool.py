"""The block ids of one group of caches."""

from array import array
from collections import OrderedDict

import numpy as np

from mqa_client.wire.tensors import Array


class BlockPool:
    """Counts the sequences that hold each block, and keeps unheld prefixes until space is short."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = np.zeros(size + 1, np.int64)
        """By block id. The extra element makes id -1, which is no block, have no holders."""
        self.by_hash: dict[bytes, int] = {}
        self.hashes: dict[int, bytes] = {}
        self._empty = array("i", range(size - 1, -1, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        """Blocks with a hash and no holder, least recently used first."""

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._evictable)

    def allocate(self, count: int) -> Array:
        """The caller has checked that so many are available."""
        taken = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        blocks = np.array(taken, np.int64)
        self.holders[blocks] = 1
        return blocks

    def share(self, blocks: Array) -> None:
        """Adds a holder to each of these distinct blocks. -1 is skipped."""
        blocks = blocks[blocks >= 0]
        if self._evictable:
            for block in blocks[self.holders[blocks] == 0].tolist():
                del self._evictable[block]
        self.holders[blocks] += 1

    def release(self, blocks: Array) -> None:
        """Takes a holder from each block, as often as it is listed. -1 is skipped."""
        blocks = blocks[blocks >= 0]
        if not len(blocks):
            return
        np.subtract.at(self.holders, blocks, 1)
        for block in dict.fromkeys(blocks[self.holders[blocks] == 0].tolist()):
            if block in self.hashes:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, digest: bytes) -> None:
        """Lets later sequences find a held block, unless another has the same contents."""
        if digest not in self.by_hash and block not in self.hashes:
            self.by_hash[digest], self.hashes[block] = block, digest

    def unpublish(self, blocks: Array) -> None:
        """For held blocks that are about to be overwritten."""
        for block in self.hashes.keys() & blocks.tolist():
            del self.by_hash[self.hashes.pop(block)]

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self.by_hash[self.hashes.pop(block)]
        return block
