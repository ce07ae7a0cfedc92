"""One program's work in Triton: some queries against some tiles of keys, from one source or two.

A key is taken in strips, each of which has one type and one scale.
"""

import triton
import triton.language as tl

from mqa_kernels.device_code.floats import fp8_to_half
from mqa_kernels.latent.device_code.keys import (
    as_operand,
    codes_at,
    find_keys,
    load_scales,
    rope_at,
    scale_values,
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


@triton.jit
def attend_split(
    call: tl.tuple,
    share: tl.tuple,
    keys: tl.tuple,
    extra_keys: tl.tuple,
    SOURCE: tl.constexpr,
    EXTRA_SOURCE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    query = tl.arange(0, CONFIG.queries)
    queries: tl.tuple = ()
    weighted: tl.tuple = ()
    for i in tl.static_range((CONFIG.head_dim - 1) // CONFIG.strip + 1):
        dim = _dims(i * CONFIG.strip, CONFIG)
        queries += (load_queries(call, share, query[:, None], dim, CONFIG),)
        if i * CONFIG.strip < 512:
            weighted += (tl.full([CONFIG.queries, CONFIG.strip], 0, tl.float32),)

    view = (queries, score_scale(call), place_queries(query, share, CONFIG)[0])
    peak = tl.full([CONFIG.queries], NO_PEAK, tl.float32)
    sums = _add_tiles((weighted, peak, tl.zeros_like(peak)), view, share, keys, SOURCE, CONFIG)
    if EXTRA_SOURCE is not None:
        sums = _add_tiles(sums, view, share, extra_keys, EXTRA_SOURCE, CONFIG)
    for i in tl.static_range(len(weighted)):
        dim = _dims(i * CONFIG.strip, CONFIG)
        finish(call, share, (sums[0][i], sums[1], sums[2]), query, dim, CONFIG)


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
    # Keys are found a tile ahead. Otherwise the lookups would use up the stages of the pipeline.
    block, token = find_keys(keys, keys.first, member, SOURCE)
    for tile in range(keys.tiles):
        first = keys.first + tile * CONFIG.tile
        strips: tl.tuple = ()
        products = tl.full([CONFIG.queries, CONFIG.tile], 0, tl.float32)
        for i in tl.static_range(len(queries)):
            strips += (_load_strip(keys.cache, block, token, i * CONFIG.strip, SOURCE, CONFIG),)
            products = tl.dot(queries[i], strips[i].T, products)

        scores = products * scale + bias_of(block)[None, :]
        weights, new_peak = weigh(hide_unseen(scores, row, first, member, share, CONFIG), peak)
        decay = tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, axis=1)
        added: tl.tuple = ()
        for i in tl.static_range(len(weighted)):
            added += (tl.dot(weights.to(CONFIG.operand), strips[i], weighted[i] * decay[:, None]),)
        weighted = added
        block, token = find_keys(keys, first + CONFIG.tile, member, SOURCE)
    return weighted, peak, total


@triton.jit
def _dims(START: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.arange(START, min(START + CONFIG.strip, CONFIG.head_dim))[None, :]


@triton.jit
def _load_strip(
    cache: tl.tuple,
    block: tl.tensor,
    token: tl.tensor,
    START: tl.constexpr,
    CACHE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Zeros where there is no key: a weight of 0 would not silence a NaN."""
    block, token, dim = block[:, None], token[:, None], _dims(START, CONFIG)
    if CACHE.code_count <= START:
        strip = tl.load(rope_at(cache, block, token, CACHE) + (dim - START), block >= 0, other=0.0)
    else:
        strip = tl.load(codes_at(cache, block, token, CACHE) + dim, block >= 0, other=0.0)
        if CACHE.fp8 is not None and not CACHE.is_native:
            FORMAT: tl.constexpr = CACHE.fp8
            strip = fp8_to_half(strip, FORMAT)
        if CACHE.group > 0:
            scales = load_scales(cache, (block, token), START // CACHE.group, CACHE)
            strip = strip.to(tl.float32) * scale_values(scales)
    return as_operand(strip, cache, CACHE, CONFIG)
