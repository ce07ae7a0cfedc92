"""V4's compressed entries: what a step means for their caches, and for the compressors' state."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mqa_kernels import InvalidArgument, Rows, Slots, SparsePlan, plan_sparse
from mqa_kernels.checks import Indices, check_range, check_unique, host_indices
from mqa_server.caches.registry import Cache
from mqa_server.engine.job import CacheUse
from mqa_server.errors import calling_them
from mqa_server.operations.call import Call, Resources, Step, required
from mqa_server.operations.steps import Following, rows_of, slots_of

T = TypeVar("T")

_NAMES = {"block_tables": "entry_tables", "slots": "the list of the new entries' slots"}


class NewTokens(NamedTuple):
    state_slots: Slots
    """Each row's block in a compressor cache, or -1 for padding."""
    sequences: Indices
    """Those that have new tokens. The other arrays have a value for each of them."""
    blocks: Indices
    starts: Indices
    counts: Indices


@dataclass(frozen=True)
class Entries:
    """Of the calls of one shape, in any step."""

    server: Resources
    num_rows: int
    ratio: int
    block_size: int

    def step(self, step: Step) -> Step:
        """The step as the entries see it. A row has those that are complete, and may add one."""
        key = self.num_rows, self.ratio, self.block_size
        return step.remember("entries", key, lambda: self._step(step))

    def rows(self, step: Step) -> Rows:
        return rows_of(self.step(step), self.server.limits, self.num_rows, None)

    def prepare(self, step: Step, make: Callable[[Step], T]) -> T:
        """`make` plans a read of the entries, from their own step."""
        with calling_them(_NAMES):
            return make(self.step(step))

    def reading(self, call: Call, cache: Cache, window: SparsePlan) -> CacheUse:
        """The ranges of a latent cache of entries. The window's plan decides the launch."""
        options: dict[str, Any] = {"heads": window.heads, "backend": window.backend}

        def plan() -> SparsePlan:
            rows, layer = self.rows(call.step), cache.spec.wrap(cache.blocks(0))
            with call.planning("planning entries") if window.backend != "torch" else nullcontext():
                return plan_sparse(layer, rows, k=0, split_kv=1, **options)

        key = self.num_rows, cache.spec, cache.num_blocks, *options.values()
        found = self.prepare(call.step, lambda step: step.remember("ranges", key, plan))
        following = Following(found, None, self.server.limits, lambda _: {}, {})
        return CacheUse(found, following=following)

    def writing(self, read: CacheUse, step: Step, capacity: int) -> CacheUse:
        """Adds the new entries' slots to such a read, whose plan has checked their blocks."""
        follow = read.following

        def with_slots(use: CacheUse, step: Step) -> CacheUse:
            slots = self.prepare(step, lambda own: slots_of(own, capacity, self.server.device))
            return use._replace(slots=slots)

        def following(step: Step) -> CacheUse | None:
            found = follow(self.step(step)) if follow else None
            return None if found is None else with_slots(found, step)

        return with_slots(read, step)._replace(following=following)

    def new_tokens(self, step: Step, capacity: int) -> NewTokens:
        """For a compressor cache of so many blocks."""
        key = self.num_rows, capacity
        return step.remember("new tokens", key, lambda: self._new_tokens(step, capacity))

    def _token_rows(self, step: Step) -> Rows:
        return rows_of(step, self.server.limits, self.num_rows, None)

    def _step(self, step: Step) -> Step:
        rows, size = self._token_rows(step), self.block_size
        _check_consecutive(rows)
        given = required("entry_tables", step.batch.get("entry_tables"))
        tables = host_indices("entry_tables", given, (len(rows.block_tables), "max_blocks"))
        ends, width = rows.ends // self.ratio, tables.shape[1]
        if ends.max(initial=0) > width * size:
            raise InvalidArgument(
                f"entry_tables covers {width * size} entries ({width} blocks of {size}); "
                f"row {ends.argmax()} has {ends.max()} at ratio {self.ratio}"
            )
        is_completed = (ends > 0) & (rows.ends % self.ratio == 0)
        blocks, places = np.divmod(ends[is_completed] - 1, size)
        slots = np.full(len(rows), -1)
        slots[is_completed] = tables[rows.sequences[is_completed], blocks] * size + places
        ranges = {"row_sequences": rows.sequences, "row_starts": 0 * ends, "row_ends": ends}
        return Step({"block_tables": tables, **ranges}, slots)

    def _new_tokens(self, step: Step, capacity: int) -> NewTokens:
        rows = self._token_rows(step)
        given = required("state_ids", step.batch.get("state_ids"))
        ids = host_indices("state_ids", given, (len(rows.block_tables),))
        is_live = rows.ends > 0
        used, first_rows, counts = np.unique(
            rows.sequences[is_live], return_index=True, return_counts=True
        )
        is_used = np.bincount(used, minlength=len(ids)) > 0
        check_range("state_ids", ids * is_used, 0, capacity - 1)
        check_unique("state_ids", ids[is_used])
        by_sequence = Slots(np.where(is_used, ids, -1), capacity, self.server.device)
        slots = by_sequence.repeated(np.where(is_live, rows.sequences, -1))
        return NewTokens(slots, used, ids[used], rows.ends[is_live][first_rows] - 1, counts)


def _check_consecutive(rows: Rows) -> None:
    """Only lengths that are given row by row can fail this."""
    live = np.flatnonzero(rows.ends > 0)
    follows = (np.diff(live) == 1) & (np.diff(rows.ends[live]) == 1)
    if (is_apart := (np.diff(rows.sequences[live]) == 0) & ~follows).any():
        before, row = live[is_apart.argmax() :][:2]
        raise InvalidArgument(
            f"context_lens has {rows.ends[before]} for row {before} and {rows.ends[row]} for row "
            f"{row}; a sequence's new tokens must be consecutive"
        )
