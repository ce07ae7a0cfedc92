"""A split's arithmetic, for Triton and Gluon alike: it makes no tensor of its own shape."""

import triton
import triton.language as tl

from mqa_kernels.device_code.factors import load_factor
from mqa_kernels.device_code.floats import exponent_of, fp8_to_half, power_of_two
from mqa_kernels.softmax.device_code.online import LN_2, LOG2_E, normalize, store_result, tanh

HEADROOM = tl.constexpr(14.0)
"""The largest weight is 2**14, not 1, so that small ones survive rounding to float16."""


@triton.jit
def place_queries(
    query: tl.tensor, rows: tl.tuple, kv_head: tl.tensor, LAYOUT: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """Each query's row in the group, its head, its vector in the batch, and whether it exists."""
    first_row, row_count = rows[0], rows[1]
    row = query // CONFIG.group_size
    head = kv_head * CONFIG.group_size + query % CONFIG.group_size
    vector = (first_row + row).to(tl.int64) * (CONFIG.group_size * LAYOUT.kv_heads) + head
    return row, head, vector, row < row_count


@triton.jit
def load_queries(
    q: tl.tensor, places: tl.tuple, dim: tl.tensor, LAYOUT: tl.constexpr, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Queries `[queries, head_dim]`, and the factor by which each one's scores must be scaled."""
    row, head, vector, live = places
    HEADS: tl.constexpr = CONFIG.group_size * LAYOUT.kv_heads
    first = vector * LAYOUT.head_dim
    if CONFIG.q_stride != HEADS * LAYOUT.head_dim:
        first = vector // HEADS * CONFIG.q_stride + head * LAYOUT.head_dim
    queries = tl.load(q + first[:, None] + dim, live[:, None] & (dim < LAYOUT.head_dim), other=0.0)
    if CONFIG.query_fp8 is not None:
        FORMAT: tl.constexpr = CONFIG.query_fp8
        queries = fp8_to_half(queries, FORMAT)
    excess = row * 0
    if CONFIG.operand == tl.float16 and queries.dtype != tl.float16:
        # float16 has the narrower range. A power of two moves each query into it, exactly.
        queries = queries.to(tl.float32)
        excess = tl.maximum(exponent_of(tl.max(tl.abs(queries), axis=1)) - 14, -100)
        queries *= power_of_two(-excess)[:, None]
    return queries.to(CONFIG.operand), power_of_two(excess)


@triton.jit
def score_scale(scoring: tl.tuple) -> tl.tensor:
    return load_factor(scoring.q_descale) * load_factor(scoring.k_descale) * scoring.scale


@triton.jit
def view_of(factor: tl.tensor, places: tl.tuple, rows: tl.tuple, scoring: tl.tuple) -> tl.tuple:
    """Each query's scale, slope and end, and any softcap. Row i ends at `first_end + i`."""
    row, head, _, live = places
    slopes = factor * 0
    if scoring.alibi_slopes is not None:
        slopes = tl.load(scoring.alibi_slopes + head, live, other=0.0).to(tl.float32) * LOG2_E
    scale = score_scale(scoring)
    softcap = scale if scoring.softcap is None else load_factor(scoring.softcap)
    return factor * scale * LOG2_E, slopes, rows[2] + row, softcap


@triton.jit
def inner_tiles(rows: tl.tuple, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tiles that every row sees whole, which need no masks. The others lie at the two edges."""
    _, row_count, first_end, _, window = rows
    return tl.cdiv(tl.maximum(first_end + row_count - 1 - window, 0), TILE), first_end // TILE


@triton.jit
def is_used(position: tl.tensor, rows: tl.tuple) -> tl.tensor:
    """Whether any row sees a key. The others are zeroed: a weight of 0 does not silence a NaN."""
    _, row_count, first_end, _, window = rows
    return (position < first_end + row_count - 1) & (position >= first_end - window)


@triton.jit
def weigh(
    products: tl.tensor,
    peak: tl.tensor,
    position: tl.tensor,
    at_edge: tl.tensor,
    token_scales: tl.tuple,
    view: tl.tuple,
    rows: tl.tuple,
    scoring: tl.tuple,
) -> tl.tuple:
    """A tile's weights, the same times their values' scales, and the peak that they are under."""
    scale, slopes, ends, softcap = view
    first_new, window = rows[3], rows[4]
    scores = products * scale[:, None]
    if len(token_scales) > 0:
        key_scales, value_scales = token_scales
        scores *= key_scales[None, :]
    if scoring.softcap is not None:
        scores = tanh(scores * (1 / softcap) * LN_2) * softcap * LOG2_E
    if scoring.alibi_slopes is not None:
        scores += slopes[:, None] * (position - first_new)[None, :]
    if at_edge:
        distance = ends[:, None] - position[None, :]
        scores = tl.where((distance > 0) & (distance <= window), scores, -float("inf"))
        if len(token_scales) > 0:
            value_scales = tl.where(is_used(position, rows), value_scales, 0.0)

    # What must fit in float16 is a weight times its value's scale.
    heights = scores
    if len(token_scales) > 0:
        heights += tl.log2(tl.maximum(tl.abs(value_scales), 1e-12))[None, :]
    peak = tl.maximum(peak, tl.max(heights, axis=1) - HEADROOM)
    weights = tl.exp2(scores - peak[:, None])
    return weights, weights * value_scales[None, :] if len(token_scales) > 0 else weights, peak


@triton.jit
def finish(
    sums: tl.tuple,
    places: tl.tuple,
    dim: tl.tensor,
    split: tl.tuple,
    result: tl.tuple,
    partials: tl.tuple,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """A row that is not split is finished here. The others leave a partial result to be merged."""
    HEADS: tl.constexpr = CONFIG.group_size * LAYOUT.kv_heads
    DIM: tl.constexpr = LAYOUT.value_dim
    weighted, peak, totals = sums
    row, head, vector, live = places
    first_partial, splits = split[4], split[5]
    output, log_total = normalize(weighted, peak, tl.sum(totals, axis=1))
    if splits == 1:
        store_result(result, vector, head, live, dim, output, log_total, DIM)
    else:
        partial = (first_partial + row * splits).to(tl.int64) * HEADS + head
        tl.store(
            partials.outputs + partial[:, None] * DIM + dim, output, live[:, None] & (dim < DIM)
        )
        tl.store(partials.log_totals + partial, log_total, live)
