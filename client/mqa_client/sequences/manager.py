"""`Sequences`: the calls that make, change and end sequences."""

from collections.abc import Iterator, Mapping
from typing import Any

from mqa_client.errors import InvalidArgument, OutOfBlocks
from mqa_client.handles import Resident
from mqa_client.sequences.checks import integer, not_one_of
from mqa_client.sequences.groups import group_caches
from mqa_client.sequences.ledger import Ledger
from mqa_client.sequences.prefixes import adopt_prefix, block_hashes, check_unchanged, token_ids
from mqa_client.sequences.step import SequenceStep
from mqa_client.sequences.tables import Tables
from mqa_client.wire.tensors import TensorLike


class Sequences:
    """Owns the blocks of some caches, and gives them to sequences. Threads may share it."""

    def __init__(
        self,
        *caches: Resident,
        windows: Mapping[Any, int] | None = None,
        ratios: Mapping[Any, int] | None = None,
        speculative_tokens: int | None = None,
    ) -> None:
        """Caches share block ids if they have the same window, or none.

        Args:
            caches: all of a model's, DeepSeek V4's compressor caches too. Each of those needs a
                block for every sequence, and a second while it takes a long step or is a fork.
            windows: the window of each sliding-window cache.
            ratios: the compression ratio of each of V4's caches of entries, the index included.
            speculative_tokens: windows keep enough blocks for `truncate` to drop this many
                of the newest tokens. The default is that of the compressor caches, or 0.
        """
        self._ledger = Ledger(group_caches(caches, windows, ratios, speculative_tokens))
        self._roster, self._groups = self._ledger.roster, self._ledger.groups
        self._first_cache = caches[0]
        self._salts: dict[int, bytes] = {}

    def new(self, tokens: TensorLike | None = None, *, salt: str = "") -> int:
        """Starts a sequence, and returns its id.

        Args:
            tokens: the ids of its prompt. It starts with the longest cached prefix of them, which
                `length` gives and which never includes the last. Steps must add the rest in order.
            salt: only sequences with the same salt share prefixes. Name the tenant or the adapter.
        """
        if not isinstance(salt, str):
            raise InvalidArgument(f"salt is {salt!r}; it must be text")
        salt_bytes = salt.encode(errors="surrogatepass")
        if tokens is None:
            with self._ledger.lock, self._ledger.changing:
                return self._add(salt_bytes)[0]
        ids = token_ids(tokens)
        hashes = block_hashes(self._groups, ids, salt_bytes)
        with self._ledger.lock, self._ledger.changing:
            sequence, row = self._add(salt_bytes)
            self._roster.lengths[row] = length = adopt_prefix(row, hashes, max(len(ids) - 1, 0))
            self._ledger.publisher.expect(row, hashes, length)
        return sequence

    def step(self, new_tokens: Mapping[int, int]) -> SequenceStep:
        """Adds so many tokens to each sequence. The calls' rows come in the mapping's order.

        Use it in `with`, or `async with`. Entering takes the blocks, or raises `OutOfBlocks`.
        If an exception leaves the block, every sequence is as it was.
        """
        return SequenceStep(self._ledger, _checked_mapping(new_tokens))

    def fits(self, new_tokens: Mapping[int, int]) -> bool:
        """Whether there are enough free blocks for this step now."""
        try:
            with self._ledger.lock:
                self._ledger.plan(_checked_mapping(new_tokens))
        except OutOfBlocks:
            return False
        return True

    def fork(self, sequence: int) -> int:
        """A new sequence with the same tokens. They share each block until one writes to it."""
        with self._ledger.lock:
            parent = self._roster.idle_row(sequence)
            with self._ledger.changing:
                child, row = self._add(self._salts[sequence])
                self._roster.lengths[row] = length = int(self._roster.lengths[parent])
                for tables in self._groups:
                    tables.fork(parent, row, length)
        return child

    def truncate(self, sequence: int, length: int) -> None:
        """Keeps the first `length` tokens. A window or a compressor limits how far back that is."""
        with self._ledger.lock:
            row = self._roster.idle_row(sequence)
            current = int(self._roster.lengths[row])
            length = integer("length", length, 0, current)
            if 0 < length < current:
                tables = max(self._groups, key=lambda x: x.shortest_cut(row, current))
                if length < (least := min(tables.shortest_cut(row, current), current)):
                    raise InvalidArgument(
                        f"length is {length}; it must be 0, or from {least} to {current}, because "
                        f"{tables.caches[0]!r} has dropped earlier tokens (see speculative_tokens)"
                    )
            with self._ledger.changing:
                self._truncate(row, length)

    def free(self, sequence: int) -> None:
        """Ends a sequence. Its blocks with known tokens can be reused until they are evicted."""
        with self._ledger.lock:
            row = self._roster.idle_row(sequence)
            with self._ledger.changing:
                self._truncate(row, 0)
                self._roster.remove(sequence)
                del self._salts[sequence]

    def set_tokens(self, sequence: int, tokens: TensorLike) -> None:
        """Gives its token ids from position 0, so that `new` can reuse generated tokens too."""
        ids = token_ids(tokens)
        with self._ledger.lock:
            row = self._roster.idle_row(sequence)
            hashes = block_hashes(self._groups, ids, self._salts[sequence])
            length = int(self._roster.lengths[row])
            check_unchanged(row, hashes, length)
            self._ledger.publisher.expect(row, hashes, length)

    def length(self, sequence: int) -> int:
        """Its tokens, not counting those of a step that is still open."""
        with self._ledger.lock:
            return int(self._roster.lengths[self._roster.row(sequence)])

    def block_ids(self, sequence: int, cache: Resident | None = None) -> list[int]:
        """Its blocks in order, with those of an open step. The default cache is the first."""
        tables = self._tables(cache)
        with self._ledger.lock:
            table = tables.blocks[self._roster.row(sequence)]
            return list(table[table >= 0].tolist())

    @property
    def free_blocks(self) -> int:
        """Of the first cache. Cached prefixes that no sequence holds count as free."""
        return self.free_blocks_in(self._first_cache)

    def free_blocks_in(self, cache: Resident) -> int:
        with self._ledger.lock:
            return self._tables(cache).pool.available

    def __len__(self) -> int:
        return len(self._roster.rows)

    def __iter__(self) -> Iterator[int]:
        """The live sequences, oldest first. They may be freed meanwhile."""
        with self._ledger.lock:
            return iter(list(self._roster.rows))

    def _add(self, salt: bytes) -> tuple[int, int]:
        sequence, row = self._roster.add()
        self._salts[sequence] = salt
        for tables in self._groups:
            if row >= len(tables.blocks):
                tables.resize(rows=len(self._roster.lengths))
        return sequence, row

    def _truncate(self, row: int, length: int) -> None:
        for tables in self._groups:
            tables.truncate(row, length)
        self._roster.lengths[row] = length
        self._ledger.publisher.forget(row)

    def _tables(self, cache: Resident | None) -> Tables:
        cache = self._first_cache if cache is None else cache
        if not isinstance(cache, Resident) or cache not in self._ledger.tables_of:
            raise not_one_of("cache", cache, self._ledger.tables_of)
        return self._ledger.tables_of[cache]


def _checked_mapping(new_tokens: Mapping[int, int]) -> Mapping[int, int]:
    if not isinstance(new_tokens, Mapping):
        raise InvalidArgument(f"new_tokens is {new_tokens!r}; it must map sequences to counts")
    return new_tokens
