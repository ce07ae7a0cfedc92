"""Loading queries and keys for the matrix units, in each of the ways that they can be multiplied.

`CONFIG.path` names the way:

fp8        both are the device's own FP8, and go in as they are
fp8_half   one is not, so both are decoded to float16
fp4        the device multiplies MXFP4, scales included
fp4_float  it does not, so both are dequantised to bfloat16
"""

import triton
import triton.language as tl

from mqa_kernels.device_code.floats import fp4_to_float, fp8_to_half
from mqa_kernels.device_code.jit import index_map
from mqa_kernels.device_code.paging import load_strips, locate_tile
from mqa_kernels.formats import index_layout

value_offset = index_map(index_layout.value_offset)
scale_offset = index_map(index_layout.scale_offset)


@triton.jit
def load_queries(
    q: tl.tensor,
    q_scales: tl.tensor,
    weights: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    ROWS: tl.constexpr,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Queries `[width, ROWS * heads]`, their FP4 scales and their weights, padded with zeros."""
    rows, index = (first_row, row_count), tl.arange(0, ROWS * CONFIG.padded_heads)
    query = load_codes(q, rows, index[:, None], tl.arange(0, CONFIG.padded_width)[None, :], CONFIG)
    head_weights = load_weights(weights, q_scales, rows, index, LAYOUT, CONFIG)
    exponents = index  # FP8 has none.
    if LAYOUT.fp4:
        group = tl.arange(0, 4)[None, :]
        exponents = load_query_exponents(q_scales, rows, index[:, None], group, LAYOUT, CONFIG)
        if CONFIG.path == "fp4_float":
            exponents = exponents[:, :, None]
    ELEMENT: tl.constexpr = CONFIG.query_element
    return _decode(query, exponents, ELEMENT, CONFIG).T, exponents, head_weights


@triton.jit
def load_codes(
    q: tl.tensor, rows: tl.tuple, index: tl.tensor, column: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    vector, exists = _place(rows, index, CONFIG)
    return tl.load(q + vector * CONFIG.width + column, exists & (column < CONFIG.width), other=0.0)


@triton.jit
def load_weights(
    weights: tl.tensor,
    q_scales: tl.tensor,
    rows: tl.tuple,
    index: tl.tensor,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """With any scales of FP8 queries folded in."""
    vector, exists = _place(rows, index, CONFIG)
    head_weights = tl.load(weights + vector, exists, other=0.0).to(tl.float32)
    if not LAYOUT.fp4 and q_scales is not None:
        head_weights *= tl.load(q_scales + vector, exists, other=0.0)
    return head_weights


@triton.jit
def load_query_exponents(
    q_scales: tl.tensor,
    rows: tl.tuple,
    index: tl.tensor,
    group: tl.tensor,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    vector, exists = _place(rows, index, CONFIG)
    return tl.load(q_scales + vector * 4 + group, exists & (group * 32 < LAYOUT.head_dim), 127)


@triton.jit
def used_exponents(exponents: tl.tensor, group: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """A short key's spare scales may hold anything."""
    if LAYOUT.head_dim < 128:
        exponents = tl.where(group * 32 < LAYOUT.head_dim, exponents, 127).to(tl.uint8)
    return exponents


@triton.jit
def _place(rows: tl.tuple, index: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """From a place among the padded heads of some rows to its vector, and whether that exists."""
    first_row, row_count = rows
    row, head = index // CONFIG.padded_heads, index % CONFIG.padded_heads
    return (first_row + row) * CONFIG.heads + head, (row < row_count) & (head < CONFIG.heads)


@triton.jit
def load_keys(
    values: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    tile: tl.tensor,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's keys `[tile, width]` and scales. A stale key spoils only a score never stored."""
    block, token = locate_tile(table, tile, CONFIG.tile, LAYOUT.block_size)
    # Padding repeats the key's own data, which then meets the query's zeros.
    column = tl.arange(0, CONFIG.padded_width)[None, :] % CONFIG.width
    offsets = (
        key_offset(token[:, None], column, LAYOUT, CONFIG) + block[:, None] * CONFIG.value_stride
    )
    if LAYOUT.shuffled:
        PACK: tl.constexpr = 16 // CONFIG.column_bytes
        keys = load_strips(values, offsets, PACK, PACK)
    else:
        keys = tl.load(values + offsets)
    if LAYOUT.fp4:
        key_scales = _load_exponents(scales, block, token, LAYOUT, CONFIG)
    else:
        key_scales = tl.load(scales + block * CONFIG.scale_stride + token)
    ELEMENT: tl.constexpr = LAYOUT.element
    return _decode(keys, key_scales, ELEMENT, CONFIG), key_scales


@triton.jit
def _load_exponents(
    scales: tl.tensor,
    block: tl.tensor,
    token: tl.tensor,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """The E8M0 scales of a tile: `[tile, 4]`, or `[tile, 4, 4]` with a copy for each word."""
    group = tl.arange(0, 4)[None, :]
    offsets = block[:, None] * CONFIG.scale_stride + scale_offset(LAYOUT, token[:, None], group)
    if CONFIG.path == "fp4":
        exponents = tl.load(scales + offsets)
    else:
        # The compiler prefetches a load only if each thread takes four bytes in a row. Hence the
        # copies, and memory's order, in which a shuffled block has keys 16 apart side by side.
        if LAYOUT.shuffled:
            offsets = offsets.reshape(4, 16, 4).permute(2, 1, 0)
        offsets = offsets.reshape(1, 256) + tl.arange(0, 4)[:, None] // 4
        copies = tl.load(scales + tl.max_contiguous(tl.multiple_of(offsets, [1, 4]), [1, 4]))
        copies = copies.reshape(4, 4, 16, 4)
        copies = (copies.permute(0, 3, 2, 1) if LAYOUT.shuffled else copies).reshape(4, 64, 4)
        exponents, group = copies.permute(1, 2, 0), group[:, :, None]
    return used_exponents(exponents, group, LAYOUT)


@triton.jit
def key_offset(
    token: tl.tensor, column: tl.tensor, LAYOUT: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    if CONFIG.column_bytes == 1:
        offset = value_offset(LAYOUT, token, column)
    else:
        # Written so that the compiler sees four words in a row.
        offset = value_offset(LAYOUT, token, column // 4 * 16) // 16 * 4 + column % 4
    return offset


@triton.jit
def _decode(
    codes: tl.tensor, exponents: tl.tensor, ELEMENT: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    if CONFIG.path == "fp8_half":
        codes = fp8_to_half(codes, ELEMENT)
    elif CONFIG.path == "fp4_float":
        codes = fp4_to_float(codes, exponents, CONFIG.fp4_operand)
    return codes
