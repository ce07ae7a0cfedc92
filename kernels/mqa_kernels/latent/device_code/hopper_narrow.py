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
    await_tile,
    barrier,
    new_ring,
    share_queries,
    signal,
)
from mqa_kernels.latent.device_code.scores import finish, place_queries, score_scale, weigh
from mqa_kernels.softmax.device_code.online import NO_PEAK

PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 16]))
"""Of the scores `[keys, queries]`, and of each half of the output `[256, queries]`."""
BY_QUERY = gl.constexpr(gl.SliceLayout(0, PRODUCT.value))
BY_KEY = gl.constexpr(gl.SliceLayout(1, PRODUCT.value))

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

    for tile in range(tiles):
        stage = tile % STAGES
        products = _products(queries, ring, tile)
        scores = (products * scale + ring.bias.index(stage).load(BY_KEY)[:, None]).T
        weights, new_peak = weigh(scores, peak, row, first + tile * 64, member, share, CONFIG)
        shared_weights.store(weights.to(CONFIG.operand))
        decay = gl.exp2(peak - new_peak)
        peak, totals = new_peak, totals * decay[:, None] + weights
        decay = gl.convert_layout(decay, BY_QUERY, assert_trivial=True)[None, :]
        lower, upper = lower * decay, upper * decay
        hopper.fence_async_shared()
        barrier()

        upper = _add_values(upper, ring.upper.index(stage), shared_weights)
        lower = _add_values(lower, ring.lower.index(stage), shared_weights)
        upper = hopper.warpgroup_mma_wait(1, deps=[upper])
        signal(ring.upper_emptied.index(stage))
        lower = hopper.warpgroup_mma_wait(0, deps=[lower])
        signal(ring.lower_emptied.index(stage))

    BY_STORED_QUERY: gl.constexpr = gl.SliceLayout(1, STORED)
    peak, total = (
        gl.convert_layout(peak, BY_STORED_QUERY),
        gl.convert_layout(gl.sum(totals, 1), BY_STORED_QUERY),
    )
    halves = (lower, upper)
    for i in gl.static_range(2):
        sums = (gl.convert_layout(halves[i].T, STORED), peak, total)
        dim = i * 256 + axes(16, 256, STORED)[1]
        finish(call, share, sums, gl.arange(0, 16, BY_STORED_QUERY), dim, CONFIG)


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
