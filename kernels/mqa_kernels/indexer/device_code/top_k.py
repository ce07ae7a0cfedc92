"""The top-k kernel. A program selects from one segment of a row, of any length, in three steps.

1. Deal the scores into 2k or more piles. The k-th largest of the piles' maxima is a bound that at
   least k scores reach and, unless many tie, not many more.
2. Count the scores that reach it. If they fit the shortlist, copy them there, in order.
3. Find the exact k-th score in the shortlist, or in the segment itself if they did not fit, and
   write out what reaches it, in order.

Nothing is stored before it has been counted, so no data can overflow anything.
"""

from functools import partial

import triton
import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.indexer.device_code.segments import find_segment
from mqa_kernels.indexer.device_code.shortlist import (
    count_reaching,
    entry,
    fill_shortlist,
    store_pile_maxima,
)
from mqa_kernels.indexer.device_code.stretches import scan_two, stretches, sums_before
from mqa_kernels.indexer.device_code.threshold import find_threshold, load_entries
from mqa_kernels.planning.device_code.lines import load_row


@partial(
    kernel,
    unaligned=[
        "source",
        "rows",
        "kept_indices",
        "kept_scores",
        "indices",
        "scores",
        "slots",
        "nan_counts",
    ],
)
def top_k_kernel(
    source: tl.tensor,  # float32: the logits, or in the second round `kept_scores`
    stride: tl.int64,
    rows: tl.tensor,  # int32 [num_rows, Row]
    num_rows: tl.int32,
    may_cut: tl.int32,
    second_round: tl.int32,
    shortlists: tl.tensor,  # int64 [programs, piles]
    piles: tl.int32,
    kept_indices: tl.tensor,  # int32 [programs, k]: the best of each segment of a row that was cut
    kept_scores: tl.tensor,
    indices: tl.tensor,  # int32 [num_rows, k]
    indices_stride: tl.int64,
    scores: tl.tensor,  # float32 [num_rows, k]
    padding: tl.float32,
    slots: tl.tensor,  # int32 [num_rows, k]
    with_slots: tl.int32,
    nan_counts: tl.tensor,  # int32 [programs], filled in the first round
    tables: tl.tensor,  # int32 [sequences, table_width]
    table_width: tl.int64,
    k: tl.int32,
    CONFIG: tl.constexpr,
) -> None:
    wait_for_inputs(False)
    program, is_second = tl.program_id(0), second_round == 1
    index, first, segments = program, program, program * 0 + 1
    if may_cut == 1:
        index, first, segments = find_segment(rows, num_rows, k, is_second, CONFIG)
    if segments <= second_round:
        tl.store(nan_counts + program, 0, ~is_second)
        return

    row = load_row(rows, index, index >= 0)
    share, extra = (row.end - row.start) // segments, (row.end - row.start) % segments
    segment = program - first
    start = tl.where(is_second, first * k, row.start + segment * share + tl.minimum(segment, extra))
    length = tl.where(is_second, segments * k, share + (segment < extra))
    source += tl.where(is_second, 0, index) * stride + start
    is_final, at = is_second | (segments == 1), index.to(tl.int64) * k
    result = (
        _either(is_final, indices + index * indices_stride, kept_indices + program * k),
        _either(is_final, scores + at, kept_scores + program * k),
        slots + at,
        is_final & (with_slots == 1),
        k,
    )
    lookup = (kept_indices, is_second, tables + row.sequence * table_width)
    piles = piles // 4 * 4  # So it is already, but now the compiler knows.
    shortlist = shortlists + program.to(tl.int64) * piles
    nans = _select(
        result, lookup, source, start, length, shortlist, piles,
        tl.where(is_final, padding, float("nan")), CONFIG,
    )  # fmt: skip
    tl.store(nan_counts + program, nans, ~is_second)


