"""One program's work in Gluon, for every architecture: a few rows against some tiles of keys.

Keys and values go from memory straight into the registers that the matrix units read. Each is asked
for again as soon as its product has used it, so the next tile is in flight at no cost in registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mqa_kernels.attention.device_code.gluon_tiles import (
    find_tile,
    key_operand,
    load_keys,
    load_values,
    score_keys,
    value_operand,
    zero_unused,
)
from mqa_kernels.attention.device_code.scores import (
    finish,
    inner_tiles,
    load_queries,
    place_queries,
    view_of,
    weigh,
)
from mqa_kernels.device_code.gluon_paging import axes
from mqa_kernels.device_code.gluon_words import operand_order
from mqa_kernels.softmax.device_code.online import NO_PEAK


@gluon.jit
def attend_split(
    q: gl.tensor,
    cache: gl.tuple,
    scoring: gl.tuple,
    result: gl.tuple,
    partials: gl.tuple,
    rows: gl.tuple,
    split: gl.tuple,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    kv_head, first_tile, stop_tile = split[1], split[2], split[3]
    QUERIES: gl.constexpr = CONFIG.queries
    HEAD_DIM: gl.constexpr = LAYOUT.head_dim
    LOADED: gl.constexpr = CONFIG.layouts.loaded_queries
    PRODUCT: gl.constexpr = CONFIG.layouts.product
    BY_QUERY: gl.constexpr = gl.SliceLayout(1, PRODUCT)

    query = gl.arange(0, QUERIES, gl.SliceLayout(1, LOADED))
    places = place_queries(query, rows, kv_head, LAYOUT, CONFIG)
    queries, factor = load_queries(q, places, axes(QUERIES, HEAD_DIM, LOADED)[1], LAYOUT, CONFIG)
    queries = operand_order(queries, CONFIG.layouts.dims)
    queries = gl.convert_layout(queries, CONFIG.layouts.left, assert_trivial=True)
    places = place_queries(gl.arange(0, QUERIES, BY_QUERY), rows, kv_head, LAYOUT, CONFIG)
    view = view_of(gl.convert_layout(factor, BY_QUERY), places, rows, scoring)

    sums = (
        gl.zeros([QUERIES, HEAD_DIM], gl.float32, PRODUCT),
        gl.full([QUERIES], NO_PEAK, gl.float32, BY_QUERY),
        gl.zeros([QUERIES, 1], gl.float32, PRODUCT),
    )
    if first_tile < stop_tile:
        sums = _add_tiles(sums, queries, view, cache, scoring, rows, split, LAYOUT, CONFIG)
    column = axes(QUERIES, HEAD_DIM, PRODUCT)[1]
    finish(sums, places, column, split, result, partials, LAYOUT, CONFIG)


@gluon.jit
def _add_tiles(
    sums: gl.tuple,
    queries: gl.tensor,
    view: gl.tuple,
    cache: gl.tuple,
    scoring: gl.tuple,
    rows: gl.tuple,
    split: gl.tuple,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    weighted, peak, totals = sums
    table, kv_head, first_tile, stop_tile = split[0], split[1], split[2], split[3]
    LAYOUTS: gl.constexpr = CONFIG.layouts
    inner_first, inner_stop = inner_tiles(rows, CONFIG.tile)
    no_products = gl.full([CONFIG.queries, CONFIG.tile], 0.0, gl.float32, LAYOUTS.product)

    first = find_tile(table, first_tile, LAYOUT, CONFIG)
    keys, token_scales = load_keys(cache, first, kv_head, LAYOUT, CONFIG)
    values = load_values(cache, first, kv_head, LAYOUT, CONFIG)
    # Past the end the last tile is read again. A load in a branch would have to be waited for.
    ahead = find_tile(table, gl.minimum(first_tile + 1, stop_tile - 1), LAYOUT, CONFIG)
    for tile in range(first_tile, stop_tile):
        later = find_tile(table, gl.minimum(tile + 2, stop_tile - 1), LAYOUT, CONFIG)
        at_edge = (tile < inner_first) | (tile >= inner_stop)

        products = LAYOUTS.arch.multiply(
            queries, key_operand(keys, cache, LAYOUT, CONFIG), no_products
        )
        keys, next_scales = load_keys(cache, ahead, kv_head, LAYOUT, CONFIG)

        position = tile * CONFIG.tile + score_keys(CONFIG)
        weights, scaled, new_peak = weigh(
            products, peak, position, at_edge, token_scales, view, rows, scoring
        )
        decay = gl.exp2(peak - new_peak)[:, None]
        totals = totals * decay + gl.sum(weights, 1)[:, None]

        # Narrowed before the branch, the weights take half the registers through it.
        left = gl.convert_layout(scaled.to(CONFIG.operand), LAYOUTS.left)
        if at_edge:
            values = zero_unused(values, tile, rows, LAYOUT, CONFIG)
        right = value_operand(values, cache, LAYOUT, CONFIG)
        weighted = LAYOUTS.arch.multiply(left, right, weighted * decay)
        values = load_values(cache, ahead, kv_head, LAYOUT, CONFIG)
        peak, token_scales, ahead = new_peak, next_scales, later
    return weighted, peak, totals
