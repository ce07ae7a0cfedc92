"""Prefill logits on Hopper: two rows to a program, against keys that the copy engine brings.

Four programs share a multiprocessor, so that one multiplies while the others sum their heads. The
instructions and the order of the sums are those of the Triton kernel, and so is every bit.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mqa_kernels.device_code.gluon_paging import axes
from mqa_kernels.indexer.device_code.logits import weigh_heads
from mqa_kernels.indexer.device_code.operands import load_codes, load_weights
from mqa_kernels.planning.device_code.lines import load_row

# Both were renamed after Triton 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
copy_async = getattr(tma, "async_load", tma.async_copy_global_to_shared)

STAGES = gl.constexpr(2)
RUN = gl.constexpr(2)
"""Tiles in a stage. Its barriers cost the same for any number."""
SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 8))
PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
QUADS = gl.constexpr(gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0]))
"""`[32, 4]`. Four lanes share the sums of two keys and two rows, and store one apiece."""


def key_lines(values: torch.Tensor) -> TensorDescriptor:
    """A plain pool as the copy engine sees it: lines of 128 bytes, some of which hold scales."""
    lines = ((len(values) - 1) * values.stride(0) + values.shape[1]) // 128
    return TensorDescriptor(values, [lines, 128], [128, 1], [64, 128], SHARED.value)


@gluon.jit
def score_group(
    work: gl.tuple,
    tensors: gl.tuple,
    q_scales: gl.tensor,
    ROWS: gl.constexpr,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    gl.static_assert(ROWS == 2 and CONFIG.padded_heads == 64 and CONFIG.tile == 64)
    first_row, row_count, _, first_tile, stop_tile = work
    keys, scales = tensors[4], tensors[5]
    steps = gl.cdiv(stop_tile - first_tile, RUN)
    if steps > 0:
        ring = gl.allocate_shared_memory(keys.dtype, [STAGES * RUN, 64, 128], SHARED)
        arrivals = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
        for i in gl.static_range(STAGES):
            mbarrier.init(arrivals.index(i), count=1)
        queries, outputs = _load_rows(tensors, q_scales, (first_row, row_count), LAYOUT, CONFIG)
        hopper.fence_async_shared()
        for i in gl.static_range(STAGES):
            _fetch(ring, arrivals, i, i < steps, keys, _places(work, i, LAYOUT), CONFIG)
        key_scales = _load_scales(scales, _places(work, 0, LAYOUT), CONFIG)
        places = _places(work, 1, LAYOUT)

        unset = gl.full([64, 128], 0.0, gl.float32, PRODUCT)
        for step in range(steps):
            stage = step % STAGES
            next_scales = _load_scales(scales, places, CONFIG)
            places = _places(work, step + STAGES, LAYOUT)
            mbarrier.wait(arrivals.index(stage), step // STAGES % 2)
            for i in gl.static_range(RUN):
                tile = ring.index(stage * RUN + i)
                dots = hopper.warpgroup_mma(tile, queries.permute((1, 0)), unset, use_acc=False)
                if i == RUN - 1:
                    _fetch(ring, arrivals, stage, step + STAGES < steps, keys, places, CONFIG)
                _store(dots, key_scales[i], _tile(work, step, i), outputs)
            key_scales = next_scales
        for i in gl.static_range(STAGES):
            mbarrier.invalidate(arrivals.index(i))


@gluon.jit
def _load_rows(
    tensors: gl.tuple,
    q_scales: gl.tensor,
    rows: gl.tuple,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> tuple[gl.shared_memory_descriptor, gl.tuple]:
    """Both rows' queries, and their weights, outputs and ranges."""
    logits, logits_stride, q, weights, _, _, lines = tensors
    first_row, row_count = rows
    index, column = axes(128, 128, gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
    codes = load_codes(q, rows, index, column, CONFIG)
    queries = gl.allocate_shared_memory(codes.dtype, codes.shape, SHARED, codes)
    index = gl.arange(0, 128, gl.SliceLayout(0, PRODUCT))
    head_weights = load_weights(weights, q_scales, rows, index, LAYOUT, CONFIG)

    key, member = _own_score()
    row = load_row(lines, first_row + member, member < row_count)
    out = logits + (first_row + member) * logits_stride + (key - row.origin)
    return queries, (head_weights, out, row.start - key, row.end - key)


@gluon.jit
def _tile(work: gl.tuple, step: gl.tensor, PLACE: gl.constexpr) -> gl.tensor:
    """Past the end the last tile is scored again, which spares the loop its branches."""
    _, _, _, first_tile, stop_tile = work
    return gl.minimum(first_tile + step * RUN + PLACE, stop_tile - 1)


@gluon.jit
def _places(work: gl.tuple, step: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """The block of each tile in a step, and its first token there."""
    TILES: gl.constexpr = LAYOUT.block_size // 64
    places: gl.tuple = ()
    for i in gl.static_range(RUN):
        table, tile = work[2], _tile(work, step, i)
        places += ((gl.load(table + tile // TILES), tile % TILES * 64),)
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
    mbarrier.expect(arrival, RUN * 64 * 128, wanted)
    for i in gl.static_range(RUN):
        block, first = places[i]
        line = block * (CONFIG.value_stride // 128) + first
        copy_async(keys, [line, 0], arrival, ring.index(stage * RUN + i), wanted)


@gluon.jit
def _load_scales(scales: gl.tensor, places: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    loaded: gl.tuple = ()
    for i in gl.static_range(RUN):
        block, first = places[i]
        tile_scales = scales + block.to(gl.int64) * CONFIG.scale_stride + first
        loaded += (gl.load(tile_scales + _own_score()[0]),)
    return loaded


@gluon.jit
def _store(dots: gl.tensor, key_scales: gl.tensor, tile: gl.tensor, outputs: gl.tuple) -> None:
    head_weights, out, starts, ends = outputs
    sums = gl.sum(weigh_heads(dots, head_weights).reshape(64, 2, 64), axis=2)
    # From warp, half of its keys, quad, row. A change of layout would pass through shared memory.
    even, odd = gl.split(sums.reshape(4, 2, 8, 2).permute(0, 2, 1, 3).reshape(32, 2, 2))
    scores = gl.where(_own_score()[1] == 0, _own_key(even), _own_key(odd))
    first = tile * 64
    gl.store(out + first, scores * (0.5 * key_scales), (first >= starts) & (first < ends))


@gluon.jit
def _own_score() -> tuple[gl.tensor, gl.tensor]:
    """The key of the tile, and the row of the two, whose score each lane stores."""
    quad, lane = axes(32, 4, QUADS)
    return quad // 8 * 16 + quad % 8 + lane // 2 * 8, lane % 2


@gluon.jit
def _own_key(sums: gl.tensor) -> gl.tensor:
    low, high = gl.split(sums)
    low = gl.convert_layout(low, gl.SliceLayout(1, QUADS), assert_trivial=True)
    high = gl.convert_layout(high, gl.SliceLayout(1, QUADS), assert_trivial=True)
    return gl.where(axes(32, 4, QUADS)[1] < 2, low[:, None], high[:, None])
