"""Finding and decoding keys, for Triton and Gluon alike: it makes no tensor of its own shape."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_hip_cdna3

from mqa_kernels.device_code.floats import e8m0_to_float


class Keys(NamedTuple):
    """One program's share of one source. The keys of a row are numbered, as `Source` says."""

    cache: Any
    num_blocks: Any
    entries: Any
    table: Any
    first: Any
    """The number of the first tile's first key."""
    tiles: Any
    start: Any
    stop: Any
    """Only the numbers from `start` up to here exist."""
    low: Any
    high: Any
    """Only the entries from `low` up to here name a key."""


@triton.jit
def find_keys(
    keys: tl.tuple, first: tl.tensor, member: tl.tensor, SOURCE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The block of each key `first + member`, or -1 if there is no such key, and its token."""
    SIZE: tl.constexpr = SOURCE.block_size
    name = first + member
    exists = (name >= keys.start) & (name < keys.stop)
    if SOURCE.is_listed:
        entry = tl.load(keys.entries + name, exists, other=-1)
        exists = (entry >= keys.low) & (entry < keys.high)
        name = tl.where(exists, entry, 0).to(tl.int32)
    if SOURCE.is_aligned:
        block, token = (
            tl.load(keys.table + first // SIZE, first < keys.stop, other=-1),
            first % SIZE,
        )
        token += member
    elif SOURCE.is_paged:
        block, token = tl.load(keys.table + name // SIZE, exists, other=-1), name % SIZE
    else:
        block, token = name // SIZE, name % SIZE
    return tl.where(exists & (block >= 0) & (block < keys.num_blocks), block, -1).to(
        tl.int32
    ), token


@triton.jit
def codes_at(cache: tl.tuple, block: tl.tensor, token: tl.tensor, CACHE: tl.constexpr) -> tl.tensor:
    return cache.codes + (block.to(tl.int64) * CACHE.codes.block + token * CACHE.codes.token)


@triton.jit
def scales_at(
    cache: tl.tuple, block: tl.tensor, token: tl.tensor, CACHE: tl.constexpr
) -> tl.tensor:
    return cache.scales + (block.to(tl.int64) * CACHE.scales.block + token * CACHE.scales.token)


@triton.jit
def rope_at(cache: tl.tuple, block: tl.tensor, token: tl.tensor, CACHE: tl.constexpr) -> tl.tensor:
    return cache.rope + (block.to(tl.int64) * CACHE.rope.block + token * CACHE.rope.token)


@triton.jit
def load_scales(
    cache: tl.tuple, found: tl.tuple, GROUP: tl.constexpr, CACHE: tl.constexpr
) -> tl.tensor:
    block, token = found
    return tl.load(scales_at(cache, block, token, CACHE) + GROUP, block >= 0, other=0)


@triton.jit
def scale_values(scales: tl.tensor) -> tl.tensor:
    if scales.dtype == tl.uint8:
        scales = e8m0_to_float(scales, tl.float32)
    return scales


@triton.jit
def as_operand(
    decoded: tl.tensor, cache: tl.tuple, CACHE: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """gfx942 rounds to bfloat16 in software, so there it truncates what needs no rounding.

    That is FP8, alone or times a power of two.
    """
    IS_EXACT: tl.constexpr = CACHE.group == 0 or cache.scales.dtype.element_ty == tl.uint8
    if is_hip_cdna3() and IS_EXACT and CONFIG.operand.is_bf16() and not decoded.dtype.is_bf16():
        decoded = decoded.to(tl.float32).to(tl.bfloat16, fp_downcast_rounding="rtz")
    return decoded.to(CONFIG.operand)
