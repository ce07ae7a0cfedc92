"""One program's work: some causal rows and one KV head, against some tiles of keys."""

import triton
import triton.language as tl

from mqa_kernels.attention.device_code.scores import (
    finish,
    inner_tiles,
    is_used,
    load_queries,
    place_queries,
    view_of,
    weigh,
)
from mqa_kernels.attention.device_code.tiles import load_tile
from mqa_kernels.softmax.device_code.online import NO_PEAK


@triton.jit
def attend_split(
    q: tl.tensor,
    cache: tl.tuple,
    scoring: tl.tuple,
    result: tl.tuple,
    partials: tl.tuple,
    rows: tl.tuple,
    split: tl.tuple,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """`rows` is the first row, the count, the first's end, the first new token and the window."""
    table, kv_head, first_tile, stop_tile = split[0], split[1], split[2], split[3]
    QUERIES: tl.constexpr = CONFIG.queries
    TOTALS: tl.constexpr = CONFIG.tile if CONFIG.keys_on_m else 1

    dim = tl.arange(0, CONFIG.padded_dim)[None, :]
    places = place_queries(tl.arange(0, QUERIES), rows, kv_head, LAYOUT, CONFIG)
    queries, factor = load_queries(q, places, dim, LAYOUT, CONFIG)
    work = (queries, view_of(factor, places, rows, scoring), table, kv_head)

    inner_first, inner_stop = inner_tiles(rows, CONFIG.tile)
    inner_first = tl.minimum(tl.maximum(inner_first, first_tile), stop_tile)
    inner_stop = tl.maximum(tl.minimum(inner_stop, stop_tile), inner_first)
    inner_count = inner_stop - inner_first

    sums = (
        tl.full([QUERIES, CONFIG.padded_value_dim], 0, tl.float32),
        tl.full([QUERIES], NO_PEAK, tl.float32),
        tl.zeros([QUERIES, TOTALS], tl.float32),
    )
    for tile in range(inner_first, inner_stop):
        sums = _add_tile(sums, work, rows, cache, scoring, tile, False, LAYOUT, CONFIG)
    for edge in tl.range(first_tile, stop_tile - inner_count, num_stages=1):
        outer = tl.where(edge < inner_first, edge, edge + inner_count)
        sums = _add_tile(sums, work, rows, cache, scoring, outer, True, LAYOUT, CONFIG)
    column = tl.arange(0, CONFIG.padded_value_dim)[None, :]
    finish(sums, places, column, split, result, partials, LAYOUT, CONFIG)


@triton.jit
def _add_tile(
    sums: tl.tuple,
    work: tl.tuple,
    rows: tl.tuple,
    cache: tl.tuple,
    scoring: tl.tuple,
    tile: tl.tensor,
    AT_EDGE: tl.constexpr,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    weighted, peak, totals = sums
    queries, view, table, kv_head = work
    keys, values, token_scales = load_tile(cache, table, kv_head, tile, LAYOUT, CONFIG)
    position = tile * CONFIG.tile + tl.arange(0, CONFIG.tile)

    products = _product(queries, keys.T, None, CONFIG)
    weights, scaled, new_peak = weigh(
        products, peak, position, AT_EDGE, token_scales, view, rows, scoring
    )
    if AT_EDGE:
        values = tl.where(is_used(position, rows)[:, None], values, 0.0)
    decay = tl.exp2(peak - new_peak)[:, None]
    # With keys on M, a sum over keys crosses warps, so it waits until the loop is over.
    totals = totals * decay + (weights if CONFIG.keys_on_m else tl.sum(weights, 1, keep_dims=True))
    return _product(scaled.to(CONFIG.operand), values, weighted * decay, CONFIG), new_peak, totals


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, addend: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if not CONFIG.keys_on_m:
        product = tl.dot(a, b, addend)
    elif addend is None:
        product = tl.dot(b.T, a.T).T
    else:
        product = tl.dot(b.T, a.T, addend.T).T
    return product
