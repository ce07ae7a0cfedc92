"""Top-k's body for any GPU. It needs no shared memory of its own, and only counts.

1. Deal the scores into 2k or more piles. The k-th largest of the piles' maxima is a bound that at
   least k scores reach and, unless many tie, not many more.
2. Count the scores that reach it. If they fit the shortlist, copy them there, in order.
3. Find the exact k-th score in the shortlist, or in the segment itself if they did not fit, and
   write out what reaches it, in order.

Nothing is stored before it has been counted, so no data can overflow anything.
"""

import triton
import triton.language as tl

from mqa_kernels.indexer.device_code.fours import split_off_edges
from mqa_kernels.indexer.device_code.piles import (
    count_reaching,
    entry,
    fill_shortlist,
    store_pile_maxima,
)
from mqa_kernels.indexer.device_code.stretches import scan_two, stretches, sums_before
from mqa_kernels.indexer.device_code.threshold import find_threshold, load_entries


@triton.jit
def select(
    result: tl.tuple, lookup: tl.tuple, segment: tl.tuple, scratch: tl.tuple, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns how many scores it wrote out, and how many are NaN."""
    source, start, length = segment
    k, piles = result[4], scratch[1] // 4 * 4  # So it is already, but now the compiler knows.
    shortlist = scratch[0] + tl.program_id(0).to(tl.int64) * piles
    maxima = shortlist.to(tl.pointer_type(tl.float32))

    # The edges go on the shortlist whatever their value.
    edge = tl.arange(0, 8)
    head, body, body_length, edge_position, is_edge = split_off_edges(source, length, edge)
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
    return kept, nans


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
