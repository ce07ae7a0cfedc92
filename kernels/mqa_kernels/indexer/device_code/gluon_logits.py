"""The logits in Gluon, for every architecture: up to four rows against some tiles of keys.

Each warp keeps the queries in registers and loads its own keys straight into operand layout, one
tile ahead. Nothing passes through shared memory unless the heads are spread over warps.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mqa_kernels.device_code.floats import e8m0_to_float, fp8_to_half
from mqa_kernels.device_code.gluon_paging import axes, find_blocks, find_tokens
from mqa_kernels.device_code.gluon_words import load_words, operand_order, run_start, unpack
from mqa_kernels.indexer.device_code.logits import weigh_heads
from mqa_kernels.indexer.device_code.operands import (
    load_codes,
    load_query_exponents,
    load_weights,
    scale_offset,
    used_exponents,
    value_offset,
)
from mqa_kernels.planning.device_code.lines import load_row


@gluon.jit
def score_group(
    work: gl.tuple,
    tensors: gl.tuple,
    q_scales: gl.tensor,
    ROWS: gl.constexpr,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    first_row, row_count, table, first_tile, stop_tile = work
    logits, logits_stride, q, weights, values, scales, rows = tensors
    LAYOUTS: gl.constexpr = CONFIG.layouts
    ELEMENT: gl.constexpr = LAYOUT.element
    key = gl.arange(0, CONFIG.tile, gl.SliceLayout(1, LAYOUTS.product))

    members: gl.tuple = ()
    for i in gl.static_range(ROWS):
        row = first_row + i
        line = load_row(rows, row, i < row_count)
        query = _load_query(q, q_scales, weights, (row, row_count - i), LAYOUT, CONFIG)
        members += ((query, logits + row * logits_stride - line.origin, line.start, line.end),)

    if first_tile < stop_tile:
        blocks = _find_blocks(table, first_tile, LAYOUT, CONFIG)
        loaded = _load_keys(values, scales, blocks, first_tile, LAYOUT, CONFIG)
        # Past the end the last tile is read again. A load in a branch would have to be waited for.
        blocks = _find_blocks(table, gl.minimum(first_tile + 1, stop_tile - 1), LAYOUT, CONFIG)
        for tile in range(first_tile, stop_tile):
            words, key_scales = loaded
            later_blocks = _find_blocks(table, gl.minimum(tile + 2, stop_tile - 1), LAYOUT, CONFIG)
            ahead = gl.minimum(tile + 1, stop_tile - 1)
            loaded, blocks = _load_keys(values, scales, blocks, ahead, LAYOUT, CONFIG), later_blocks

            codes = operand_order(unpack(words, values.dtype.element_ty), LAYOUTS.order)
            keys = _decode(codes, key_scales, ELEMENT, CONFIG)
            keys = gl.convert_layout(keys, LAYOUTS.keys, assert_trivial=True)
            column = tile * CONFIG.tile + key
            for i in gl.static_range(ROWS):
                query, out, start, end = members[i]
                scores = _score(keys, key_scales, query, CONFIG)
                scores *= 0.5 if LAYOUT.fp4 else 0.5 * key_scales
                gl.store(out + column, scores, (column >= start) & (column < end))


@gluon.jit
def _score(
    keys: gl.tensor, key_scales: gl.tensor, query: gl.tuple, CONFIG: gl.constexpr
) -> gl.tensor:
    """Twice one row's logits `[tile]`, before any FP8 key scale."""
    operand, exponents, head_weights = query
    ARCH: gl.constexpr = CONFIG.layouts.arch
    zeros = gl.full([CONFIG.tile, CONFIG.padded_heads], 0.0, gl.float32, CONFIG.layouts.product)
    if CONFIG.path == "fp4":
        dots = ARCH.multiply_scaled(keys, key_scales, "e2m1", operand, exponents, "e2m1", zeros)
    elif CONFIG.path == "fp8" and ARCH.multiply_scaled is not None:
        # The scaled instructions are the deepest, and need no scales.
        dots = ARCH.multiply_scaled(keys, None, "e4m3", operand, None, "e4m3", zeros)
    else:
        dots = ARCH.multiply(keys, operand, zeros)
    return gl.sum(weigh_heads(dots, head_weights), axis=1)


