"""On Hopper, one consumer's 64 queries against a run of tiles in the ring.

`sums` are the weighted values, each query's peak, and its total weight in four shares: the four
lanes that hold a query's scores add theirs up only at the end.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from mqa_kernels.attention.device_code.hopper_ring import await_filled, signal, stage_of
from mqa_kernels.attention.device_code.scores import HEADROOM, inner_tiles
from mqa_kernels.softmax.device_code.online import LN_2, LOG2_E, NO_PEAK, tanh

USUAL_SOFTCAP = gl.constexpr(64.0)
"""Up to this, cancellation in the quick formula moves a score by less than 1e-4."""
SHARES = gl.constexpr(
    gl.DistributedLinearLayout(
        [[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4]
    )
)


@gluon.jit
def sum_tiles(
    ring: gl.tuple,
    turn: gl.tensor,
    tiles: gl.tuple,
    queries: gl.shared_memory_descriptor,
    weighing: gl.tuple,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """`tiles` is the first, which has this turn, and the stop. Each is released when done."""
    sums = (
        gl.full([64, LAYOUT.head_dim], 0, gl.float32, CONFIG.layouts.output),
        gl.full([64], NO_PEAK, gl.float32, gl.SliceLayout(1, CONFIG.layouts.scores)),
        gl.full([64, 4], 0, gl.float32, SHARES),
    )
    if not CONFIG.layouts.overlaps:
        sums = _sum_in_sequence(sums, ring, turn, tiles, queries, weighing, LAYOUT, CONFIG)
    elif tiles[0] < tiles[1]:
        sums = _sum_overlapped(sums, ring, turn, tiles, queries, weighing, LAYOUT, CONFIG)
    return sums


@gluon.jit
def _sum_in_sequence(
    sums: gl.tuple,
    ring: gl.tuple,
    turn: gl.tensor,
    tiles: gl.tuple,
    queries: gl.shared_memory_descriptor,
    weighing: gl.tuple,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    weighted, peak, totals = sums
    for tile in range(tiles[0], tiles[1]):
        await_filled(ring, turn)
        products = hopper.warpgroup_mma_wait(0, deps=[_start_scoring(queries, ring, turn, CONFIG)])
        weights, decay, peak, totals = _weigh(products, peak, totals, tile, weighing, CONFIG)
        adding = _start_adding(weighted * decay, _as_operand(weights, CONFIG), ring, turn, LAYOUT)
        weighted = hopper.warpgroup_mma_wait(0, deps=[adding])
        signal(ring.emptied, turn)
        turn += 1
    return weighted, peak, totals


@gluon.jit
def _sum_overlapped(
    sums: gl.tuple,
    ring: gl.tuple,
    turn: gl.tensor,
    tiles: gl.tuple,
    queries: gl.shared_memory_descriptor,
    weighing: gl.tuple,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Each step scores one tile, and adds the values of the tile before. It holds three stages."""
    weighted, peak, totals = sums
    first, stop = tiles
    await_filled(ring, turn)
    products = hopper.warpgroup_mma_wait(0, deps=[_start_scoring(queries, ring, turn, CONFIG)])
    weights, decay, peak, totals = _weigh(products, peak, totals, first, weighing, CONFIG)
    operand = _as_operand(weights, CONFIG)
    await_filled(ring, turn + 1, first + 1 < stop)
    for tile in range(first + 1, stop):
        scoring = _start_scoring(queries, ring, turn + 1, CONFIG)
        adding = _start_adding(weighted, operand, ring, turn, LAYOUT)
        products = hopper.warpgroup_mma_wait(1, deps=[scoring])
        weights, decay, peak, totals = _weigh(products, peak, totals, tile, weighing, CONFIG)
        # Without a branch here, the assembler would move the next wait above the softmax.
        await_filled(ring, turn + 2, tile + 1 < stop)
        weighted = hopper.warpgroup_mma_wait(0, deps=[adding])
        signal(ring.emptied, turn)
        weighted, operand = weighted * decay, _as_operand(weights, CONFIG)
        turn += 1
    adding = _start_adding(weighted, operand, ring, turn, LAYOUT)
    weighted = hopper.warpgroup_mma_wait(0, deps=[adding])
    signal(ring.emptied, turn)
    return weighted, peak, totals


