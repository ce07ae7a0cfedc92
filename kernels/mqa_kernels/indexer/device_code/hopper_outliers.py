"""On Hopper, a second pass in bfloat16 for the FP4 scores that int8 got wrong.

It replaces only those of a row or a key that is itself an outlier, so that no score depends on its
neighbours.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from mqa_kernels.device_code.gluon_paging import axes
from mqa_kernels.device_code.gluon_words import unpack
from mqa_kernels.indexer.device_code.gluon_logits import dequantize
from mqa_kernels.indexer.device_code.hopper_heads import product_layout, sum_heads, twice_relu
from mqa_kernels.indexer.device_code.hopper_int8 import (
    MAX_SHIFT,
    by_group,
    has_outlier,
    split_exponents,
)
from mqa_kernels.indexer.device_code.hopper_ring import barrier, find_tile
from mqa_kernels.indexer.device_code.operands import (
    key_offset,
    load_codes,
    load_query_exponents,
    load_weights,
    scale_offset,
)
from mqa_kernels.planning.device_code.lines import load_row

OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))


@gluon.jit
def mark_of(tile: gl.tensor) -> gl.tensor:
    """The bit that says that a tile may have an outlier. Every 32nd tile shares it."""
    return 1 << (tile & 31)


@gluon.jit
def rescore(
    work: gl.tuple,
    tensors: gl.tuple,
    q_scales: gl.tensor,
    marks: gl.tensor,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Goes over the marked tiles, one row at a time."""
    first_row, row_count, _, first_tile, stop_tile = work
    logits, logits_stride, q, weights, values, scales, rows = tensors
    HEADS: gl.constexpr = CONFIG.padded_heads
    PRODUCT: gl.constexpr = product_layout(HEADS, 16)
    BY_KEY: gl.constexpr = gl.SliceLayout(1, PRODUCT)
    unset = gl.full([64, HEADS], 0.0, gl.float32, PRODUCT)
    shared = gl.allocate_shared_memory(gl.bfloat16, [HEADS, 128], OPERAND)
    for member in range(row_count):
        alone = (first_row + member, row_count - member)
        query, is_outlier_row = _load_query(q, q_scales, alone, LAYOUT, CONFIG)
        barrier()
        shared.store(query)
        hopper.fence_async_shared()
        barrier()
        head = gl.arange(0, HEADS, gl.SliceLayout(0, PRODUCT))
        head_weights = load_weights(weights, q_scales, alone, head, LAYOUT, CONFIG)
        row = load_row(rows, first_row + member, member < row_count)
        out = logits + (first_row + member) * logits_stride - row.origin

        ahead = _load_keys(work, values, scales, first_tile, marks, LAYOUT, CONFIG)
        for tile in range(first_tile, stop_tile):
            words, exponents = ahead
            ahead = _load_keys(work, values, scales, tile + 1, marks, LAYOUT, CONFIG)
            if marks & mark_of(tile) != 0:
                keys = dequantize(unpack(words, gl.uint8), exponents)
                keys = gl.convert_layout(keys, gl.DotOperandLayout(0, PRODUCT, 2))
                dots = hopper.warpgroup_mma(keys, shared.permute((1, 0)), unset, use_acc=False)
                scores = 0.5 * sum_heads(twice_relu(dots), head_weights, 1).reshape(64)
                scores = gl.convert_layout(scores, BY_KEY, assert_trivial=True)
                shifts = gl.max(split_exponents(exponents)[1], axis=1)
                is_outlier = is_outlier_row | (gl.convert_layout(shifts, BY_KEY) > MAX_SHIFT)
                column = tile * 64 + gl.arange(0, 64, BY_KEY)
                is_inside = (column >= row.start) & (column < row.end)
                gl.store(out + column, scores, is_outlier & is_inside)


@gluon.jit
def _load_query(
    q: gl.tensor, q_scales: gl.tensor, rows: gl.tuple, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    HEADS: gl.constexpr = CONFIG.padded_heads
    head, word = axes(HEADS, 16, by_group(HEADS, 4))
    codes = unpack(load_codes(q, rows, head, word, CONFIG), gl.uint8)
    head, group = axes(HEADS, 4, by_group(HEADS, 1))
    exponents = load_query_exponents(q_scales, rows, head, group, LAYOUT, CONFIG)
    return dequantize(codes, exponents), has_outlier(exponents)


@gluon.jit
def _load_keys(
    work: gl.tuple,
    values: gl.tensor,
    scales: gl.tensor,
    tile: gl.tensor,
    marks: gl.tensor,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """A tile's words and exponents, if it is marked."""
    block, first, is_wanted = find_tile(work, tile, LAYOUT)
    block, is_wanted = block.to(gl.int64), is_wanted & (marks & mark_of(tile) != 0)
    key, word = axes(64, 16, by_group(64, 4))
    values += block * CONFIG.value_stride + first * 16
    words = gl.load(values + key_offset(key, word, LAYOUT, CONFIG), is_wanted)
    key, group = axes(64, 4, by_group(64, 1))
    scales += block * CONFIG.scale_stride + first * 4
    return words, gl.load(scales + scale_offset(LAYOUT, key, group), is_wanted)
