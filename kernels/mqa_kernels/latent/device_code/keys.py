"""Finding and decoding keys, for Triton and Gluon alike: it makes no tensor of its own shape."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mqa_kernels.device_code.floats import e8m0_to_float, fp8_to_half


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
    SIZE: tl.constexpr = SOURCE.cache.block_size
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
def field_at(
    field: tl.tensor, block: tl.tensor, token: tl.tensor, STRIDES: tl.constexpr
) -> tl.tensor:
    return field + (block.to(tl.int64) * STRIDES.block + token * STRIDES.token)


@triton.jit
def load_codes(
    cache: tl.tuple, found: tl.tuple, dim: tl.tensor, exists: tl.tensor, CACHE: tl.constexpr
) -> tl.tensor:
    """Zeros where there is no key: a weight of 0 would not silence a NaN."""
    block, token = found
    codes = tl.load(field_at(cache.codes, block, token, CACHE.codes) + dim, exists, other=0.0)
    if CACHE.fp8 is not None and not CACHE.is_native:
        FORMAT: tl.constexpr = CACHE.fp8
        codes = fp8_to_half(codes, FORMAT)
    return codes


@triton.jit
def load_scales(
    cache: tl.tuple, found: tl.tuple, group: tl.tensor, CACHE: tl.constexpr
) -> tl.tensor:
    block, token = found
    exists = (block >= 0) & (group * CACHE.group < CACHE.code_count)
    scales = tl.load(field_at(cache.scales, block, token, CACHE.scales) + group, exists, other=0)
    if scales.dtype == tl.uint8:
        scales = e8m0_to_float(scales, tl.float32)
    return scales


@triton.jit
def load_latent(
    cache: tl.tuple,
    found: tl.tuple,
    group: tl.tensor,
    column: tl.tensor,
    CACHE: tl.constexpr,
    OPERAND: tl.constexpr,
) -> tl.tensor:
    """The first 512 elements of keys with scales, as `[keys, groups, columns]`."""
    block, token = found
    dim, exists = group * CACHE.group + column, block >= 0
    is_coded = group * CACHE.group < CACHE.code_count
    codes = load_codes(cache, found, dim, exists & is_coded, CACHE).to(tl.float32)
    latent = (codes * load_scales(cache, found, group, CACHE)).to(OPERAND)
    if CACHE.code_count < 512:
        rope = tl.load(field_at(cache.rope, block, token, CACHE.rope) + column, exists, other=0.0)
        latent = tl.where(is_coded, latent, rope.to(OPERAND))
    return latent


@triton.jit
def load_rope(
    cache: tl.tuple, found: tl.tuple, column: tl.tensor, CACHE: tl.constexpr, OPERAND: tl.constexpr
) -> tl.tensor:
    """The last 64 elements of keys of 576."""
    block, token = found
    if CACHE.group > 0:
        pointers = field_at(cache.rope, block, token, CACHE.rope) + column
        rope = tl.load(pointers, block >= 0, other=0.0)
    else:
        rope = load_codes(cache, found, 512 + column, block >= 0, CACHE)
    return rope.to(OPERAND)
