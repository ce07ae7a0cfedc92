"""One program's work: some causal rows and one KV head, against a run of key tiles."""

import triton
import triton.language as tl

from mqa_kernels.attention.device_code.softmax import (
    LN_2,
    LOG2_E,
    NO_PEAK,
    normalize,
    store_result,
    tanh,
)
from mqa_kernels.attention.device_code.tiles import load_queries, load_tile

HEADROOM = tl.constexpr(14.0)
"""The largest weight is 2**14, not 1, so that small ones survive rounding to float16."""


@triton.jit
def attend_piece(
    q: tl.tensor,
    cache: tl.tuple,
    scoring: tl.tuple,
    result: tl.tuple,
    partials: tl.tuple,
    rows: tl.tuple,
    piece: tl.tuple,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Row i of the group ends at `first_end + i`. A row in one part is finished here."""
    first_row, row_count, first_end, first_new, window = rows
    table, kv_head, first_tile, stop_tile, first_partial, parts = piece
    HEADS: tl.constexpr = CONFIG.group_size * LAYOUT.kv_heads
    HEAD_DIM: tl.constexpr = LAYOUT.head_dim
    QUERIES: tl.constexpr = CONFIG.queries
    TOTALS: tl.constexpr = CONFIG.tile if CONFIG.keys_on_m else 1

    query = tl.arange(0, QUERIES)
    row = query // CONFIG.group_size
    head = kv_head * CONFIG.group_size + query % CONFIG.group_size
    live = row < row_count
    vector = (first_row + row).to(tl.int64) * HEADS + head
    queries, factor = load_queries(q, vector, live, LAYOUT, CONFIG)
    slopes = tl.zeros_like(factor)
    if scoring.alibi_slopes is not None:
        slopes = tl.load(scoring.alibi_slopes + head, live, other=0.0).to(tl.float32) * LOG2_E
    last_end = first_end + row_count - 1
    view = (queries, factor * scoring.scale * LOG2_E, slopes, first_new)
    limits = (first_end + row, first_end, last_end, window)

    # Tiles that every row sees whole need no masks. The others lie at the two edges.
    inner_first = tl.cdiv(tl.maximum(last_end - window, 0), CONFIG.tile)
    inner_first = tl.minimum(tl.maximum(inner_first, first_tile), stop_tile)
    inner_stop = tl.maximum(tl.minimum(first_end // CONFIG.tile, stop_tile), inner_first)
    inner_tiles = inner_stop - inner_first

    sums = (
        tl.zeros([QUERIES, HEAD_DIM], tl.float32),
        tl.full([QUERIES], NO_PEAK, tl.float32),
        tl.zeros([QUERIES, TOTALS], tl.float32),
    )
    for tile in range(inner_first, inner_stop):
        sums = _add_tile(
            sums, view, limits, cache, scoring, table, kv_head, tile, False, LAYOUT, CONFIG
        )
    for edge in tl.range(first_tile, stop_tile - inner_tiles, num_stages=1):
        outer = tl.where(edge < inner_first, edge, edge + inner_tiles)
        sums = _add_tile(
            sums, view, limits, cache, scoring, table, kv_head, outer, True, LAYOUT, CONFIG
        )
    output, log_total = normalize(sums[0], sums[1], tl.sum(sums[2], axis=1))

    if parts == 1:
        store_result(result, vector, head, live, output, log_total)
    else:
        partial = (first_partial + row * parts).to(tl.int64) * HEADS + head
        dim = tl.arange(0, HEAD_DIM)[None, :]
        tl.store(partials.outputs + partial[:, None] * HEAD_DIM + dim, output, live[:, None])
        tl.store(partials.log_totals + partial, log_total, live)


@triton.jit
def _add_tile(
    sums: tl.tuple,
    view: tl.tuple,
    limits: tl.tuple,
    cache: tl.tuple,
    scoring: tl.tuple,
    table: tl.tensor,
    kv_head: tl.tensor,
    tile: tl.tensor,
    MASKED: tl.constexpr,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    weighted, peak, totals = sums
    queries, scale, slopes, first_new = view
    keys, values, key_scales, value_scales = load_tile(cache, table, kv_head, tile, LAYOUT, CONFIG)
    position = tile * CONFIG.tile + tl.arange(0, CONFIG.tile)

    scores = _product(queries, keys.T, None, CONFIG) * scale[:, None] * key_scales[None, :]
    if scoring.softcap is not None:
        scores = tanh(scores * (1 / scoring.softcap) * LN_2) * scoring.softcap * LOG2_E
    if scoring.alibi_slopes is not None:
        scores += slopes[:, None] * (position - first_new)[None, :]
    if MASKED:
        ends, first_end, last_end, window = limits
        distance = ends[:, None] - position[None, :]
        scores = tl.where((distance > 0) & (distance <= window), scores, -float("inf"))
        # A weight of 0 does not silence a stale NaN.
        used = (position < last_end) & (position >= first_end - window)
        values = tl.where(used[:, None], values, 0.0)
        if LAYOUT.token_scales:
            value_scales = tl.where(used, value_scales, 0.0)

    # What must fit in float16 is a weight times its value's scale.
    heights = scores
    if LAYOUT.token_scales:
        heights += tl.log2(tl.maximum(tl.abs(value_scales), 1e-12))[None, :]
    new_peak = tl.maximum(peak, tl.max(heights, axis=1) - HEADROOM)
    decay = tl.exp2(peak - new_peak)[:, None]
    weights = tl.exp2(scores - new_peak[:, None])
    # With keys on M, a sum over keys crosses warps, so it waits until the loop is over.
    totals = totals * decay + (weights if CONFIG.keys_on_m else tl.sum(weights, 1, keep_dims=True))
    weights = (weights * value_scales[None, :]).to(CONFIG.operand)
    return _product(weights, values, weighted * decay, CONFIG), new_peak, totals


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, addend: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if not CONFIG.keys_on_m:
        product = tl.dot(a, b, addend)
    elif addend is None:
        product = tl.dot(b.T, a.T).T
    else:
        product = tl.dot(b.T, a.T, addend.T).T
    return product
