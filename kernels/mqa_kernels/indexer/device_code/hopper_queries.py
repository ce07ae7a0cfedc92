"""On Hopper, the queries of up to four rows, as the right operands of one or two products."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mqa_kernels.device_code.gluon_paging import axes
from mqa_kernels.indexer.device_code import hopper_int8 as int8
from mqa_kernels.indexer.device_code.hopper_heads import head_of, product_layout
from mqa_kernels.indexer.device_code.hopper_ring import BY_LINE, OPERAND
from mqa_kernels.indexer.device_code.operands import load_codes, load_query_exponents, load_weights


@gluon.jit
def load_part(
    work: gl.tuple,
    tensors: gl.tuple,
    q_scales: gl.tensor,
    PART: gl.constexpr,
    ROWS: gl.constexpr,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """The codes, FP4 exponents and weights of the heads in one product."""
    rows, q, weights = (work[0], work[1]), tensors[2], tensors[3]
    COLUMNS: gl.constexpr = min(ROWS, 2) * CONFIG.padded_heads
    LOADED: gl.constexpr = int8.by_group(COLUMNS, 4) if LAYOUT.fp4 else BY_LINE
    column, element = axes(COLUMNS, CONFIG.width, LOADED)
    codes = load_codes(q, rows, head_of(column, PART, ROWS, CONFIG), element, CONFIG)
    exponents = column  # FP8 has none.
    if LAYOUT.fp4:
        column, group = axes(COLUMNS, 4, int8.by_group(COLUMNS, 1))
        head = head_of(column, PART, ROWS, CONFIG)
        exponents = load_query_exponents(q_scales, rows, head, group, LAYOUT, CONFIG)
    # In the product's layout every lane would load 32 weights, and as many scales.
    column = gl.arange(0, COLUMNS, gl.SliceLayout(1, int8.by_group(COLUMNS, 1)))
    head = head_of(column, PART, ROWS, CONFIG)
    return codes, exponents, load_weights(weights, q_scales, rows, head, LAYOUT, CONFIG)


@gluon.jit
def share_part(loaded: gl.tuple, LAYOUT: gl.constexpr) -> gl.tuple:
    """The operand `[128, columns]` in shared memory, and the weights. The caller fences."""
    codes, exponents, head_weights = loaded
    if LAYOUT.fp4:
        base, shifts = int8.split_exponents(exponents)
        codes = int8.to_int8(codes, shifts)
        head_weights *= int8.base_value(base + int8.DOT_EXPONENT)
    shared = gl.allocate_shared_memory(codes.dtype, codes.shape, OPERAND, codes)
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, product_layout(codes.shape[0]))
    return shared.permute((1, 0)), gl.convert_layout(head_weights, BY_COLUMN)
