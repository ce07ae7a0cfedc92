"""Finds blocks by their token ids, as vLLM's automatic prefix caching does.

A full block's hash covers its own tokens and the hash of the block before it.
"""

from hashlib import sha256
from math import lcm

import numpy as np

from mqa_client.calling import typed_errors
from mqa_client.errors import InvalidArgument, Unsupported
from mqa_client.sequences.batch import Batch
from mqa_client.sequences.paged import PagedTables
from mqa_client.sequences.tables import Tables
from mqa_client.wire.tensors import Array, TensorLike, as_array

Hashes = dict[PagedTables, list[bytes]]
"""Of a sequence's full blocks in each group."""


def block_hashes(groups: list[Tables], tokens: Array, salt: bytes) -> Hashes:
    hashes: Hashes = {}
    for tables in groups:
        if not isinstance(tables, PagedTables):
            raise Unsupported(
                f"tokens cannot be used with {tables.caches[0]!r}, because a compressor's state "
                "is not kept for each block; fork a sequence to share its prefix"
            )
        size, chain = tables.block_tokens, [sha256(salt).digest()]
        for block in tokens[: len(tokens) // size * size].reshape(-1, size):
            chain.append(sha256(chain[-1] + block.tobytes()).digest())
        hashes[tables] = chain[1:]
    return hashes


def token_ids(tokens: TensorLike) -> Array:
    with typed_errors():
        ids = as_array("tokens", tokens)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InvalidArgument(f"tokens is {ids.dtype} {list(ids.shape)}; it must be integers [n]")
    return ids.astype(np.int64)


def adopt_prefix(row: int, hashes: Hashes, limit: int) -> int:
    """Gives an empty row the longest prefix that every group has, and returns its length.

    A window needs only the blocks that the next token sees, so a miss does not end the search.
    """
    found = {
        tables: np.array([tables.pool.by_hash.get(digest, -1) for digest in digests], np.int64)
        for tables, digests in hashes.items()
    }
    lengths = np.arange(0, limit + 1, lcm(*(tables.block_tokens for tables in hashes)))
    for tables, blocks in found.items():
        misses = np.concatenate([[0], (blocks < 0).cumsum()])
        first, stop = tables.first_visible(lengths), tables.columns_for(lengths)
        lengths = lengths[misses[first] == misses[stop]]
    length = int(lengths[-1])
    for tables, blocks in found.items():
        visible = slice(tables.first_visible(length), tables.columns_for(length))
        tables.resize(columns=visible.stop)
        tables.blocks[row, visible] = blocks[visible]
        tables.pool.share(blocks[visible])
    return length


def check_unchanged(row: int, hashes: Hashes, length: int) -> None:
    """Refuses token ids that contradict those under which the row's blocks are published."""
    for tables, digests in hashes.items():
        size = tables.block_tokens
        blocks = tables.blocks[row, : length // size].tolist()
        for column, (block, digest) in enumerate(zip(blocks, digests, strict=False)):
            if tables.pool.hashes.get(block, digest) != digest:
                raise InvalidArgument(
                    f"tokens[:{(column + 1) * size}] differ from the ids given earlier; "
                    "they must be the sequence's own, from position 0"
                )


class Publisher:
    """Publishes blocks under their hashes, once steps have filled them."""

    def __init__(self) -> None:
        self._waiting: dict[int, Hashes] = {}
        """By row, for sequences whose known tokens go beyond their length."""

    def expect(self, row: int, hashes: Hashes, length: int) -> None:
        self._waiting[row] = hashes
        self._publish(row, 0, length)

    def forget(self, row: int) -> None:
        self._waiting.pop(row, None)

    def commit(self, batch: Batch) -> None:
        if not self._waiting:
            return
        for row in self._waiting.keys() & batch.rows.tolist():
            n = (batch.rows == row).argmax()
            self._publish(row, int(batch.starts[n]), int(batch.stops[n]))

    def _publish(self, row: int, start: int, stop: int) -> None:
        is_complete = True
        for tables, digests in self._waiting[row].items():
            first, full = start // tables.block_tokens, stop // tables.block_tokens
            blocks = tables.blocks[row, first:full].tolist()
            for block, digest in zip(blocks, digests[first:full], strict=False):
                if block >= 0:
                    tables.pool.publish(block, digest)
            is_complete &= full >= len(digests)
        if is_complete:
            self.forget(row)
