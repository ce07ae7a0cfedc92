"""All the bookkeeping, and a step's changes to it as a transaction. Nothing here calls a server."""

import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mqa_client.errors import MqaError
from mqa_client.sequences.batch import Batch
from mqa_client.sequences.paged import EntryTables
from mqa_client.sequences.prefixes import Publisher
from mqa_client.sequences.roster import Roster
from mqa_client.sequences.state import StateTables
from mqa_client.sequences.tables import Growth, Tables
from mqa_client.wire.tensors import Array


class Reservation(NamedTuple):
    batch: Batch
    changes: list[tuple[Tables, Growth, Array]]
    """For each group, with the blocks that it got."""

    def copies(self) -> Iterator[tuple[Any, dict[str, Array]]]:
        """Each cache that must copy blocks before the step writes, and `copy_blocks`' arguments."""
        for tables, growth, new in self.changes:
            if len(copied := (growth.old_blocks >= 0).nonzero()[0]):
                ids = {"source_ids": growth.old_blocks[copied], "target_ids": new[copied]}
                yield from ((cache, ids) for cache in tables.caches)


class ChangeGuard:
    """Around each change. One that Ctrl-C cuts short could give a block to two sequences."""

    is_half_done = False

    def check(self) -> None:
        if self.is_half_done:
            raise MqaError(
                "an interrupt left the block tables half changed; "
                "start again with a new `Sequences`, or a new `attach`"
            )

    def __enter__(self) -> None:
        self.check()
        self.is_half_done = True

    def __exit__(self, error_type: object, *_: object) -> None:
        self.is_half_done = error_type is not None


class Ledger:
    def __init__(self, groups: list[Tables]) -> None:
        self.groups = groups
        self.tables_of = {cache: tables for tables in groups for cache in tables.caches}
        self.of_compressors = [x for x in groups if isinstance(x, EntryTables | StateTables)]
        self.with_steps = [
            x for x in self.tables_of if self.tables_of[x] not in self.of_compressors
        ]
        """The caches that hold tokens. The others are only named in their calls."""
        self.roster = Roster()
        self.publisher = Publisher()
        self.lock = threading.Lock()
        self.changing = ChangeGuard()
        self._pid = os.getpid()

    def plan(self, new_tokens: Mapping[int, int]) -> tuple[Batch, list[Growth]]:
        self.changing.check()
        batch = self.roster.batch(new_tokens)
        return batch, [tables.plan(batch) for tables in self.groups]

    def reserve(self, new_tokens: Mapping[int, int]) -> Reservation:
        if os.getpid() != self._pid:
            raise MqaError(
                "these sequences were made before a fork, and their blocks are the parent's; "
                "give the child caches and `Sequences` of its own"
            )
        with self.lock:
            # Every group is planned before any grows, so that a refusal changes nothing.
            batch, growths = self.plan(new_tokens)
            planned = zip(self.groups, growths, strict=True)
            with self.changing:
                self.roster.in_step[batch.rows] = True
                return Reservation(batch, [(x, growth, x.grow(growth)) for x, growth in planned])

    def arguments(self, batch: Batch, cache: Any) -> dict[str, Array]:
        """For `cache.step`."""
        arguments = {"context_lens": batch.stops}
        if not batch.common_count:
            arguments["cu_seqlens_q"] = batch.cu_seqlens_q
        with self.lock:
            arguments |= self.tables_of[cache].arguments(batch)
            if hasattr(cache, "v4_attend"):
                for tables in self.of_compressors:
                    arguments |= tables.arguments(batch)
        return arguments

    def commit(self, reservation: Reservation) -> None:
        batch = reservation.batch
        with self.lock, self.changing:
            # First, because a window may give back blocks that this step has filled.
            self.publisher.commit(batch)
            for tables, growth, _ in reservation.changes:
                tables.commit(batch, growth)
            self.roster.lengths[batch.rows] = batch.stops
            self.roster.in_step[batch.rows] = False

    def roll_back(self, reservation: Reservation) -> None:
        with self.lock:
            if self.changing.is_half_done:
                return  # An error here would replace the interrupt.
            with self.changing:
                for tables, growth, _ in reservation.changes:
                    tables.roll_back(reservation.batch, growth)
                self.roster.in_step[reservation.batch.rows] = False