@triton.jit
def _either(condition: tl.tensor, pointer: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Triton 3.6's AMD back end aborts on a `where` of two pointers."""
    return tl.where(condition, pointer.to(tl.int64), other.to(tl.int64)).to(pointer.dtype)


@triton.jit
def _select(
    result: tl.tuple,
    lookup: tl.tuple,
    source: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    shortlist: tl.tensor,
    piles: tl.tensor,
    padding: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Fills one line of results from one segment. Returns how many of its scores are NaN."""
    indices, scores, slots, with_slots, k = result
    maxima = shortlist.to(tl.pointer_type(tl.float32))

    # The body is the part that is aligned to 16 bytes. The few scores before and after it go on
    # the shortlist whatever their value.
    head = tl.minimum((-source.to(tl.int64) >> 2).to(tl.int32) & 3, length)
    body, body_length = tl.multiple_of(source + head, 16), (length - head) // 4 * 4
    edge = tl.arange(0, 8)
    is_edge, edge_position = (
        edge < length - body_length,
        tl.where(edge < head, edge, edge + body_length),
    )
    edge_score = tl.load(source + edge_position, is_edge, other=-float("inf"))

    least, most = store_pile_maxima(maxima, piles, body, body_length, CONFIG.block)
    least = tl.where(body_length < k, -float("inf"), least)
    tl.debug_barrier()
    bound = find_threshold(
        maxima, tl.minimum(piles, body_length), least, most, k, k + k // 8 + 32, CONFIG.block
    )
    reaching, numbers = count_reaching(body, body_length, bound, CONFIG)
    nans = body_length - numbers + tl.sum((edge_score != edge_score).to(tl.int32))

    most = tl.maximum(most, tl.max(tl.where(edge_score == edge_score, edge_score, most)))
    count = tl.sum(reaching)
    if count + 8 <= piles:
        tl.debug_barrier()
        place = tl.where(edge < head, edge, edge + count)
        tl.store(shortlist + place, entry(edge_score, edge_position - head), is_edge)
        fill_shortlist(shortlist + head, reaching, body, body_length, bound, CONFIG)
        tl.debug_barrier()
        kept = _finish(
            result,
            lookup,
            shortlist,
            start + head,
            count + length - body_length,
            bound,
            most,
            CONFIG,
        )
    else:
        kept = _finish(result, lookup, source, start, length, bound, most, CONFIG)

    for first in range(kept, k, CONFIG.warps * CONFIG.lanes):
        unused = first + tl.arange(0, CONFIG.warps * CONFIG.lanes)
        tl.store(indices + unused, -1, unused < k)
        tl.store(scores + unused, padding, unused < k)
        if with_slots:
            tl.store(slots + unused, -1, unused < k)
    return nans


@triton.jit
def _finish(
    result: tl.tuple,
    lookup: tl.tuple,
    source: tl.tensor,
    origin: tl.tensor,
    length: tl.tensor,
    bound: tl.tensor,
    most: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Writes out the scores above the k-th, and the first that equal it. Returns their number."""
    indices, scores, slots, with_slots, k = result
    source_columns, has_columns, table = lookup
    threshold = find_threshold(source, length, bound, most, k, k, CONFIG.block)

    first, stretch = stretches(length, 4 * CONFIG.lanes, CONFIG)
    index = first + tl.arange(0, CONFIG.lanes)[:, None]
    above, tied = tl.zeros_like(index), tl.zeros_like(index)
    for done in tl.range(0, stretch, CONFIG.lanes, loop_unroll_factor=4):
        score = load_entries(source, index + done, length)[0]
        above, tied = above + (score > threshold), tied + (score == threshold)
    above_by_warp, tied_by_warp = tl.sum(above, 0), tl.sum(tied, 0)
    ties_wanted = tl.minimum(k - tl.sum(above_by_warp), tl.sum(tied_by_warp))

    above_taken, ties_taken = sums_before(above_by_warp), sums_before(tied_by_warp)
    for done in range(0, stretch, 4 * CONFIG.lanes):
        # All loads come before any store, so that they wait together.
        batch: tl.tuple = ()
        for i in tl.static_range(4):
            score, position = load_entries(source, index + done + i * CONFIG.lanes, length)
            column = tl.load(
                source_columns + position + origin,
                score >= tl.where(has_columns, threshold, float("nan")),
            )
            batch += ((score, tl.where(has_columns, column, position + origin)),)
        for i in tl.static_range(4):
            score, column = batch[i]
            is_above, is_tied = score > threshold, score == threshold
            above_before, more_above, tie_rank, more_ties = scan_two(
                is_above.to(tl.int32), is_tied.to(tl.int32)
            )
            tie_rank += ties_taken
            place = above_taken + above_before + tl.minimum(tie_rank, ties_wanted)
            above_taken, ties_taken = above_taken + more_above, ties_taken + more_ties
            kept = is_above | (is_tied & (tie_rank < ties_wanted))
            tl.store(indices + place, column, kept)
            tl.store(scores + place, score, kept)
            if with_slots:
                block = tl.load(table + column // CONFIG.block_size, kept)
                tl.store(
                    slots + place, block * CONFIG.block_size + column % CONFIG.block_size, kept
                )
    return tl.sum(above_by_warp) + ties_wanted
