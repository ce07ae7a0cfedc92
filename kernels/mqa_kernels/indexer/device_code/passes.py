"""Radix select's passes over all the scores. Every instruction in their loops counts.

They load four scores to a thread, so a `body` is 16-byte aligned and its length a multiple of four.
"""

import triton
import triton.language as tl

from mqa_kernels.indexer.device_code import ptx, radix
from mqa_kernels.indexer.device_code.fours import unstack

LOADS = tl.constexpr(4)
"""How many loads of four scores a thread has in flight."""


@triton.jit
def count_body(
    histogram: tl.tensor, body: tl.tensor, length: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """Counts at least four scores by their first digit."""
    STEP: tl.constexpr = 4 * LOADS * CONFIG.threads
    fours = _load_step(body, length * 0, length, CONFIG)
    for first in range(0, length, STEP):
        bits: tl.tuple = ()
        for i in tl.static_range(LOADS):
            addend = tl.where(_position(first, i, CONFIG) < length, 0.0, float("nan"))
            scores = unstack(fours[i])
            for j in tl.static_range(4):
                bits += (ptx.bits_of_sum(scores[j], addend),)
        following = first + STEP  # Only an assignment makes it a tensor in the interpreter.
        fours = _load_step(body, following, length, CONFIG)
        for i in tl.static_range(len(bits)):
            radix.count_first_digit(histogram, bits[i])


@triton.jit
def count_again(
    histogram: tl.tensor, source: tl.tensor, length: tl.tensor, cut: tl.tuple, CONFIG: tl.constexpr
) -> None:
    """Counts a whole segment by its next digit."""
    for first in range(0, length, 4 * LOADS * CONFIG.threads):
        position = first + tl.arange(0, CONFIG.threads)
        scores: tl.tuple = ()
        for i in tl.static_range(4 * LOADS):
            exists = position + i * CONFIG.threads < length
            scores += (tl.load(source + position + i * CONFIG.threads, exists, float("nan")),)
        for i in tl.static_range(4 * LOADS):
            key = radix.key_of(scores[i], position + i * CONFIG.threads)
            radix.count_next_digit(histogram, key, cut)


@triton.jit
def list_body(
    shortlist: tl.tensor,
    histogram: tl.tensor,
    head: tl.tensor,
    body: tl.tensor,
    length: tl.tensor,
    cut: tl.tuple,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Lists the positions whose scores reach the cut, and returns their number.

    The body begins at position `head`, and its list at that place.
    """
    STEP: tl.constexpr = 4 * LOADS * CONFIG.threads
    SPAN: tl.constexpr = 32 * CONFIG.threads
    thread, marks = tl.arange(0, CONFIG.threads), ptx.reserve(SPAN // 4)
    last_position, least, least_after = radix.least_scores(cut)
    count = thread * 0
    for start in range(0, length, SPAN):
        for first in range(start, tl.minimum(start + SPAN, length), STEP):
            fours = _load_step(body, first, length, CONFIG)
            for i in tl.static_range(LOADS):
                is_early = head + _position(first, i, CONFIG) <= last_position
                mark = _mark(fours[i], tl.where(is_early, least, least_after))
                ptx.store_byte(marks + (first - start) // 4 + i * CONFIG.threads + thread, mark)
        tl.debug_barrier()

        # Each thread reads the marks of 32 neighbours, so that one scan puts all in order.
        own, position = marks + 8 * thread, start + 32 * thread
        bits = _squeeze(ptx.load(own)) | _squeeze(ptx.load(own + 4)) << 16
        bits &= tl.where(length - position < 32, (1 << tl.maximum(length - position, 0)) - 1, -1)
        after, more = radix.cumsum(histogram, ptx.count_bits(bits), CONFIG)
        ptx.store_set_bits(shortlist + 4 * (head + count + after), bits, head + position)
        count += more
    return count


@triton.jit
def _position(first: tl.tensor, LOAD: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    return first + 4 * (LOAD * CONFIG.threads + tl.arange(0, CONFIG.threads))


@triton.jit
def _load_step(
    body: tl.tensor, first: tl.tensor, length: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """Past the end the last four scores repeat, which takes fewer instructions than a mask."""
    fours: tl.tuple = ()
    for i in tl.static_range(LOADS):
        position = tl.multiple_of(tl.minimum(_position(first, i, CONFIG), length - 4), 4)
        fours += (tl.load(body + position[:, None] + tl.arange(0, 4)),)
    return fours


@triton.jit
def _mark(fours: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """Bit i tells whether score i reaches the bound. It is summed in floats, whose pipe is idle."""
    scores = unstack(fours)
    mark = ptx.reaches(scores[0], bound)
    for i in tl.static_range(1, 4):
        mark += ptx.reaches(scores[i], bound) * (1 << i)
    return mark.to(tl.int32)


@triton.jit
def _squeeze(marks: tl.tensor) -> tl.tensor:
    """From four bytes of four bits each to 16 bits."""
    pairs = (marks | marks >> 4) & 0x00FF00FF
    return (pairs | pairs >> 8) & 0xFFFF
