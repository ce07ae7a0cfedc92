"""Finding the k-th largest score by counting those that reach a guess."""

import triton
import triton.language as tl

INTERPOLATED_STEPS = tl.constexpr(16)
"""Smooth scores need about six. After these, bisection ends any search within 32 more."""


@triton.jit
def load_entries(
    source: tl.tensor, index: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Scores and their positions, from plain scores or from 64-bit pairs of the two.

    Past the first `count`, scores are NaN, which fails every comparison.
    """
    if source.dtype.element_ty == tl.int64:
        pairs = tl.load(source + index, index < count, other=-1)
        scores, positions = (
            pairs.to(tl.int32).to(tl.float32, bitcast=True),
            (pairs >> 32).to(tl.int32),
        )
    else:
        scores, positions = tl.load(source + index, index < count, other=float("nan")), index
    return scores, positions


@triton.jit
def find_threshold(
    source: tl.tensor,
    count: tl.tensor,
    least: tl.tensor,
    most: tl.tensor,
    k: tl.tensor,
    room: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A value that from k to `room` scores reach, or the k-th score itself if ties leave none.

    No score may exceed `most`. The result is `least` if fewer than k reach that.
    """
    index = tl.arange(0, BLOCK)
    resident = load_entries(source, index, count)[0]
    # Fewer than k scores reach `high`. No more than `reach` reach `low`.
    low, high, reach = _ordinal(least), _ordinal(most) + 1, count
    # In the tail of a bell curve, the root of the count is nearly linear in the threshold.
    goal = tl.sqrt(0.5 * (k + room))
    surplus, deficit = tl.sqrt(1.0 * count) - goal, goal
    step = 0
    raised = count < 0
    while (reach > room) & (low + 1 < high):
        guess = _ordinal(
            _score(low) + (_score(high) - _score(low)) * (surplus / (surplus + deficit))
        )
        sound = (guess > low) & (guess < high) & (step < INTERPOLATED_STEPS)
        guess = tl.where(sound, guess, (low >> 1) + (high >> 1) + (low & high & 1))
        hits = (resident >= _score(guess)).to(tl.int32)
        for first in range(BLOCK, count, BLOCK):
            hits += (load_entries(source, first + index, count)[0] >= _score(guess)).to(tl.int32)
        total = tl.sum(hits)

        # The Illinois rule: an end that stays put twice counts half, so that guesses cross over.
        fade = tl.where(((total >= k) == raised) & (step > 0), 0.5, 1.0)
        miss, raised, step = tl.sqrt(1.0 * total) - goal, total >= k, step + 1
        low, high = tl.where(raised, guess, low), tl.where(raised, high, guess)
        surplus, deficit = (
            tl.where(raised, miss, surplus * fade),
            tl.where(raised, deficit * fade, -miss),
        )
        reach = tl.where(raised, total, reach)
    return _score(low)


@triton.jit
def _ordinal(score: tl.tensor) -> tl.tensor:
    """Numbers the floats in order, so that neighbours differ by 1."""
    bits = score.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _score(ordinal: tl.tensor) -> tl.tensor:
    return _ordinal(ordinal).to(tl.float32, bitcast=True)
