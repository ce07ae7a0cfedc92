"""Joining the partial results of a row that was split."""

import triton
import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.planning.device_code.lines import load_counts, load_item
from mqa_kernels.softmax.device_code.online import NO_PEAK, normalize, store_result


@kernel
def merge_kernel(
    result: tl.tuple,
    partials: tl.tuple,
    counts: tl.tensor,  # int32 [Counts]
    merges: tl.tensor,  # int32 [merges, Item]
    group_rows: tl.int32,
    num_rows: tl.int32,
    fixed_splits: tl.int32,  # If not 0, every row has so many, and there is no list.
    shared_up_to: tl.int32,  # With more vectors than this, each is left to one program.
    CONFIG: tl.constexpr,
) -> None:
    """Each program takes some rows, one head at a time."""
    wait_for_inputs(False)
    is_listed = fixed_splits == 0
    places = tl.where(is_listed, load_counts(counts, is_listed).merges * group_rows, num_rows)
    vectors, listed = places * CONFIG.heads, (merges, group_rows, fixed_splits)
    if CONFIG.parts > 1 and vectors <= shared_up_to:
        _merge_vectors(result, partials, vectors, listed, CONFIG.parts, CONFIG)
    else:
        _merge_vectors(result, partials, vectors, listed, 1, CONFIG)


@triton.jit
def _merge_vectors(
    result: tl.tuple,
    partials: tl.tuple,
    vectors: tl.tensor,
    listed: tl.tuple,
    PARTS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = CONFIG.padded_value_dim // PARTS
    merges, group_rows, fixed_splits = listed
    is_listed = fixed_splits == 0
    for task in range(tl.program_id(0), vectors * PARTS, tl.num_programs(0)):
        place, head = task // PARTS // CONFIG.heads, task // PARTS % CONFIG.heads
        group, member = load_item(merges, place // group_rows, is_listed), place % group_rows
        row = tl.where(is_listed, group.first_row + member, place)
        first = tl.where(is_listed, group.first_partial + member * group.splits, row * fixed_splits)
        if ~is_listed | (member < group.row_count):
            dim = task % PARTS * WIDTH + tl.arange(0, WIDTH)[None, :]
            splits = group.splits + fixed_splits
            _merge(result, partials, row, head, dim, first, splits, CONFIG.step * PARTS, CONFIG)


@triton.jit
def _merge(
    result: tl.tuple,
    partials: tl.tuple,
    row: tl.tensor,
    head: tl.tensor,
    dim: tl.tensor,
    first: tl.tensor,
    splits: tl.tensor,
    STEP: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = CONFIG.heads
    DIM: tl.constexpr = CONFIG.value_dim
    head += tl.arange(0, 1)

    weighted = tl.zeros(dim.shape, tl.float32)
    peak, total = tl.full([1], NO_PEAK, tl.float32), tl.zeros([1], tl.float32)
    for done in range(0, splits, STEP):
        split = done + tl.arange(0, STEP)
        partial, live = (first + split).to(tl.int64) * HEADS + head, split < splits
        log_totals = tl.load(partials.log_totals + partial, live, other=-float("inf"))
        outputs = tl.load(
            partials.outputs + partial[:, None] * DIM + dim, live[:, None] & (dim < DIM), other=0.0
        )
        new_peak = tl.maximum(peak, tl.max(log_totals))
        decay, shares = tl.exp2(peak - new_peak), tl.exp2(log_totals - new_peak)
        weighted = weighted * decay[:, None] + tl.sum(outputs * shares[:, None], 0, keep_dims=True)
        peak, total = new_peak, total * decay + tl.sum(shares)

    output, log_total = normalize(weighted, peak, total)
    vector = row.to(tl.int64) * HEADS + head
    store_result(result, vector, head, head < HEADS, dim, output, log_total, DIM)
