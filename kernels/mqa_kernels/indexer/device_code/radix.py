"""Finding the k-th best score digit by digit, with histograms in shared memory.

A score's key is its rank among all floats, the largest first, and then its position. So no two keys
are equal, and the best k scores are those with the k least keys.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mqa_kernels.indexer.device_code import ptx

DIGIT_BITS = tl.constexpr(12)
BINS = tl.constexpr(1 << DIGIT_BITS.value)
POSITION_BITS = tl.constexpr(24)
POSITION_MASK = tl.constexpr(2**POSITION_BITS.value - 1)
FIRST_SHIFT = tl.constexpr(32 + POSITION_BITS.value - DIGIT_BITS.value)
"""The bits of a key that follow its first digit."""

# The histogram's shared memory: the bins, one for keys outside them, and what the warps exchange.
_FOUND = tl.constexpr(4 * BINS.value + 16)
_WARP_COUNTS = tl.constexpr(_FOUND.value + 16)


class Cut(NamedTuple):
    """The `2 ** shift` keys from `first` on, among which the k-th lies."""

    first: Any
    shift: Any
    before: Any
    """How many scores have lesser keys."""
    reach: Any
    """The same, with those in the cut."""


@triton.jit
def key_of(score: tl.tensor, position: tl.tensor) -> tl.tensor:
    """A NaN's key is less than any number's, and so lies before every cut."""
    rank = _flip(ptx.bits_of_sum(score, 0.0))
    return rank.to(tl.uint32).to(tl.int64) << POSITION_BITS | position


@triton.jit
def last_key(cut: tl.tuple) -> tl.tensor:
    return cut.first + (tl.full([], 1, tl.int64) << cut.shift) - 1


@triton.jit
def least_scores(cut: tl.tuple) -> tl.tuple:
    """The last position of a cut, and the least score that reaches it up to there and after."""
    last = last_key(cut)
    rank = tl.minimum(last >> POSITION_BITS, 0xFF800000).to(tl.int32)  # That of -inf.
    least = _flip(rank).to(tl.float32, bitcast=True)
    next_up = _flip(rank - 1).to(tl.float32, bitcast=True)
    return last.to(tl.int32) & POSITION_MASK, least, next_up


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """From a float's bits to its rank, and back."""
    return bits ^ (~bits >> 31 & 0x7FFFFFFF)


@triton.jit
def new_histogram(CONFIG: tl.constexpr) -> tl.tensor:
    histogram = ptx.reserve(_WARP_COUNTS + 4 * 32)
    for first in tl.static_range(0, BINS, 4 * CONFIG.threads):
        ptx.clear_four(histogram + 4 * first + 16 * tl.arange(0, CONFIG.threads))
    tl.debug_barrier()
    return histogram


@triton.jit
def count_first_digit(histogram: tl.tensor, bits: tl.tensor) -> None:
    """Goes by a float's bits, which is faster than by its rank. `first_cut` reorders the bins."""
    ptx.increment(histogram + 4 * (bits >> (32 - DIGIT_BITS) & (BINS - 1)))


@triton.jit
def count_next_digit(histogram: tl.tensor, key: tl.tensor, cut: tl.tuple) -> None:
    digit = (key - cut.first).to(tl.uint64) >> _next_shift(cut).to(tl.uint64)
    ptx.increment(histogram + 4 * tl.minimum(digit, BINS).to(tl.int32))


@triton.jit
def first_cut(histogram: tl.tensor, k: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """Also returns how many of the scores are not NaN."""
    digit, before, reach, numbers = _find_bin(histogram, k, True, CONFIG)
    return Cut(digit.to(tl.int64) << FIRST_SHIFT, k * 0 + FIRST_SHIFT, before, reach), numbers


@triton.jit
def next_cut(histogram: tl.tensor, cut: tl.tuple, k: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    digit, before, reach, _ = _find_bin(histogram, k - cut.before, False, CONFIG)
    shift = _next_shift(cut)
    first = cut.first + (digit.to(tl.int64) << shift)
    return Cut(first, shift, cut.before + before, cut.before + reach)


@triton.jit
def _next_shift(cut: tl.tuple) -> tl.tensor:
    return tl.maximum(cut.shift - DIGIT_BITS, 0)


@triton.jit
def _find_bin(
    histogram: tl.tensor, wanted: tl.tensor, BY_BITS: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """The first bin by which `wanted` keys are counted, or the last. Leaves all bins empty.

    Returns its digit, the counts before it and with it, and the whole count.
    """
    OWN: tl.constexpr = BINS // CONFIG.threads
    thread = tl.arange(0, CONFIG.threads)
    tl.debug_barrier()
    counts = _take_bins(histogram, BY_BITS, CONFIG)
    own = counts[0]
    for i in tl.static_range(1, OWN):
        own += counts[i]
    after, total = cumsum(histogram, own, CONFIG)

    before, digit, count = after - own, thread * OWN, counts[0]
    is_found = (before < wanted) & ((after >= wanted) | (thread == CONFIG.threads - 1))
    for i in tl.static_range(1, OWN):
        is_short = before + count < wanted
        before, digit = tl.where(is_short, before + count, before), digit + is_short
        count = tl.where(is_short, counts[i], count)
    found = (digit, before, before + count, total)
    for i in tl.static_range(4):
        ptx.store(histogram + _FOUND + 4 * i, found[i], is_found)
    tl.debug_barrier()
    return ptx.load_four(histogram + _FOUND)


@triton.jit
def _take_bins(histogram: tl.tensor, BY_BITS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """The counts of each thread's run of digits."""
    OWN: tl.constexpr = BINS // CONFIG.threads
    counts: tl.tuple = ()
    for i in tl.static_range(0, OWN, 4):
        digit = tl.arange(0, CONFIG.threads) * OWN + i
        # By their bits, the positive floats are in reverse order, and NaN is the last of them.
        is_reversed = (digit < BINS // 2) & BY_BITS
        address = histogram + 4 * tl.where(is_reversed, BINS // 2 - 4 - digit, digit)
        four = ptx.load_four(address)
        ptx.clear_four(address)
        for j in tl.static_range(4):
            count = tl.where(is_reversed, four[3 - j], four[j])
            counts += (tl.where((digit + j == 0) & BY_BITS, 0, count),)
    return counts


@triton.jit
def cumsum(histogram: tl.tensor, count: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """Over all threads, and the total."""
    within = ptx.warp_cumsum(count)
    before, total = sum_warps(histogram, within, CONFIG)
    return before + within, total


@triton.jit
def sum_warps(histogram: tl.tensor, count: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """Sums the last lane's `count` over the warps before this one, and over all.

    A barrier must come between two calls.
    """
    thread = tl.arange(0, CONFIG.threads)
    warp, lane = thread // 32, thread % 32
    ptx.store(histogram + _WARP_COUNTS + 4 * warp, count, lane == 31)
    tl.debug_barrier()
    counts = tl.where(lane < CONFIG.warps, ptx.load(histogram + _WARP_COUNTS + 4 * lane), 0)
    return ptx.warp_sum(tl.where(lane < warp, counts, 0)), ptx.warp_sum(counts)
