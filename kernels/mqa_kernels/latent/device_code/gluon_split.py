"""One program's work in Gluon, for every architecture.

Shared memory holds one converted tile and nothing else of size, so that 64 KiB is enough. The
queries stay in registers, and so does the next tile while it is in flight.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mqa_kernels.device_code.gluon_paging import axes
from mqa_kernels.latent.device_code.gluon_strips import (
    LOWER_STRIPS,
    find_tile,
    load_strips,
    replace_strips,
)
from mqa_kernels.latent.device_code.scores import (
    bias_of,
    finish,
    hide_unseen,
    load_queries,
    place_queries,
    score_scale,
    weigh,
)
from mqa_kernels.softmax.device_code.online import NO_PEAK

VALUE_STRIPS = gl.constexpr(8)


@gluon.jit
def attend_split(
    call: gl.tuple,
    share: gl.tuple,
    keys: gl.tuple,
    extra_keys: gl.tuple,
    SOURCE: gl.constexpr,
    EXTRA_SOURCE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    LAYOUTS: gl.constexpr = CONFIG.layouts
    BY_QUERY: gl.constexpr = gl.SliceLayout(1, LAYOUTS.product)
    queries: gl.tuple = ()
    shared: gl.tuple = ()
    weighted: gl.tuple = ()
    query, dim = axes(CONFIG.queries, 64, LAYOUTS.queries)
    for i in gl.static_range(CONFIG.head_dim // 64):
        queries += (load_queries(call, share, query, i * 64 + dim, CONFIG),)
        shared += (gl.allocate_shared_memory(CONFIG.operand, [CONFIG.tile, 64], LAYOUTS.shared),)
    for _ in gl.static_range(VALUE_STRIPS):
        weighted += (gl.full([CONFIG.queries, 64], 0, gl.float32, LAYOUTS.product),)

    query = gl.arange(0, CONFIG.queries, BY_QUERY)
    view = (queries, score_scale(call), place_queries(query, share, CONFIG)[0], shared)
    sums = (
        weighted,
        gl.full([CONFIG.queries], NO_PEAK, gl.float32, BY_QUERY),
        gl.full([CONFIG.queries], 0, gl.float32, BY_QUERY),
    )
    sums = _add_tiles(sums, view, share, keys, SOURCE, CONFIG)
    if EXTRA_SOURCE is not None:
        sums = _add_tiles(sums, view, share, extra_keys, EXTRA_SOURCE, CONFIG)
    dim = axes(CONFIG.queries, 64, LAYOUTS.product)[1]
    for i in gl.static_range(VALUE_STRIPS):
        finish(call, share, (sums[0][i], sums[1], sums[2]), query, i * 64 + dim, CONFIG)


@gluon.jit
def _add_tiles(
    sums: gl.tuple,
    view: gl.tuple,
    share: gl.tuple,
    keys: gl.tuple,
    SOURCE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    LAYOUTS: gl.constexpr = CONFIG.layouts
    BY_KEY: gl.constexpr = gl.SliceLayout(0, LAYOUTS.product)
    weighted, peak, total = sums
    queries, scale, row, shared = view

    found = find_tile(keys, 0, LAYOUTS.loaded, SOURCE, CONFIG)
    lower = load_strips(keys.cache, found, 0, LOWER_STRIPS, SOURCE, CONFIG)
    upper = load_strips(keys.cache, found, LOWER_STRIPS, len(shared), SOURCE, CONFIG)
    ahead = find_tile(keys, 1, LAYOUTS.loaded, SOURCE, CONFIG)
    for tile in range(keys.tiles):
        lower = replace_strips(lower, shared, keys.cache, ahead, 0, SOURCE, CONFIG)
        targets = shared[LOWER_STRIPS:]
        upper = replace_strips(upper, targets, keys.cache, ahead, LOWER_STRIPS, SOURCE, CONFIG)
        bias = gl.convert_layout(bias_of(found[0]), BY_KEY)[None, :]
        found, ahead = ahead, find_tile(keys, tile + 2, LAYOUTS.loaded, SOURCE, CONFIG)

        products = gl.full([CONFIG.queries, CONFIG.tile], 0, gl.float32, LAYOUTS.product)
        for i in gl.static_range(len(shared)):
            strip = shared[i].permute((1, 0)).load(LAYOUTS.keys)
            products = LAYOUTS.arch.multiply(queries[i], strip, products)
        first, member = keys.first + tile * CONFIG.tile, gl.arange(0, CONFIG.tile, BY_KEY)
        scores = hide_unseen(products * scale + bias, row, first, member, share, CONFIG)
        weights, new_peak = weigh(scores, peak)
        decay = gl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + gl.sum(weights, axis=1)

        left = gl.convert_layout(weights.to(CONFIG.operand), LAYOUTS.weights)
        added: gl.tuple = ()
        for i in gl.static_range(VALUE_STRIPS):
            values = shared[i].load(LAYOUTS.values)
            added += (LAYOUTS.arch.multiply(left, values, weighted[i] * decay[:, None]),)
        weighted = added
    return weighted, peak, total
