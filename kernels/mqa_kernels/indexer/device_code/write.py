"""The kernel that quantises keys and lays them out in a cache."""

from functools import partial

import triton
import triton.language as tl

from mqa_kernels.device_code.floats import ceil_exponent_of, encode, power_of_two
from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.indexer.device_code.operands import scale_offset, value_offset


@partial(kernel, unaligned=["slots"])
def write_kernel(
    keys: tl.tensor,  # float [tokens, head_dim]
    slots: tl.tensor,  # [tokens], or None to fill the cache in order
    tokens: tl.int64,
    capacity: tl.int64,
    values: tl.tensor,  # uint8 [blocks, value_bytes]
    scales: tl.tensor,  # [blocks, block_size * scales_per_key]
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    TILE: tl.constexpr = CONFIG.tile
    wait_for_inputs(True)
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    if slots is None:
        slot = tl.where(index < tokens, index, -1)
    else:
        slot = tl.load(slots + index, index < tokens, other=-1).to(tl.int64)
        slot = tl.where(slot < capacity, slot, -1)
    dim = tl.arange(0, CONFIG.padded_dim)[None, :]
    key = tl.load(
        keys + index * CONFIG.key_stride + dim, (slot >= 0) & (dim < LAYOUT.head_dim), other=0.0
    )
    store_keys(values, scales, slot, key.to(tl.float32), LAYOUT, CONFIG)


@triton.jit
def store_keys(
    values: tl.tensor,
    scales: tl.tensor,
    slot: tl.tensor,  # int64 [keys, 1], inside the cache or negative
    keys: tl.tensor,  # float32 [keys, padded_dim]
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    ELEMENT: tl.constexpr = LAYOUT.element
    TILE: tl.constexpr = keys.shape[0]
    GROUPS: tl.constexpr = LAYOUT.scales_per_key
    DIM: tl.constexpr = CONFIG.padded_dim

    groups = keys.reshape(TILE, GROUPS, DIM // GROUPS)
    peak = tl.max(tl.where(groups == groups, tl.abs(groups), float("inf")), axis=2)
    finite = peak < float("inf")
    # A literal this small would be taken for a float64.
    floor = tl.full(peak.shape, CONFIG.floor, tl.float32)
    scale = tl.div_rn(tl.maximum(tl.where(finite, peak, 0.0), floor), ELEMENT.largest)
    exponent = ceil_exponent_of(scale)
    if CONFIG.pow2:
        scale = power_of_two(exponent)
    groups = tl.where(finite[:, :, None], groups, 0.0) * tl.div_rn(1.0, scale)[:, :, None]
    codes = encode(groups, ELEMENT).reshape(TILE, DIM)

    group = tl.arange(0, GROUPS)[None, :]
    if LAYOUT.fp4:
        even, odd = tl.split(codes.reshape(TILE, DIM // 2, 2))
        codes = even | (odd << 4)
        stored = tl.where(group * 32 < LAYOUT.head_dim, tl.where(finite, exponent + 127, 255), 127)
    else:
        stored = tl.where(finite, scale, float("nan"))

    block, token = slot // LAYOUT.block_size, slot % LAYOUT.block_size
    byte = tl.arange(0, codes.shape[1])[None, :]
    value_at = block * CONFIG.value_stride + value_offset(LAYOUT, token, byte)
    tl.store(values + value_at, codes, (slot >= 0) & (byte < LAYOUT.key_bytes))
    tl.store(
        scales + block * CONFIG.scale_stride + scale_offset(LAYOUT, token, group), stored, slot >= 0
    )
