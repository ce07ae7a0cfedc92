"""One program's work on Hopper with 16 queries: one warpgroup multiplies, and two load keys.

A `wgmma` has 64 rows, but as few as 8 columns. So both products are transposed, with the queries
as columns, and nothing is padded.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from mqa_kernels.device_code.gluon_paging import axes
from mqa_kernels.latent.device_code.hopper_loader import fill_ring
from mqa_kernels.latent.device_code.hopper_ring import (
    OPERAND,
    STAGES,
    STORED,
    VECTOR,
    await_tile,
    barrier,
    new_ring,
    share_queries,
    signal,
)
from mqa_kernels.latent.device_code.scores import finish, hide_unseen, place_queries, score_scale
from mqa_kernels.softmax.device_code.online import NO_PEAK

PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 16]))
"""Of the scores `[keys, queries]`, and of each half of the output `[256, queries]`."""
BY_QUERY = gl.constexpr(gl.SliceLayout(0, PRODUCT.value))
BY_KEY = gl.constexpr(gl.SliceLayout(1, PRODUCT.value))
EVERYWHERE = gl.constexpr(gl.DistributedLinearLayout([[1], [2]], [[0]] * 5, [[0]] * 2, [], [4]))

MAX_WEIGHT = gl.constexpr(256.0)
"""A tile's peak takes all four warps to find. So the old one stays until a weight exceeds this."""
LOADER_REGISTERS = gl.constexpr(160)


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
    gl.static_assert(CONFIG.queries == 16 and CONFIG.tile == 64)
    ring, tiles = new_ring(CONFIG), keys.tiles
    if EXTRA_SOURCE is not None:
        tiles += extra_keys.tiles
    gl.warp_specialize(
        [
            (_attend, (call, share, ring, keys.first, tiles, CONFIG)),
            (fill_ring, (ring, keys, extra_keys, SOURCE, EXTRA_SOURCE, CONFIG)),
        ],
        [CONFIG.loader_warps],
        [LOADER_REGISTERS],
    )


@gluon.jit
def _attend(
    call: gl.tuple,
    share: gl.tuple,
    ring: gl.tuple,
    first: gl.tensor,
    tiles: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    scale, queries = score_scale(call), share_queries(call, share, CONFIG)
    shared_weights = gl.allocate_shared_memory(CONFIG.operand, [16, 64], OPERAND)
    lower = gl.full([256, 16], 0, gl.float32, PRODUCT)
    upper = gl.full([256, 16], 0, gl.float32, PRODUCT)
    # Each warp has its own keys. Their weights are summed at the end, to save a barrier a tile.
    totals = gl.full([64, 16], 0, gl.float32, PRODUCT).T
    BY_ROW: gl.constexpr = gl.SliceLayout(1, totals.type.layout)
    peak = gl.full([16], NO_PEAK, gl.float32, BY_ROW)
    row = place_queries(gl.arange(0, 16, BY_ROW), share, CONFIG)[0]
    member = gl.arange(0, 64, gl.SliceLayout(0, totals.type.layout))
    rounded_totals = totals
    highest = gl.full([16, 64], NO_PEAK, gl.float32, totals.type.layout)
    heavy_warps = gl.allocate_shared_memory(gl.int32, [4], VECTOR)

    for tile in range(tiles):
        stage = tile % STAGES
        products = _products(queries, ring, tile)
        scores = (products * scale + ring.bias.index(stage).load(BY_KEY)[:, None]).T
        scores = hide_unseen(scores, row, first + tile * 64, member, share, CONFIG)
        if call.peaks is not None:
            highest = gl.maximum(highest, scores)
        weights = gl.exp2(scores - peak[:, None])
        is_heavy = (weights > MAX_WEIGHT).to(gl.int32)
        heavy_warps.store(gl.max(is_heavy.reshape(16, 4, 16).permute(1, 0, 2).reshape(4, 256), 1))
        _share(weights, shared_weights)
        if gl.max(heavy_warps.load(EVERYWHERE)) > 0:
            peak, decay = _raise_peak(peak, scores)
            lower, upper = _scale(lower, decay), _scale(upper, decay)
            totals, rounded_totals = totals * decay[:, None], rounded_totals * decay[:, None]
            weights = gl.exp2(scores - peak[:, None])
            _share(weights, shared_weights)

        upper = _add_values(upper, ring.upper.index(stage), shared_weights)
        lower = _add_values(lower, ring.lower.index(stage), shared_weights)
        totals += weights
        rounded_totals += weights.to(CONFIG.operand).to(gl.float32)
        upper = hopper.warpgroup_mma_wait(1, deps=[upper])
        signal(ring.upper_emptied.index(stage))
        lower = hopper.warpgroup_mma_wait(0, deps=[lower])
        signal(ring.lower_emptied.index(stage))

    total, rounded_total = gl.sum(totals, 1), gl.sum(rounded_totals, 1)
    if call.peaks is not None:
        peak, decay = _raise_peak(peak, highest)
        total *= decay
    # Even the heaviest weight was rounded, as it was not 1. This makes the rounded ones add up.
    factor = gl.where(rounded_total == 0, 0.0, total / rounded_total)
    lower, upper = _scale(lower, factor), _scale(upper, factor)
    BY_STORED_QUERY: gl.constexpr = gl.SliceLayout(1, STORED)
    peak = gl.convert_layout(peak, BY_STORED_QUERY)
    total = gl.convert_layout(total, BY_STORED_QUERY)
    halves = (lower, upper)
    for i in gl.static_range(2):
        sums = (gl.convert_layout(halves[i].T, STORED), peak, total)
        dim = i * 256 + axes(16, 256, STORED)[1]
        finish(call, share, sums, gl.arange(0, 16, BY_STORED_QUERY), dim, CONFIG)


@gluon.jit
def _share(weights: gl.tensor, shared_weights: gl.shared_memory_descriptor) -> None:
    shared_weights.store(weights.to(shared_weights.dtype))
    hopper.fence_async_shared()
    barrier()


@gluon.jit
def _raise_peak(old_peak: gl.tensor, scores: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The new peak, and the decay of the sums so far."""
    peak = gl.maximum(old_peak, gl.max(scores, axis=1))
    return peak, gl.exp2(old_peak - peak)


@gluon.jit
def _scale(weighted: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return weighted * gl.convert_layout(factor, BY_QUERY, assert_trivial=True)[None, :]


@gluon.jit
def _products(queries: gl.tuple, ring: gl.tuple, tile: gl.tensor) -> gl.tensor:
    stage, products = tile % STAGES, gl.full([64, 16], 0, gl.float32, PRODUCT)
    await_tile(ring.upper_filled, tile)
    await_tile(ring.lower_filled, tile)
    hopper.fence_async_shared()
    parts = (ring.lower, ring.upper, ring.rope)
    for i in gl.static_range(len(queries)):
        keys, columns = parts[i].index(stage), queries[i].permute((1, 0))
        products = hopper.warpgroup_mma(keys, columns, products, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=[products])


@gluon.jit
def _add_values(
    weighted: gl.tensor, values: gl.shared_memory_descriptor, weights: gl.shared_memory_descriptor
) -> gl.tensor:
    values, weights = values.permute((1, 0)), weights.permute((1, 0))
    return hopper.warpgroup_mma(values, weights, weighted, is_async=True)
