"""One program's work in Triton: some queries against some tiles of keys, from one source or two."""

import triton
import triton.language as tl

from mqa_kernels.latent.device_code.keys import find_keys, load_codes, load_latent, load_rope
from mqa_kernels.latent.device_code.scores import (
    finish,
    load_queries,
    place_queries,
    score_scale,
    weigh,
)
from mqa_kernels.softmax.device_code.online import NO_PEAK


@triton.jit
def attend_split(
    call: tl.tuple, share: tl.tuple, keys: tl.tuple, extra_keys: tl.tuple, CONFIG: tl.constexpr
) -> None:
    query, dim = tl.arange(0, CONFIG.queries), tl.arange(0, 512)[None, :]
    queries: tl.tuple = (load_queries(call, share, query[:, None], dim, CONFIG),)
    if CONFIG.head_dim > 512:
        queries += (
            load_queries(call, share, query[:, None], tl.arange(512, 576)[None, :], CONFIG),
        )
    view = (queries, score_scale(call), place_queries(query, share, CONFIG)[0])

    sums = (
        tl.full([CONFIG.queries, 512], 0, tl.float32),
        tl.full([CONFIG.queries], NO_PEAK, tl.float32),
        tl.full([CONFIG.queries], 0, tl.float32),
    )
    sums = _add_tiles(sums, view, share, keys, CONFIG.source, CONFIG)
    if CONFIG.extra_source is not None:
        sums = _add_tiles(sums, view, share, extra_keys, CONFIG.extra_source, CONFIG)
    finish(call, share, sums, query, dim, CONFIG)


@triton.jit
def _add_tiles(
    sums: tl.tuple,
    view: tl.tuple,
    share: tl.tuple,
    keys: tl.tuple,
    SOURCE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    weighted, peak, total = sums
    queries, scale, row = view
    member = tl.arange(0, CONFIG.tile)
    for tile in range(keys.tiles):
        first = keys.first + tile * CONFIG.tile
        block, token = find_keys(keys, first, member, SOURCE)
        latent = _load_tile(keys.cache, block, token, SOURCE.cache, CONFIG.operand)
        products = tl.dot(queries[0], latent.T)
        if CONFIG.head_dim > 512:
            found, column = (block[:, None], token[:, None]), tl.arange(0, 64)[None, :]
            rope = load_rope(keys.cache, found, column, SOURCE.cache, CONFIG.operand)
            products = tl.dot(queries[1], rope.T, products)

        weights, new_peak = weigh(
            products * scale, peak, row, first + member, block >= 0, share, CONFIG
        )
        decay = tl.exp2(peak - new_peak)
        weighted = tl.dot(weights.to(CONFIG.operand), latent, weighted * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, axis=1)
    return weighted, peak, total


@triton.jit
def _load_tile(
    cache: tl.tuple, block: tl.tensor, token: tl.tensor, CACHE: tl.constexpr, OPERAND: tl.constexpr
) -> tl.tensor:
    if CACHE.group > 0:
        found = (block[:, None, None], token[:, None, None])
        group = tl.arange(0, 512 // CACHE.group)[None, :, None]
        column = tl.arange(0, CACHE.group)[None, None, :]
        tile = load_latent(cache, found, group, column, CACHE, OPERAND).reshape(block.shape[0], 512)
    else:
        found, dim = (block[:, None], token[:, None]), tl.arange(0, 512)[None, :]
        tile = load_codes(cache, found, dim, block[:, None] >= 0, CACHE).to(OPERAND)
    return tile
