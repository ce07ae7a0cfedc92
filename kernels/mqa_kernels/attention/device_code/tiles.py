"""Loading queries, keys and values as operands of the matrix units."""

import triton
import triton.language as tl

from mqa_kernels.device_code.floats import exponent_of, fp8_to_half, power_of_two
from mqa_kernels.device_code.jit import index_map
from mqa_kernels.device_code.paging import load_strips, locate_tile
from mqa_kernels.formats import kv_layout

key_offset = index_map(kv_layout.key_offset)
value_offset = index_map(kv_layout.value_offset)
scale_offset = index_map(kv_layout.scale_offset)


@triton.jit
def load_queries(
    q: tl.tensor, vector: tl.tensor, live: tl.tensor, LAYOUT: tl.constexpr, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Queries `[queries, head_dim]`, and the factor by which each one's scores must be scaled."""
    pointers = q + vector[:, None] * LAYOUT.head_dim + tl.arange(0, LAYOUT.head_dim)[None, :]
    queries = tl.load(pointers, live[:, None], other=0.0)
    if CONFIG.query_fp8 is not None:
        FORMAT: tl.constexpr = CONFIG.query_fp8
        queries = fp8_to_half(queries, FORMAT)
    factor = tl.full(vector.shape, 1.0, tl.float32)
    if CONFIG.operand == tl.float16 and queries.dtype != tl.float16:
        # float16 has the narrower range. A power of two moves each query into it, exactly.
        queries = queries.to(tl.float32)
        excess = tl.maximum(exponent_of(tl.max(tl.abs(queries), axis=1)) - 14, -100)
        queries *= power_of_two(-excess)[:, None]
        factor = power_of_two(excess)
    return queries.to(CONFIG.operand), factor


@triton.jit
def load_tile(
    cache: tl.tuple,
    table: tl.tensor,
    head: tl.tensor,
    tile: tl.tensor,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's keys and values `[tile, head_dim]`, and their scales `[tile]`."""
    block, token = locate_tile(table, tile, CONFIG.tile, LAYOUT.block_size)
    blocks, tokens, dim = block[:, None], token[:, None], tl.arange(0, LAYOUT.head_dim)[None, :]
    key_at = blocks * CONFIG.key_stride + key_offset(LAYOUT, head, tokens, dim)
    value_at = blocks * CONFIG.value_stride + value_offset(LAYOUT, head, tokens, dim)
    if LAYOUT.order == "plain":
        keys, values = tl.load(cache.k + key_at), tl.load(cache.v + value_at)
    else:
        keys = load_strips(cache.k, key_at, LAYOUT.pack, LAYOUT.pack)
        values = load_strips(cache.v, value_at.T, CONFIG.value_strip, LAYOUT.pack).T
    if CONFIG.decode_fp8:
        FORMAT: tl.constexpr = LAYOUT.fp8
        keys, values = fp8_to_half(keys, FORMAT), fp8_to_half(values, FORMAT)
    if LAYOUT.token_scales:
        scale_at = scale_offset(LAYOUT, head, token)
        key_scales = tl.load(cache.k_scales + block * CONFIG.key_scale_stride + scale_at)
        value_scales = tl.load(cache.v_scales + block * CONFIG.value_scale_stride + scale_at)
    else:
        key_scales = tl.full(token.shape, 1.0, tl.float32)
        value_scales = key_scales
    return keys.to(CONFIG.operand), values.to(CONFIG.operand), key_scales, value_scales
