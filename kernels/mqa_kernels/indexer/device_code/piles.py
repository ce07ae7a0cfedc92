"""The passes over all the scores that leave `select_by_piles` a shortlist with the best.

They load four scores to a thread, so `body` is 16-byte aligned and `length` a multiple of four.
"""

import triton
import triton.language as tl

from mqa_kernels.indexer.device_code.fours import load_fours, unstack
from mqa_kernels.indexer.device_code.stretches import scan_two, stretches, sums_before


@triton.jit
def store_pile_maxima(
    maxima: tl.tensor, piles: tl.tensor, body: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Neighbours, which often score alike, go to different piles. Returns the maxima's range."""
    least = float("inf")
    most = -least
    for first in range(0, piles, BLOCK):
        pile = first + tl.arange(0, BLOCK)
        best = tl.full([BLOCK], -float("inf"), tl.float32)
        for dealt in tl.range(0, length, piles, loop_unroll_factor=4):
            # tl.max passes over a NaN in the interpreter too, where tl.maximum does not.
            best = tl.max(
                tl.join(best, load_fours(body, tl.multiple_of(dealt, 4) + pile, length)), axis=1
            )
        tl.store(maxima + pile, best)
        least = tl.minimum(least, tl.min(tl.where(pile < length, best, float("inf"))))
        most = tl.maximum(most, tl.max(best))
    return least, most


@triton.jit
def count_reaching(
    body: tl.tensor, length: tl.tensor, bound: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many scores of each stretch reach the bound, and how many in all are not NaN."""
    first, stretch = _first_fours(length, CONFIG)
    position = first[:, :, None] + tl.arange(0, 4)
    # Floats add on a pipe of their own, beside the comparisons.
    reaching, numbers = tl.zeros(position.shape, tl.float32), tl.zeros(position.shape, tl.float32)
    for done in tl.range(0, stretch, 4 * CONFIG.lanes, loop_unroll_factor=4):
        score = load_fours(body, position + done, length)
        reaching += (score >= bound).to(tl.float32)
        numbers += (score == score).to(tl.float32)
    return tl.sum(tl.sum(reaching, 2).to(tl.int32), 0), tl.sum(tl.sum(numbers, 2).to(tl.int32))


@triton.jit
def fill_shortlist(
    shortlist: tl.tensor,
    counts: tl.tensor,
    body: tl.tensor,
    length: tl.tensor,
    bound: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Stores the scores that reach the bound. `counts` comes from `count_reaching`."""
    LOAD: tl.constexpr = 4 * CONFIG.lanes
    first, stretch = _first_fours(length, CONFIG)
    position = first[:, :, None] + tl.arange(0, 4)
    taken = sums_before(counts)
    next_a, next_b = load_fours(body, position, length), load_fours(body, position + LOAD, length)
    for done in range(0, stretch, 2 * LOAD):
        a, b = unstack(next_a), unstack(next_b)
        next_a = load_fours(body, position + done + 2 * LOAD, length)
        next_b = load_fours(body, position + done + 3 * LOAD, length)
        before_a, total_a, before_b, total_b = scan_two(_reaching(a, bound), _reaching(b, bound))
        _append(shortlist, taken + before_a, a, first + done, bound)
        _append(shortlist, taken + total_a + before_b, b, first + done + LOAD, bound)
        taken += total_a + total_b


@triton.jit
def entry(score: tl.tensor, position: tl.tensor) -> tl.tensor:
    """A score and its position in 64 bits, so that one store writes both."""
    return position.to(tl.int64) << 32 | score.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def _first_fours(length: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where each thread's first load starts, `[lanes, warps]`, and the stretches' length."""
    first, stretch = stretches(length, 8 * CONFIG.lanes, CONFIG)
    return first + 4 * tl.arange(0, CONFIG.lanes)[:, None], stretch


@triton.jit
def _reaching(scores: tl.tuple, bound: tl.tensor) -> tl.tensor:
    count = (scores[0] >= bound).to(tl.int32)
    for i in tl.static_range(1, 4):
        count += (scores[i] >= bound).to(tl.int32)
    return count


@triton.jit
def _append(
    shortlist: tl.tensor, place: tl.tensor, scores: tl.tuple, position: tl.tensor, bound: tl.tensor
) -> None:
    for i in tl.static_range(4):
        tl.store(shortlist + place, entry(scores[i], position + i), scores[i] >= bound)
        place += (scores[i] >= bound).to(tl.int32)
