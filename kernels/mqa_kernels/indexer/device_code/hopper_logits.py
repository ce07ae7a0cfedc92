"""Prefill logits on Hopper: two rows to a warp group, against keys that the copy engine brings.

Four warp groups share a multiprocessor, so that one multiplies while the others sum their heads.
The instructions and the order of the sums are those of the Triton kernel, and so is every bit.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from mqa_kernels.device_code.architectures import Layout
from mqa_kernels.device_code.gluon_paging import axes
from mqa_kernels.indexer.device_code.logits import weigh_heads
from mqa_kernels.indexer.device_code.operands import load_codes, load_weights

# Both were renamed after Triton 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
copy_async = getattr(tma, "async_load", tma.async_copy_global_to_shared)

SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 8))


@gluon.jit
def score_group(
    work: gl.tuple,
    tensors: gl.tuple,
    q_scales: gl.tensor,
    ROWS: gl.constexpr,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    first_row, row_count, _, first_tile, stop_tile = work
    keys, scales = tensors[4], tensors[5]
    RUN: gl.constexpr = CONFIG.layouts[0]
    STAGES: gl.constexpr = CONFIG.stages
    steps = gl.cdiv(stop_tile - first_tile, RUN)
    if steps > 0:
        ring = gl.allocate_shared_memory(keys.dtype, [STAGES * RUN, CONFIG.tile, 128], SHARED)
        arrivals = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
        for i in gl.static_range(STAGES):
            mbarrier.init(arrivals.index(i), count=1)
        rows = _load_rows(tensors, q_scales, (first_row, row_count), ROWS, LAYOUT, CONFIG)
        hopper.fence_async_shared()
        for i in gl.static_range(STAGES):
            _fetch(
                ring, arrivals, i, i < steps, keys, _places(work, i, RUN, LAYOUT, CONFIG), CONFIG
            )
        key_scales = _load_scales(scales, _places(work, 0, RUN, LAYOUT, CONFIG), LAYOUT, CONFIG)
        following = _places(work, 1, RUN, LAYOUT, CONFIG)

        for step in range(steps):
            stage = step % STAGES
            next_scales = _load_scales(scales, following, LAYOUT, CONFIG)
            following = _places(work, step + 2, RUN, LAYOUT, CONFIG)
            later = following if STAGES == 2 else _places(work, step + STAGES, RUN, LAYOUT, CONFIG)
            mbarrier.wait(arrivals.index(stage), step // STAGES % 2)
            for i in gl.static_range(RUN):
                dots = _multiply(ring.index(stage * RUN + i), rows)
                if i == RUN - 1:
                    _fetch(ring, arrivals, stage, step + STAGES < steps, keys, later, CONFIG)
                # Past the end the last tile is scored again, which spares the loop its branches.
                tile = gl.minimum(first_tile + step * RUN + i, stop_tile - 1)
                _store(dots, key_scales[i], tile, rows, CONFIG)
            key_scales = next_scales
        for i in gl.static_range(STAGES):
            mbarrier.invalidate(arrivals.index(i))


@gluon.jit
def _load_rows(
    tensors: gl.tuple,
    q_scales: gl.tensor,
    rows: gl.tuple,
    ROWS: gl.constexpr,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """The two rows of a product: their queries in shared memory, weights, outputs and ranges."""
    logits, logits_stride, q, weights, _, _, bounds = tensors
    first_row, row_count = rows
    WIDTH: gl.constexpr = ROWS * CONFIG.padded_heads
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, ROWS // 2], [16, 2 * CONFIG.padded_heads, 32]
    )
    index, column = axes(WIDTH, 128, gl.BlockedLayout([1, 16], [4, 8], [gl.num_warps(), 1], [1, 0]))
    codes = load_codes(q, rows, index, column, CONFIG)
    queries = gl.allocate_shared_memory(codes.dtype, codes.shape, SHARED, codes)
    index = gl.arange(0, WIDTH, gl.SliceLayout(0, PRODUCT))
    head_weights = load_weights(weights, q_scales, rows, index, LAYOUT, CONFIG)

    key, member = _own_score()
    starts = gl.load(bounds + 2 * (first_row + member), member < row_count, other=0)
    ends = gl.load(bounds + 2 * (first_row + member) + 1, member < row_count, other=0)
    out = logits + (first_row + member) * logits_stride + key
    return queries, head_weights, out, starts - key, ends - key


@gluon.jit
def _own_score() -> tuple[gl.tensor, gl.tensor]:
    """The key of the tile, and the row of the pair, whose score each lane stores."""
    quad, lane = axes(8 * gl.num_warps(), 4, _quads(gl.num_warps()))
    return quad // 8 % 4 * 16 + quad % 8 + lane // 2 * 8, quad // 32 * 2 + lane % 2


@gluon.constexpr_function
def _quads(warps: int) -> Layout:
    """Four lanes share the sums of two keys and two rows, and store one apiece."""
    return gl.BlockedLayout([1, 1], [8, 4], [warps, 1], [1, 0])


@gluon.jit
def _places(
    work: gl.tuple, step: gl.tensor, RUN: gl.constexpr, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """The block of each tile in a step, and its first token there."""
    _, _, table, first_tile, stop_tile = work
    TILES: gl.constexpr = LAYOUT.block_size // CONFIG.tile
    places: gl.tuple = ()
    for i in gl.static_range(RUN):
        tile = gl.minimum(first_tile + step * RUN + i, stop_tile - 1)
        places += ((gl.load(table + tile // TILES), tile % TILES * CONFIG.tile),)
    return places


@gluon.jit
def _fetch(
    ring: gl.shared_memory_descriptor,
    arrivals: gl.shared_memory_descriptor,
    stage: gl.tensor,
    wanted: gl.tensor,
    keys: tma.tensor_descriptor,
    places: gl.tuple,
    CONFIG: gl.constexpr,
) -> None:
    """Asks for a step's tiles, once every warp is done with the stage."""
    barrier()
    arrival = arrivals.index(stage)
    mbarrier.expect(arrival, len(places) * CONFIG.tile * 128, wanted)
    for i in gl.static_range(len(places)):
        block, first = places[i]
        line = block * (CONFIG.value_stride // 128) + first
        copy_async(keys, [line, 0], arrival, ring.index(stage * len(places) + i), wanted)


@gluon.jit
def _load_scales(
    scales: gl.tensor, places: gl.tuple, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    loaded: gl.tuple = ()
    for i in gl.static_range(len(places)):
        block, first = places[i]
        start = scales + block.to(gl.int64) * CONFIG.scale_stride + first
        loaded += (gl.load(start + _own_score()[0]),)
    return loaded


@gluon.jit
def _multiply(keys: gl.shared_memory_descriptor, pair: gl.tuple) -> gl.tensor:
    queries, head_weights = pair[0], pair[1]
    unset = gl.full(
        [keys.shape[0], queries.shape[0]], 0.0, gl.float32, head_weights.type.layout.parent
    )
    return hopper.warpgroup_mma(keys, queries.permute((1, 0)), unset, use_acc=False)


@gluon.jit
def _store(
    dots: gl.tensor, key_scales: gl.tensor, tile: gl.tensor, pair: gl.tuple, CONFIG: gl.constexpr
) -> None:
    _, head_weights, out, starts, ends = pair
    PAIRS: gl.constexpr = gl.num_warps() // 4
    if CONFIG.layouts[1]:
        terms = gl.maximum(dots, 0.0, tl.PropagateNan.ALL) * head_weights[None, :]
    else:
        terms = weigh_heads(dots, head_weights)
    terms = terms.reshape(CONFIG.tile, 2 * PAIRS, CONFIG.padded_heads)
    # From warp, half of its keys, quad, pair, row. A change of layout would use shared memory.
    sums = (
        gl.sum(terms, axis=2)
        .reshape(4, 2, 8, PAIRS, 2)
        .permute(3, 0, 2, 1, 4)
        .reshape(32 * PAIRS, 2, 2)
    )
    lane = axes(32 * PAIRS, 4, _quads(gl.num_warps()))[1]
    first_row, second_row = gl.split(sums)
    scores = gl.where(lane % 2 == 0, _own_key(first_row, lane), _own_key(second_row, lane))
    first = tile * CONFIG.tile
    gl.store(
        out + first,
        scores * (key_scales if CONFIG.layouts[1] else 0.5 * key_scales),
        (first >= starts) & (first < ends),
    )


@gluon.jit
def _own_key(sums: gl.tensor, lane: gl.tensor) -> gl.tensor:
    low, high = gl.split(sums)
    low = gl.convert_layout(low, gl.SliceLayout(1, lane.type.layout), assert_trivial=True)
    high = gl.convert_layout(high, gl.SliceLayout(1, lane.type.layout), assert_trivial=True)
    return gl.where(lane < 2, low[:, None], high[:, None])
