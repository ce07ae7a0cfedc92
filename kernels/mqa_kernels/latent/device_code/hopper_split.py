"""One program's work on Hopper: 64 queries, and three warpgroups with a job each.

One loads and converts the keys. One scores them, and sums the left half of the values. The third
is handed the weights, and sums the right half: no warpgroup has registers for all 512 columns.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mqa_kernels.device_code.gluon_paging import axes
from mqa_kernels.latent.device_code.hopper_ring import (
    COPIED,
    OPERAND,
    STAGES,
    VECTOR,
    await_tile,
    barrier,
    fill_ring,
    new_barriers,
    new_ring,
    signal,
)
from mqa_kernels.latent.device_code.scores import (
    finish,
    load_queries,
    place_queries,
    score_scale,
    weigh,
)
from mqa_kernels.softmax.device_code.online import NO_PEAK

SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
HALF = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
BY_QUERY = gl.constexpr(gl.SliceLayout(1, HALF.value))

RIGHT_REGISTERS = gl.constexpr(160)
LOADER_REGISTERS = gl.constexpr(144)
"""The three share 504, and the one that scores gets the rest.

With under 160 for the right half, the assembler waits for every `wgmma` in the program singly.
"""


class Handover(NamedTuple):
    """From the warpgroup that scores to the one that sums the right half."""

    weights: Any
    decay: Any
    peak: Any
    total: Any
    ready: Any
    """Two barriers: one for each tile's weights and decay, and one for the last peak and total."""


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
        new_barriers(2, 1),
    )
    tiles = keys.tiles
    if EXTRA_SOURCE is not None:
        tiles += extra_keys.tiles
    gl.warp_specialize(
        [
            (_score_and_sum_left, (call, share, ring, handover, keys.first, tiles, CONFIG)),
            (_sum_right, (call, share, ring, handover, tiles, CONFIG)),
            (fill_ring, (ring, keys, extra_keys, SOURCE, EXTRA_SOURCE, CONFIG)),
        ],
        [4, 4],
        [RIGHT_REGISTERS, LOADER_REGISTERS],
    )


@gluon.jit
def _score_and_sum_left(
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
    queries, scale = _share_queries(call, share, CONFIG), score_scale(call)
    row = place_queries(gl.arange(0, 64, BY_SCORED_QUERY), share, CONFIG)[0]
    weighted = gl.full([64, 256], 0, gl.float32, HALF)
    peak = gl.full([64], NO_PEAK, gl.float32, BY_SCORED_QUERY)
    total = gl.full([64], 0, gl.float32, BY_SCORED_QUERY)

    for tile in range(tiles):
        stage = tile % STAGES
        await_tile(ring.filled, tile)
        hopper.fence_async_shared()
        products = _products(queries, ring, stage)
        bias = ring.bias.index(stage).load(BY_KEY)[None, :]
        scores, member = products * scale + bias, gl.arange(0, 64, BY_KEY)
        weights, new_peak = weigh(scores, peak, row, first + tile * 64, member, share, CONFIG)
        decay = gl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + gl.sum(weights, axis=1)

        # Once the tile before is done with, so are its weights.
        await_tile(ring.emptied, tile - 1)
        weights = weights.to(CONFIG.operand)
        handover.weights.store(weights)
        handover.decay.store(decay)
        signal(handover.ready.index(0))

        left = gl.convert_layout(weights, gl.DotOperandLayout(0, HALF, 2), assert_trivial=True)
        weighted = _add_half(weighted, left, _by_query(decay), ring, stage, 0)

    handover.peak.store(peak)
    handover.total.store(total)
    signal(handover.ready.index(1))
    _finish_half(call, share, (weighted, _by_query(peak), _by_query(total)), 0, CONFIG)


@gluon.jit
def _sum_right(
    call: gl.tuple,
    share: gl.tuple,
    ring: gl.tuple,
    handover: gl.tuple,
    tiles: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    weighted = gl.full([64, 256], 0, gl.float32, HALF)
    for tile in range(tiles):
        await_tile(ring.filled, tile)
        mbarrier.wait(handover.ready.index(0), tile % 2)
        hopper.fence_async_shared()
        decay = handover.decay.load(BY_QUERY)
        weighted = _add_half(weighted, handover.weights, decay, ring, tile % STAGES, 256)
    mbarrier.wait(handover.ready.index(1), 0)
    sums = (weighted, handover.peak.load(BY_QUERY), handover.total.load(BY_QUERY))
    _finish_half(call, share, sums, 256, CONFIG)


@gluon.jit
def _share_queries(call: gl.tuple, share: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    """The latent part, and any RoPE part, in shared memory."""
    query, dim = axes(64, 256, COPIED)
    queries: gl.tuple = (gl.allocate_shared_memory(CONFIG.operand, [64, 512], OPERAND),)
    for i in gl.static_range(2):
        half = load_queries(call, share, query, i * 256 + dim, CONFIG)
        queries[0].slice(i * 256, 256, dim=1).store(half)
    if CONFIG.head_dim > 512:
        rope = load_queries(call, share, query, 512 + axes(64, 64, COPIED)[1], CONFIG)
        queries += (gl.allocate_shared_memory(CONFIG.operand, [64, 64], OPERAND, rope),)
    hopper.fence_async_shared()
    barrier()
    return queries


@gluon.jit
def _products(queries: gl.tuple, ring: gl.tuple, stage: gl.tensor) -> gl.tensor:
    latent, unset = (
        ring.latent.index(stage).permute((1, 0)),
        gl.full([64, 64], 0, gl.float32, SCORES),
    )
    products = hopper.warpgroup_mma(queries[0], latent, unset, use_acc=False, is_async=True)
    if len(queries) > 1:
        rope = ring.rope.index(stage).permute((1, 0))
        products = hopper.warpgroup_mma(queries[1], rope, products, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=[products])


@gluon.jit
def _add_half(
    weighted: gl.tensor,
    weights: gl.tensor,
    decay: gl.tensor,
    ring: gl.tuple,
    stage: gl.tensor,
    FIRST: gl.constexpr,
) -> gl.tensor:
    """Adds a tile's values from column `FIRST` on, and lets go of the tile."""
    values = ring.latent.index(stage).slice(FIRST, 256, dim=1)
    weighted = hopper.warpgroup_mma(weights, values, weighted * decay[:, None])
    signal(ring.emptied.index(stage))
    return weighted


@gluon.jit
def _finish_half(
    call: gl.tuple, share: gl.tuple, sums: gl.tuple, FIRST: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    finish(call, share, sums, gl.arange(0, 64, BY_QUERY), FIRST + axes(64, 256, HALF)[1], CONFIG)


@gluon.jit
def _by_query(vector: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, BY_QUERY, assert_trivial=True)
