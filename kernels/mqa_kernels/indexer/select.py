"""The indexer's whole job: score a batch and keep each row's best keys, in bounded memory."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from mqa_kernels.checks import check_int, check_planned_for
from mqa_kernels.device import Backend, Device
from mqa_kernels.indexer import backends
from mqa_kernels.indexer.cache import IndexCache, from_operands, operands
from mqa_kernels.indexer.logits import check_index_call, score
from mqa_kernels.indexer.plan import LogitsSpec, logits_spec
from mqa_kernels.indexer.segments import Ranges, Segments, Selection, empty_selection
from mqa_kernels.indexer.settings import IndexerSettings, indexer_settings
from mqa_kernels.operators import operator
from mqa_kernels.planning.chunks import Pause
from mqa_kernels.planning.device_rows import DeviceRows
from mqa_kernels.planning.plan import Plan
from mqa_kernels.planning.rows import Rows
from mqa_kernels.planning.schedule import Schedule, check_split
from mqa_kernels.recording import stop_recording

DEFAULT_SCRATCH_BYTES = 256 << 20


@dataclass(frozen=True, kw_only=True)
class SelectSpec(LogitsSpec):
    """Each division is a chunk of the rows, whose logits exist at the same time."""

    segments: tuple[Segments, ...]

    @property
    def scratch_bytes(self) -> int:
        return 4 * len(self.batch.divisions[0].rows) * self.width + self.segments[0].scratch_bytes

    def padded(self) -> Self:
        return super().padded()._with_segments()

    def _with_segments(self, k: int | None = None) -> Self:
        shared = self.width, k or self.segments[0].k, self.batch.device, self.settings.top_k
        segments = (Segments.of(len(division.rows), *shared) for division in self.batch.divisions)
        return replace(self, segments=tuple(segments))


class SelectPlan(Plan[SelectSpec]):
    @property
    def k(self) -> int:
        return self.spec.segments[0].k

    @property
    def is_chunked(self) -> bool:
        return len(self.spec.segments) > 1


def plan_select(
    cache: IndexCache,
    rows: Rows | DeviceRows,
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
    """Like `plan_logits`, but balanced by default, and in chunks of rows within `scratch_bytes`."""
    check_split(split_kv, schedule)
    schedule = schedule or ("legacy" if split_kv else "balanced")
    whole = logits_spec(cache, rows, heads, None, split_kv, schedule, backend, device, settings)
    (division,), count = whole.batch.divisions, len(rows)
    row_bytes = least_scratch_bytes(whole.width, k, whole.batch.device, whole.settings)
    check_int("scratch_bytes", scratch_bytes, row_bytes, 2**63)
    size = _even_share(count, scratch_bytes // row_bytes)
    spans = (range(first, min(first + size, count)) for first in range(0, max(1, count), size))
    divisions = tuple(replace(division, rows=span, max_groups=len(span)) for span in spans)
    changed: dict[str, Any] = {
        "batch": replace(whole.batch, divisions=divisions),
        "counts": tuple(division.capacity for division in divisions),
        "width": _aligned(whole.width),
    }
    return SelectPlan.of(SelectSpec(**vars(whole) | changed, segments=())._with_segments(k), rows)


def least_scratch_bytes(
    width: int, k: int, device: Device, settings: IndexerSettings | None = None
) -> int:
    """What one row of so many keys needs."""
    width, top_k = _aligned(width), (settings or indexer_settings(device)).top_k
    return 4 * width + Segments.of(1, width, k, device, top_k).scratch_bytes


def select(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: IndexCache,
    plan: SelectPlan,
    *,
    q_scales: torch.Tensor | None = None,
    return_slots: bool = False,
    between_groups: Pause | None = None,
) -> Selection:
    """`top_k` of `mqa_logits`. A row's result is the same alone as in any batch, under any plan.

    `between_groups` is called before each chunk of rows but the first.
    """
    check_planned_for(cache, plan)
    counters = sum([segments.programs for segments in plan.spec.segments])
    result = empty_selection(plan.num_rows, plan.k, counters, plan.device, slots=return_slots)
    if between_groups is None:
        values, scales = operands(cache)
        _select(*result, q, q_scales, weights, values, scales, *plan.operands)
    else:
        _select_into(result, q, q_scales, weights, cache, plan, between_groups)
    return result


@operator("indices", "scores", "slots", "nan_counts")
def _select(
    indices: torch.Tensor,
    scores: torch.Tensor,
    slots: torch.Tensor | None,
    nan_counts: torch.Tensor,
    q: torch.Tensor,
    q_scales: torch.Tensor | None,
    weights: torch.Tensor,
    values: torch.Tensor,
    scales: torch.Tensor | None,
    plan_name: str,
    buffer: torch.Tensor,
    layer_tables: torch.Tensor | None,
) -> None:
    plan = SelectPlan.named(plan_name, buffer, layer_tables)
    result = Selection(indices, scores, slots, nan_counts)
    cache = from_operands(plan.layout, values, scales)
    _select_into(result, q, q_scales, weights, cache, plan, None)


def _select_into(
    result: Selection,
    q: torch.Tensor,
    q_scales: torch.Tensor | None,
    weights: torch.Tensor,
    cache: IndexCache,
    plan: SelectPlan,
    pause: Pause | None,
) -> None:
    check_index_call(q, q_scales, weights, cache, plan)
    if result.slots is not None:
        check_int("the number of slots in the cache", cache.num_slots, 0, 2**31)
    spec, own_tables = plan.spec, plan.spec.batch.arrays(plan.buffer).tables
    scratch = q.new_empty((len(spec.batch.divisions[0].rows), spec.width), dtype=torch.float32)
    counters = result.nan_counts.split([segments.programs for segments in spec.segments])
    for work, segments, nan_counts in zip(plan.work(), spec.segments, counters, strict=True):
        rows = slice(work.division.rows.start, work.division.rows.stop)
        if rows.start:
            stop_recording()
            if pause:
                pause()
        logits, scales = scratch[: len(work.rows)], None if q_scales is None else q_scales[rows]
        score(logits, q[rows], scales, weights[rows], cache, work, None)
        slots = None if result.slots is None else result.slots[rows]
        part = Selection(result.indices[rows], result.scores[rows], slots, nan_counts)
        ranges = Ranges(segments, work.rows, own_tables, cache.layout.block_size, plan.backend)
        backends.load(plan.backend).top_k(logits, ranges, part)


def _aligned(width: int) -> int:
    return -(-width // 32) * 32


def _even_share(rows: int, most: int) -> int:
    """The size of the fewest equal chunks, a multiple of the four rows that can share keys."""
    if most < 4:
        return max(1, most)
    chunks = max(1, -(-rows // (most // 4 * 4)))
    return max(1, -(-rows // (4 * chunks))) * 4
