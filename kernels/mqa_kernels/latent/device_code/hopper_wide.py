"""One program's work on Hopper with 64 queries: three warpgroups with a job each.

One loads and converts the keys. One scores them, and sums the upper half of the values. The third
is handed the weights, and sums the lower half: no warpgroup has registers for all 512 columns.
It does so a tile late, so that the tensor cores have work while the next weights are computed.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mqa_kernels.device_code.gluon_paging import axes
from mqa_kernels.latent.device_code.hopper_loader import fill_ring
from mqa_kernels.latent.device_code.hopper_ring import (
    OPERAND,
    STAGES,
    VECTOR,
    await_tile,
    new_barriers,
    new_ring,
    share_queries,
    signal,
)
from mqa_kernels.latent.device_code.scores import (
    finish_whole,
    hide_unseen,
    place_queries,
    score_scale,
    store_partial,
    weigh,
)
from mqa_kernels.softmax.device_code.online import NO_PEAK

SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
HALF = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
BY_QUERY = gl.constexpr(gl.SliceLayout(1, HALF.value))
FOURS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0], [0, 16], [0, 32], [0, 64], [0, 128]],
        lane_bases=[[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 256],
    )
)
"""`HALF` after one shuffle. With four neighbours to a lane, 16-bit stores fill whole sectors."""

LOWER_REGISTERS = gl.constexpr(160)
LOADER_REGISTERS = gl.constexpr(144)
"""The three share 504, and the one that scores gets the rest.

With under 160 for the lower half, the assembler waits for every `wgmma` in the program singly.
"""


class Handover(NamedTuple):
    """From the warpgroup that scores to the one that sums the lower half."""

    weights: Any
    decay: Any
    peak: Any
    total: Any
    weighed: Any
    """A barrier with a phase for each tile's weights and decay."""
    scored: Any
    """A barrier with a phase for each tile's products, and a last one for the peak and total."""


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
    gl.static_assert(CONFIG.queries == 64 and CONFIG.tile == 64)
    ring = new_ring(CONFIG)
    handover = Handover(
        gl.allocate_shared_memory(CONFIG.operand, [64, 64], OPERAND),
        gl.allocate_shared_memory(gl.float32, [64], VECTOR),
        gl.allocate_shared_memory(gl.float32, [64], VECTOR),
        gl.allocate_shared_memory(gl.float32, [64], VECTOR),
        new_barriers(1).index(0),
        new_barriers(1).index(0),
    )
    tiles = keys.tiles
    if EXTRA_SOURCE is not None:
        tiles += extra_keys.tiles
    gl.warp_specialize(
        [
            (_score_and_sum_upper, (call, share, ring, handover, keys.first, tiles, CONFIG)),
            (_sum_lower, (call, share, ring, handover, tiles, CONFIG)),
            (fill_ring, (ring, keys, extra_keys, SOURCE, EXTRA_SOURCE, CONFIG)),
        ],
        [4, 4],
        [LOWER_REGISTERS, LOADER_REGISTERS],
    )