@gluon.jit
def _load_query(
    q: gl.tensor,
    q_scales: gl.tensor,
    weights: gl.tensor,
    rows: gl.tuple,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """One row's operand `[width, heads]`, its FP4 scales and its weights."""
    LAYOUTS: gl.constexpr = CONFIG.layouts
    HEADS: gl.constexpr = CONFIG.padded_heads
    ELEMENT: gl.constexpr = CONFIG.query_element
    column, head = axes(CONFIG.padded_width, HEADS, LAYOUTS.loaded_queries)
    codes = operand_order(load_codes(q, rows, head, column, CONFIG).T, LAYOUTS.order)
    exponents = head  # FP8 has none.
    if LAYOUT.fp4:
        head, group = axes(HEADS, 4, LAYOUTS.query_exponents)
        exponents = load_query_exponents(q_scales, rows, head, group, LAYOUT, CONFIG)
    head = gl.arange(0, HEADS, gl.SliceLayout(0, LAYOUTS.product))
    head_weights = load_weights(weights, q_scales, rows, head, LAYOUT, CONFIG)
    operand = gl.convert_layout(_decode(codes, exponents, ELEMENT, CONFIG).T, LAYOUTS.queries)
    return operand, exponents, head_weights


@gluon.jit
def _scale_axes(LAYOUT: gl.constexpr, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The key and the group of each scale in a tile."""
    if LAYOUT.fp4:
        key, group = axes(CONFIG.tile, 4, CONFIG.layouts.key_exponents)
    else:
        key, group = gl.arange(0, CONFIG.tile, gl.SliceLayout(1, CONFIG.layouts.product)), 0
    return key, group


@gluon.jit
def _find_blocks(
    table: gl.tensor, tile: gl.tensor, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """For the keys and for their scales."""
    key = axes(CONFIG.tile, CONFIG.padded_width // 4, CONFIG.layouts.key_words)[0]
    return (
        find_blocks(table, tile, key, LAYOUT, CONFIG),
        find_blocks(table, tile, _scale_axes(LAYOUT, CONFIG)[0], LAYOUT, CONFIG),
    )


@gluon.jit
def _load_keys(
    values: gl.tensor,
    scales: gl.tensor,
    blocks: gl.tuple,
    tile: gl.tensor,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """A tile's words and scales. A stale key spoils only a score never stored."""
    LAYOUTS: gl.constexpr = CONFIG.layouts
    key, word = axes(CONFIG.tile, CONFIG.padded_width // 4, LAYOUTS.key_words)
    first, token = find_tokens(tile, key, LAYOUT, CONFIG)
    # Padding repeats the key's own data, which then meets the query's zeros.
    offsets = value_offset(LAYOUT, token, run_start(word, LAYOUTS.order) % CONFIG.width)
    pool = values + value_offset(LAYOUT, first, 0)
    words = load_words(
        pool, blocks[0], CONFIG.value_stride, offsets, word, LAYOUTS.order, LAYOUTS.arch
    )

    key, group = _scale_axes(LAYOUT, CONFIG)
    offsets = scale_offset(LAYOUT, first + find_tokens(tile, key, LAYOUT, CONFIG)[1], group)
    key_scales = gl.load(scales + blocks[1].to(gl.int64) * CONFIG.scale_stride + offsets)
    return words, used_exponents(key_scales, group, LAYOUT) if LAYOUT.fp4 else key_scales


@gluon.jit
def _decode(
    codes: gl.tensor,
    exponents: gl.tensor,
    ELEMENT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    if CONFIG.path == "fp8_half":
        codes = fp8_to_half(codes, ELEMENT)
    elif CONFIG.path == "fp4_float":
        codes = dequantize(codes, exponents)
    return codes


@gluon.jit
def dequantize(codes: gl.tensor, exponents: gl.tensor) -> gl.tensor:
    """Exact bfloat16 `[n, 128]`, with its columns so permuted that none changes lanes."""
    N: gl.constexpr = codes.shape[0]
    groups = gl.fp4_to_fp(codes, gl.bfloat16, axis=1).reshape(N, 4, 32)
    scales = e8m0_to_float(exponents, gl.bfloat16)
    groups *= gl.convert_layout(scales, gl.SliceLayout(2, groups.type.layout))[:, :, None]
    return groups.reshape(N, 4, 16, 2).permute(0, 2, 1, 3).reshape(N, 128)
