"""Copying some of many scores, in order, with each warp working alone."""

import triton
import triton.language as tl


@triton.jit
def stretches(
    length: tl.tensor, STEP: tl.constexpr, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Gives each warp a stretch of its own, so that an ordered copy needs no barrier.

    Returns their first positions `[1, warps]` and their length, a multiple of `STEP`.
    """
    stretch = tl.cdiv(length, STEP * CONFIG.warps) * STEP
    return tl.arange(0, CONFIG.warps)[None, :] * stretch, stretch


@triton.jit
def sums_before(counts: tl.tensor) -> tl.tensor:
    """Exclusive prefix sums over the warps, as `[1, warps]`."""
    return (tl.cumsum(counts) - counts)[None, :]


@triton.jit
def scan_two(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """Exclusive prefix sums over the lanes, and totals, of two small counts, in one scan."""
    both = a + (b << 16)
    before, total = tl.cumsum(both, axis=0) - both, tl.sum(both, axis=0, keep_dims=True)
    return before & 0xFFFF, total & 0xFFFF, before >> 16, total >> 16