@gluon.jit
def _score_and_sum_upper(
    call: gl.tuple,
    share: gl.tuple,
    ring: gl.tuple,
    handover: gl.tuple,
    first: gl.tensor,
    tiles: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    BY_SCORED_QUERY: gl.constexpr = gl.SliceLayout(1, SCORES)
    BY_KEY: gl.constexpr = gl.SliceLayout(0, SCORES)
    scale, queries = score_scale(call), share_queries(call, share, CONFIG)
    row = place_queries(gl.arange(0, 64, BY_SCORED_QUERY), share, CONFIG)[0]
    weighted = gl.full([64, 256], 0, gl.float32, HALF)
    peak = gl.full([64], NO_PEAK, gl.float32, BY_SCORED_QUERY)
    total = gl.full([64], 0, gl.float32, BY_SCORED_QUERY)

    for tile in range(tiles):
        stage = tile % STAGES
        products = _products(queries, ring, handover, tile)
        bias = ring.bias.index(stage).load(BY_KEY)[None, :]
        scores, member = products * scale + bias, gl.arange(0, 64, BY_KEY)
        scores = hide_unseen(scores, row, first + tile * 64, member, share, CONFIG)
        weights, new_peak = weigh(scores, peak)
        decay, rounded = gl.exp2(peak - new_peak), weights.to(CONFIG.operand)
        adding = hopper.warpgroup_mma(
            gl.convert_layout(rounded, gl.DotOperandLayout(0, HALF, 2), assert_trivial=True),
            ring.upper.index(stage),
            weighted * _by_query(decay)[:, None],
            is_async=True,
        )
        peak, total = new_peak, total * decay + gl.sum(weights, axis=1)

        # Once the tile before is done with, so are its weights.
        await_tile(ring.lower_emptied, tile - 1)
        handover.weights.store(rounded)
        handover.decay.store(decay)
        signal(handover.weighed)
        weighted = hopper.warpgroup_mma_wait(0, deps=[adding])
        signal(ring.upper_emptied.index(stage))

    handover.peak.store(peak)
    handover.total.store(total)
    signal(handover.scored)
    _finish_half(call, share, (weighted, _by_query(peak), _by_query(total)), 256, CONFIG)


@gluon.jit
def _sum_lower(
    call: gl.tuple,
    share: gl.tuple,
    ring: gl.tuple,
    handover: gl.tuple,
    tiles: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    weighted = gl.full([64, 256], 0, gl.float32, HALF)
    for tile in range(tiles):
        stage = tile % STAGES
        mbarrier.wait(handover.weighed, tile % 2)
        hopper.fence_async_shared()
        weighted *= handover.decay.load(BY_QUERY)[:, None]
        mbarrier.wait(handover.scored, (tile + 1) % 2)
        weighted = hopper.warpgroup_mma(handover.weights, ring.lower.index(stage), weighted)
        signal(ring.lower_emptied.index(stage))
    mbarrier.wait(handover.scored, tiles % 2)
    sums = (weighted, handover.peak.load(BY_QUERY), handover.total.load(BY_QUERY))
    _finish_half(call, share, sums, 0, CONFIG)


@gluon.jit
def _products(queries: gl.tuple, ring: gl.tuple, handover: gl.tuple, tile: gl.tensor) -> gl.tensor:
    stage, unset = tile % STAGES, gl.full([64, 64], 0, gl.float32, SCORES)
    await_tile(ring.upper_filled, tile)
    hopper.fence_async_shared()
    keys = ring.upper.index(stage).permute((1, 0))
    products = hopper.warpgroup_mma(queries[1], keys, unset, use_acc=False, is_async=True)
    if len(queries) > 2:
        rope = ring.rope.index(stage).permute((1, 0))
        products = hopper.warpgroup_mma(queries[2], rope, products, is_async=True)
    await_tile(ring.lower_filled, tile)
    hopper.fence_async_shared()
    keys = ring.lower.index(stage).permute((1, 0))
    products = hopper.warpgroup_mma(queries[0], keys, products, is_async=True)
    mbarrier.arrive(handover.scored)
    return hopper.warpgroup_mma_wait(0, deps=[products])


@gluon.jit
def _finish_half(
    call: gl.tuple, share: gl.tuple, sums: gl.tuple, FIRST: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    query = gl.arange(0, 64, BY_QUERY)
    if share.splits == 1:
        output, starts, exists = finish_whole(call, share, sums, query, CONFIG)
        output = gl.convert_layout(output.to(starts.dtype.element_ty), FOURS)
        starts = gl.convert_layout(starts, gl.SliceLayout(1, FOURS), assert_trivial=True)
        exists = gl.convert_layout(exists, gl.SliceLayout(1, FOURS), assert_trivial=True)
        gl.store(starts[:, None] + FIRST + axes(64, 256, FOURS)[1], output, exists[:, None])
    else:
        store_partial(call, share, sums, query, FIRST + axes(64, 256, HALF)[1], CONFIG)


@gluon.jit
def _by_query(vector: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, BY_QUERY, assert_trivial=True)
