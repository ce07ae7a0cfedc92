"""The indexer's whole job: score a batch and keep each row's best keys, in bounded memory."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from mqa_kernels.backends import choose_backend
from mqa_kernels.checks import check_int
from mqa_kernels.device import Backend, Device
from mqa_kernels.formats.index_layout import IndexLayout
from mqa_kernels.indexer import backends
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.logits import check_index_queries, mqa_logits
from mqa_kernels.indexer.plan import LogitsPlan, plan_checked_rows
from mqa_kernels.indexer.settings import IndexerSettings, indexer_settings
from mqa_kernels.indexer.top_k_plan import Selection, TopKPlan, empty_selection, plan_top_k
from mqa_kernels.planning.buffers import bucket, padded_lines
from mqa_kernels.planning.rows import Rows
from mqa_kernels.planning.schedule import Schedule, check_split

DEFAULT_SCRATCH_BYTES = 256 << 20


class RowGroup(NamedTuple):
    """Rows whose logits exist at the same time."""

    rows: slice
    logits: LogitsPlan
    top_k: TopKPlan

    def padded(self) -> "RowGroup":
        logits = replace(self.logits.padded(), width=bucket(self.logits.width))
        rounds = self.top_k.rounds
        if len(rounds) == 2:
            rounds = (padded_lines(rounds[0], [[0, 0, 0, 0]]), rounds[1])
        return RowGroup(self.rows, logits, replace(self.top_k, rows=logits.rows, rounds=rounds))


@dataclass(frozen=True)
class SelectPlan:
    num_rows: int
    heads: int
    k: int
    layout: IndexLayout
    device: Device
    backend: Backend
    schedule: Schedule
    groups: tuple[RowGroup, ...]

    @property
    def split_kv(self) -> int:
        return max(group.logits.split_kv for group in self.groups)

    @property
    def scratch_bytes(self) -> int:
        """Device memory that a call takes for logits and candidates."""
        return max(_scratch_bytes(group.top_k) for group in self.groups)

    @property
    def signature(self) -> Hashable:
        return tuple(
            (logits.signature, top_k.is_short, *map(len, top_k.rounds))
            for _, logits, top_k in self.groups
        )

    @property
    def graph_bytes(self) -> int:
        return self.scratch_bytes + 2 * sum(group.logits.graph_bytes for group in self.groups)

    @property
    def is_chunked(self) -> bool:
        return len(self.groups) > 1

    def padded(self) -> "SelectPlan":
        return replace(self, groups=tuple(group.padded() for group in self.groups))

    def upload(self) -> None:
        for group in self.groups:
            group.logits.upload()
            group.top_k.upload()

    def update(self, other: "SelectPlan") -> None:
        for group, new in zip(self.groups, other.groups, strict=True):
            group.logits.update(new.logits)
            group.top_k.update(new.top_k)

    def shifted(self, first_block: torch.Tensor) -> "SelectPlan":
        """The slots that top-k returns stay those of one layer."""
        groups = (group._replace(logits=group.logits.shifted(first_block)) for group in self.groups)
        return replace(self, groups=tuple(groups))


def plan_select(
    cache: IndexCache,
    rows: Rows,
    *,
    heads: int,
    k: int,
    split_kv: int | None = None,
    schedule: Schedule | None = None,
    scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
    backend: Backend | None = None,
    device: Device | None = None,
    settings: IndexerSettings | None = None,
) -> SelectPlan:
    """Like `plan_logits`, but balanced by default, and in row groups that fit `scratch_bytes`."""
    check_split(split_kv, schedule)
    schedule = schedule or ("legacy" if split_kv else "balanced")
    device = device or cache.device
    backend_is_default = backend is None
    backend = choose_backend(device, cache.layout, backend)
    settings = settings or indexer_settings(device, cache.layout, backend, heads)
    block_size = cache.layout.block_size
    rows = rows.checked(block_size, cache.num_blocks)

    row_bytes = least_scratch_bytes(rows, k, device, settings)
    check_int("scratch_bytes", scratch_bytes, row_bytes, 2**63)
    size = _even_share(len(rows), scratch_bytes // max(1, row_bytes))
    groups = []
    for first in range(0, max(1, len(rows)), size):
        span = slice(first, first + size)
        part = rows if size >= len(rows) else rows[span].checked(block_size, cache.num_blocks)
        logits = plan_checked_rows(
            cache, part, heads, _padded(part.longest), split_kv, schedule, backend, device,
            settings, backend_is_default=backend_is_default,
        )  # fmt: skip
        groups.append(
            RowGroup(span, logits, plan_top_k(part, k, block_size, device, backend, settings.top_k))
        )
    return SelectPlan(len(rows), heads, k, cache.layout, device, backend, schedule, tuple(groups))


def least_scratch_bytes(
    rows: Rows, k: int, device: Device, settings: IndexerSettings | None = None
) -> int:
    """What the longest row needs, alone."""
    longest = Rows.contiguous([0], [rows.longest], rows.longest)
    top_k = (settings or indexer_settings(device)).top_k
    return _scratch_bytes(plan_top_k(longest, k, 1, device, device.backend(), top_k))


def select(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: IndexCache,
    plan: SelectPlan,
    *,
    q_scales: torch.Tensor | None = None,
    return_slots: bool = False,
    between_groups: Callable[[], None] | None = None,
) -> Selection:
    """`top_k` of `mqa_logits`. A row's result is the same alone as in any batch, under any plan.

    `between_groups` is called before each row group but the first.
    """
    check_index_queries(q, q_scales, weights, plan.layout, plan.num_rows, plan.heads)
    if return_slots:
        check_int("the number of slots in the cache", cache.num_slots, 0, 2**31)
    counters = [group.top_k.programs for group in plan.groups]
    result = empty_selection(plan.num_rows, plan.k, sum(counters), plan.device, slots=return_slots)
    for (rows, logits_plan, top_k_plan), nan_counts in zip(
        plan.groups, result.nan_counts.split(counters), strict=True
    ):
        if rows.start and between_groups:
            between_groups()
        scales = None if q_scales is None else q_scales[rows]
        logits = mqa_logits(
            q[rows], weights[rows], cache, logits_plan, q_scales=scales, clean=False
        )
        slots = None if result.slots is None else result.slots[rows]
        part = Selection(result.indices[rows], result.scores[rows], slots, nan_counts)
        backends.load(plan.backend).top_k(logits, top_k_plan, part)
        del logits  # Before the next group's are allocated.
    return result


def _padded(width: int) -> int:
    return -(-width // 32) * 32


def _scratch_bytes(plan: TopKPlan) -> int:
    return 4 * len(plan.rows) * _padded(plan.rows.longest) + plan.scratch_bytes


def _even_share(rows: int, most: int) -> int:
    """The size of the fewest equal groups, a multiple of the four rows that can share keys."""
    if most < 4:
        return max(1, most)
    groups = max(1, -(-rows // (most // 4 * 4)))
    return max(1, -(-rows // (4 * groups))) * 4
