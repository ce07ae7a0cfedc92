"""The kernel that lays new keys and values out in a cache."""

from functools import partial

import triton
import triton.language as tl

from mqa_kernels.attention.device_code.tiles import key_offset, scale_offset, value_offset
from mqa_kernels.device_code.factors import load_factor
from mqa_kernels.device_code.floats import encode
from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs


@partial(kernel, unaligned=["slots"])
def write_kernel(
    keys: tl.tensor,  # float [tokens, kv_heads, head_dim]
    values: tl.tensor,
    slots: tl.tensor,  # [tokens]
    vectors: tl.int64,  # tokens * kv_heads
    capacity: tl.int64,
    cache: tl.tuple,
    key_descale: tl.tuple,
    value_descale: tl.tuple,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    wait_for_inputs(True)
    vector = (tl.program_id(0).to(tl.int64) * CONFIG.tile + tl.arange(0, CONFIG.tile))[:, None]
    index, head = vector // LAYOUT.kv_heads, vector % LAYOUT.kv_heads
    slot = tl.load(slots + index, vector < vectors, other=-1).to(tl.int64)
    block, token = slot // LAYOUT.block_size, slot % LAYOUT.block_size
    live = (slot >= 0) & (slot < capacity)
    dim, column = (
        tl.arange(0, CONFIG.padded_dim)[None, :],
        tl.arange(0, CONFIG.padded_value_dim)[None, :],
    )
    in_key, in_value = live & (dim < LAYOUT.head_dim), live & (column < LAYOUT.value_dim)

    keys += index * CONFIG.new_key_stride + head * LAYOUT.head_dim
    values += index * CONFIG.new_value_stride + head * LAYOUT.value_dim
    key, value = (
        tl.load(keys + dim, in_key, other=0.0),
        tl.load(values + column, in_value, other=0.0),
    )
    if LAYOUT.fp8 is not None:
        key, key_scale = _quantize(key, load_factor(key_descale), LAYOUT)
        value, value_scale = _quantize(value, load_factor(value_descale), LAYOUT)
        if LAYOUT.token_scales:
            at = scale_offset(LAYOUT, head, token)
            tl.store(cache.k_scales + block * CONFIG.key_scale_stride + at, key_scale, live)
            tl.store(cache.v_scales + block * CONFIG.value_scale_stride + at, value_scale, live)
    elif cache.k.dtype.element_ty == tl.float16:
        key, value = _saturate_half(key), _saturate_half(value)
    tl.store(
        cache.k + block * CONFIG.key_stride + key_offset(LAYOUT, head, token, dim), key, in_key
    )
    tl.store(
        cache.v + block * CONFIG.value_stride + value_offset(LAYOUT, head, token, column),
        value,
        in_value,
    )


@triton.jit
def _quantize(
    vectors: tl.tensor, descale: tl.tensor, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """FP8 codes, and the scale of each vector if the cache keeps one."""
    FORMAT: tl.constexpr = LAYOUT.fp8
    vectors = vectors.to(tl.float32) * tl.div_rn(1.0, descale)
    # A NaN or an infinity must not rescale its finite neighbours.
    magnitudes = tl.where(tl.abs(vectors) < float("inf"), tl.abs(vectors), 0.0)
    scale = tl.div_rn(tl.max(magnitudes, axis=1, keep_dims=True), FORMAT.largest)
    if LAYOUT.token_scales:
        vectors *= tl.div_rn(1.0, tl.maximum(scale, 1e-12))
    return encode(vectors, FORMAT), scale


@triton.jit
def _saturate_half(vectors: tl.tensor) -> tl.tensor:
    vectors = vectors.to(tl.float32)
    return tl.where(vectors > 65504, 65504.0, tl.where(vectors < -65504, -65504.0, vectors))
