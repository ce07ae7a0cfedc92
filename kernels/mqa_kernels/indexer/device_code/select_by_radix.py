"""Top-k's body on Hopper. It reads a segment twice, and does the rest in shared memory.

1. Count the scores by their first digit, and by further ones while too many reach the k-th's bin.
2. List the positions of those that reach it, in order.
3. Count that shortlist by further digits until exactly k are left, and write those out.
"""

import triton
import triton.language as tl

from mqa_kernels.indexer.device_code import ptx, radix
from mqa_kernels.indexer.device_code.fours import split_off_edges
from mqa_kernels.indexer.device_code.passes import count_again, count_body, list_body

SHORTLIST = tl.constexpr(5120)
"""The largest k fits, with the 256 ties that may share a cut."""
USUAL_SHORTLIST = tl.constexpr(3072)
"""One that is no longer than this is finished with fewer scores to a thread."""
SLACK = tl.constexpr(9)
"""Listed scores that need not reach the cut: the edges, and the rest of the last tie's four."""


@triton.jit
def select(
    result: tl.tuple, lookup: tl.tuple, segment: tl.tuple, scratch: tl.tuple, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns how many scores it wrote out, and how many are NaN."""
    source, _, length = segment
    k, thread = result[4], tl.arange(0, CONFIG.threads)
    histogram, shortlist = radix.new_histogram(CONFIG), ptx.reserve(4 * SHORTLIST)
    head, body, body_length, edge_position, is_edge = split_off_edges(source, length, thread)
    edge_score = tl.load(source + edge_position, is_edge, other=float("nan"))

    if body_length > 0:
        count_body(histogram, body, body_length, CONFIG)
    radix.count_first_digit(histogram, ptx.bits_of_sum(edge_score, 0.0))
    cut, numbers = radix.first_cut(histogram, k, CONFIG)
    while cut.reach + SLACK > SHORTLIST:
        count_again(histogram, source, length, cut, CONFIG)
        cut = radix.next_cut(histogram, cut, k, CONFIG)

    count = list_body(shortlist, histogram, head, body, body_length, cut, CONFIG)
    edge_place = tl.where(thread < head, thread, thread + count)
    ptx.store(shortlist + 4 * edge_place, edge_position, is_edge)
    tl.debug_barrier()

    listed = (shortlist, count + length - body_length, histogram)
    if cut.reach + SLACK <= USUAL_SHORTLIST:
        _finish(result, lookup, segment, listed, cut, USUAL_SHORTLIST // CONFIG.threads, CONFIG)
    else:
        _finish(result, lookup, segment, listed, cut, SHORTLIST // CONFIG.threads, CONFIG)
    return tl.minimum(numbers, k), length - numbers


@triton.jit
def _finish(
    result: tl.tuple,
    lookup: tl.tuple,
    segment: tl.tuple,
    listed: tl.tuple,
    cut: tl.tuple,
    OWN: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Each warp takes a stretch of the shortlist, `OWN` scores to a thread."""
    source, start, _ = segment
    source_columns, has_columns, table = lookup
    shortlist, count, histogram = listed
    k, thread = result[4], tl.arange(0, CONFIG.threads)

    positions: tl.tuple = ()
    scores: tl.tuple = ()
    columns: tl.tuple = ()
    for i in tl.static_range(OWN):
        place = (thread // 32 * OWN + i) * 32 + thread % 32
        positions += (tl.where(place < count, ptx.load(shortlist + 4 * place), 0),)
        scores += (tl.load(source + positions[i], place < count, other=float("nan")),)
        columns += (start + positions[i],)
    if has_columns:
        columns = _gather(source_columns, columns)
    keys: tl.tuple = ()
    for i in tl.static_range(OWN):
        keys += (radix.key_of(scores[i], positions[i]),)

    while cut.reach > k:
        for i in tl.static_range(OWN):
            radix.count_next_digit(histogram, keys[i], cut)
        cut = radix.next_cut(histogram, cut, k, CONFIG)
    kept: tl.tuple = ()
    for i in tl.static_range(OWN):
        kept += ((keys[i] <= radix.last_key(cut)) & (scores[i] == scores[i]),)
    _write_out(result, table, histogram, kept, columns, scores, CONFIG)


@triton.jit
def _gather(source: tl.tensor, indices: tl.tuple) -> tl.tuple:
    gathered: tl.tuple = ()
    for i in tl.static_range(len(indices)):
        gathered += (tl.load(source + indices[i]),)
    return gathered


@triton.jit
def _write_out(
    result: tl.tuple,
    table: tl.tensor,
    histogram: tl.tensor,
    kept: tl.tuple,
    columns: tl.tuple,
    scores: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    indices, best_scores, slots, with_slots, _ = result
    lane = tl.arange(0, CONFIG.threads) % 32
    places: tl.tuple = ()
    taken = lane * 0
    for i in tl.static_range(len(kept)):
        votes = ptx.ballot(kept[i])
        places += (taken + ptx.count_bits(votes & ((1 << lane) - 1)),)
        taken += ptx.count_bits(votes)
    before = radix.sum_warps(histogram, taken, CONFIG)[0]
    for i in tl.static_range(len(kept)):
        tl.store(indices + (before + places[i]), columns[i], kept[i])
        tl.store(best_scores + (before + places[i]), scores[i], kept[i])
    if with_slots:
        # All loads come before any store, so that they wait together.
        blocks: tl.tuple = ()
        for i in tl.static_range(len(kept)):
            blocks += (tl.load(table + columns[i] // CONFIG.block_size, kept[i]),)
        for i in tl.static_range(len(kept)):
            slot = blocks[i] * CONFIG.block_size + columns[i] % CONFIG.block_size
            tl.store(slots + (before + places[i]), slot, kept[i])
