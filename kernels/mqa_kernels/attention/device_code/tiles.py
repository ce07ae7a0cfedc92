"""Loading keys and values as operands of the matrix units."""

import triton
import triton.language as tl

from mqa_kernels.device_code.floats import fp8_to_half
from mqa_kernels.device_code.jit import index_map
from mqa_kernels.device_code.paging import load_strips, locate_tile
from mqa_kernels.formats import kv_layout

key_offset = index_map(kv_layout.key_offset)
value_offset = index_map(kv_layout.value_offset)
scale_offset = index_map(kv_layout.scale_offset)


@triton.jit
def as_operand(stored: tl.tensor, LAYOUT: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.decode_fp8:
        FORMAT: tl.constexpr = LAYOUT.fp8
        stored = fp8_to_half(stored, FORMAT)
    return stored.to(CONFIG.operand)


@triton.jit
def load_tile(
    cache: tl.tuple,
    table: tl.tensor,
    head: tl.tensor,
    tile: tl.tensor,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """A tile's keys and values `[tile, head_dim]`, and any scales `[tile]` of both."""
    block, token = locate_tile(table, tile, CONFIG.tile, LAYOUT.block_size)
    blocks, tokens = block[:, None], token[:, None]
    dim, column = (
        _dims(LAYOUT.head_dim, CONFIG.padded_dim),
        _dims(LAYOUT.value_dim, CONFIG.padded_value_dim),
    )
    key_at = blocks * CONFIG.key_stride + key_offset(LAYOUT, head, tokens, dim)
    value_at = blocks * CONFIG.value_stride + value_offset(LAYOUT, head, tokens, column)
    if LAYOUT.order == "plain":
        keys, values = tl.load(cache.k + key_at), tl.load(cache.v + value_at)
    else:
        keys = load_strips(cache.k, key_at, LAYOUT.pack, LAYOUT.pack)
        values = load_strips(cache.v, value_at.T, CONFIG.value_strip, LAYOUT.pack).T
    scales: tl.tuple = ()
    if LAYOUT.token_scales:
        scale_at = scale_offset(LAYOUT, head, token)
        scales = (
            tl.load(cache.k_scales + block * CONFIG.key_scale_stride + scale_at),
            tl.load(cache.v_scales + block * CONFIG.value_scale_stride + scale_at),
        )
    return as_operand(keys, LAYOUT, CONFIG), as_operand(values, LAYOUT, CONFIG), scales


@triton.jit
def _dims(SIZE: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """Padding repeats a vector's own data. It meets the query's zeros, or is never stored."""
    dim = tl.arange(0, PADDED)[None, :]
    return dim if SIZE == PADDED else dim % SIZE