@gluon.jit
def _start_scoring(
    queries: gl.shared_memory_descriptor, ring: gl.tuple, turn: gl.tensor, CONFIG: gl.constexpr
) -> gl.tensor:
    # The readers fence, so that the loader need not wait for its copies.
    hopper.fence_async_shared()
    keys = stage_of(ring.k, turn).permute((1, 0))
    unset = gl.full([64, CONFIG.tile], 0, gl.float32, CONFIG.layouts.scores)
    return hopper.warpgroup_mma(queries, keys, unset, use_acc=False, is_async=True)


@gluon.jit
def _start_adding(
    weighted: gl.tensor, weights: gl.tensor, ring: gl.tuple, turn: gl.tensor, LAYOUT: gl.constexpr
) -> gl.tensor:
    stored = stage_of(ring.v, turn)
    values = stored if LAYOUT.order == "plain" else stored.permute((1, 0))
    return hopper.warpgroup_mma(weights, values, weighted, is_async=True)


@gluon.jit
def _weigh(
    products: gl.tensor,
    peak: gl.tensor,
    totals: gl.tensor,
    tile: gl.tensor,
    weighing: gl.tuple,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """A tile's weights, the factor by which the earlier sums decay, and the new peak and totals.

    Scales are positive here, so the peak can be found first. Scaling a score and subtracting the
    peak are then one instruction.
    """
    view, rows, scoring = weighing
    scale, slopes, ends, softcap = view
    first, first_new, window = tile * CONFIG.tile, rows[3], rows[4]
    key = gl.arange(0, CONFIG.tile, gl.SliceLayout(0, CONFIG.layouts.scores))
    if scoring.softcap is not None:
        products, scale = _capped(products, scale, softcap), gl.full_like(scale, 1)
    if scoring.alibi_slopes is not None:
        bias = slopes[:, None] * (first - first_new + key)[None, :]
        products, scale = products * scale[:, None] + bias, gl.full_like(scale, 1)

    inner_first, inner_stop = inner_tiles(rows, CONFIG.tile)
    if tile >= inner_stop:
        products = gl.where(_is_before(key, ends - first), products, -float("inf"))
    if tile < inner_first:
        products = gl.where(_is_before(key, ends - first - window), -float("inf"), products)

    new_peak = gl.maximum(peak, gl.max(products, axis=1) * scale - HEADROOM)
    weights = gl.exp2(products * scale[:, None] - new_peak[:, None])
    decay = gl.exp2(peak - new_peak)
    shares = gl.sum(gl.sum(weights.reshape(64, CONFIG.tile // 8, 4, 2), 3), 1)
    totals *= by_query(decay, SHARES)[:, None]
    totals += gl.convert_layout(shares, SHARES, assert_trivial=True)
    return weights, by_query(decay, CONFIG.layouts.output)[:, None], new_peak, totals


@gluon.jit
def _capped(products: gl.tensor, scale: gl.tensor, softcap: gl.tensor) -> gl.tensor:
    """The scores, in base 2. Under a usual softcap, they need none of `tanh`'s care near 0."""
    limit, steepness = softcap * LOG2_E, (scale / softcap)[:, None]
    if gl.abs(softcap) <= USUAL_SOFTCAP:
        root = gl.rsqrt(gl.exp2(products * (2 * steepness)) + 1)
        scores = limit - (2 * limit) * root * root
    else:
        scores = limit * tanh(products * (LN_2 * steepness))
    return scores


@gluon.jit
def _is_before(key: gl.tensor, bounds: gl.tensor) -> gl.tensor:
    """`key < bounds`. Only bits 1 and 2 of a key vary by lane, so the left side is constant."""
    return (key & ~6)[None, :] < bounds[:, None] - (key & 6)[None, :]


@gluon.jit
def _as_operand(weights: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, CONFIG.layouts.output, 2)
    return gl.convert_layout(weights.to(CONFIG.operand), OPERAND, assert_trivial=True)


@gluon.jit
def by_query(vector: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """A number for each query, to go with a matrix that holds its queries in the same lanes."""
    return gl.convert_layout(vector, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
