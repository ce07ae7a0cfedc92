"""What is worked out from a step, once for all its layers and calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mqa_kernels import MAX_CONTEXT, Backend, Device, InvalidArgument, Rows, Slots
from mqa_kernels.checks import check_int
from mqa_kernels.planning.plan import Plan
from mqa_server.caches.limits import Limits
from mqa_server.caches.spec import Spec
from mqa_server.engine.job import CacheUse, Job
from mqa_server.engine.staging import Array
from mqa_server.errors import check_limit
from mqa_server.operations.call import Executed, Step, required

if TYPE_CHECKING:
    from mqa_server.config.tuning import TuningTable

MAX_TABLE_ENTRIES = 2**26
_NOT_OF_ROWS = ("entry_tables", "state_ids")


def job_for(job: Job, step: Step) -> Job | None:
    """The same job for a later step, with new plans and slots. None if that needs other launches.

    The caller must hold the device.
    """
    uses = {}
    for name, use in job.uses.items():
        if use.following is None or (found := use.following(step)) is None:
            return None
        uses[name] = found._replace(following=use.following)
    new = replace(job, uses=uses, selection=job.selection and job.selection._replace(step=step.id))
    vars(new).update(layout=job.layout, graph_key=job.graph_key)
    return new


@dataclass(frozen=True)
class Following:
    """`CacheUse.following`, for a kernel that reads a cache and perhaps appends to it."""

    plan: Plan[Any]
    slots: Slots | None
    limits: Limits
    tuned_split: Callable[[Rows], dict[str, Any]]
    split: dict[str, Any]

    def __call__(self, step: Step) -> CacheUse | None:
        rows = rows_of(step, self.limits, self.plan.num_rows, None)
        if self.tuned_split(rows) != self.split or not (found := self.plan.following(rows)):
            return None
        (plan, split_kv), slots, unread = found, self.slots, 0
        if slots is not None:
            count, slots = len(slots), slots_of(step, slots.capacity, plan.device)
            if len(slots) != count:
                return None
            unread = unread_in(step, slots, rows, plan.layout.block_size)
        if plan.backend != "torch" and plan.is_chunked:
            return None
        return CacheUse(plan, slots, Executed(split_kv, plan.schedule, plan.backend), unread)


def rows_of(step: Step, limits: Limits, num_rows: int, contiguous_keys: int | None) -> Rows:
    key = num_rows, contiguous_keys
    return step.remember("rows", key, lambda: _rows(step.batch, limits, *key))


def slots_of(step: Step, capacity: int, device: Device) -> Slots:
    return step.remember(
        "slots", capacity, lambda: Slots(required("slots", step.slots), capacity, device)
    )


def unread_in(step: Step, slots: Slots, rows: Rows, block_size: int) -> int:
    key = len(rows), rows.block_tables.shape, block_size
    return step.remember("unread", key, lambda: count_unread(slots, rows, block_size))


def tuned_split(
    table: "TuningTable",
    operation: str,
    spec: Spec,
    heads: int,
    most_keys: int | None,
    backend: Backend,
    rows: Rows,
) -> dict[str, Any]:
    if not table.entries:
        return {}
    longest = min(int((rows.ends - rows.starts).max(initial=0)), most_keys or MAX_CONTEXT)
    return table.choose(operation, spec, heads, len(rows), longest, backend)


def _rows(
    batch: Mapping[str, Array], limits: Limits, num_rows: int, contiguous_keys: int | None
) -> Rows:
    for name, array in batch.items():
        check_int(f"the size of {name}", array.size, 0, MAX_TABLE_ENTRIES)
        entries = (array.shape[0] if array.ndim else 0) - (name == "cu_seqlens_q")
        check_limit(f"the length of {name}", entries, "max_rows", limits.max_rows)
    batch = {name: x for name, x in batch.items() if name not in _NOT_OF_ROWS}
    names = set(batch)
    if contiguous_keys is not None:
        if names != {"row_starts", "row_ends"}:
            raise InvalidArgument(
                f"the batch has {sorted(names)}; contiguous keys need row_starts and row_ends"
            )
        return Rows.contiguous(**batch, num_keys=contiguous_keys)
    if names == {"block_tables", "context_lens"}:
        return Rows.decode(**batch, num_rows=num_rows)
    if names == {"block_tables", "context_lens", "cu_seqlens_q"}:
        return Rows.prefill(**batch, num_rows=num_rows)
    if names == {"block_tables", "row_sequences", "row_starts", "row_ends"}:
        return Rows.ranges(**batch)
    raise InvalidArgument(
        f"the batch has {sorted(names)}; it must have block_tables, with either context_lens "
        "(and perhaps cu_seqlens_q) or row_sequences, row_starts and row_ends"
    )


def count_unread(slots: Slots, rows: Rows, block_size: int) -> int:
    """How many slots lie in no sequence, or past the end of their sequence's last row."""
    is_live = rows.ends > 0
    sequences, last = rows.sequences[is_live], rows.ends[is_live] - 1
    # Nearly always, a new token is the last key of its own row.
    own = rows.block_tables[sequences, last // block_size] * block_size + last % block_size
    if np.array_equal(own, slots.host[slots.host >= 0]):
        return 0
    others = np.setdiff1d(slots.host[slots.host >= 0], own, assume_unique=True)
    if not others.size:
        return 0
    lengths = np.zeros(len(rows.block_tables), np.int64)
    np.maximum.at(lengths, sequences, last + 1)
    used = lengths[:, None] - np.arange(rows.block_tables.shape[1]) * block_size
    blocks, filled = rows.block_tables[used > 0], used[used > 0]
    wanted, places = np.unique(others // block_size, return_inverse=True)
    most_filled, is_wanted = np.zeros(len(wanted), np.int64), np.isin(blocks, wanted)
    np.maximum.at(most_filled, wanted.searchsorted(blocks[is_wanted]), filled[is_wanted])
    return int((others % block_size >= most_filled[places]).sum())
