"""The logits on Hopper: one warpgroup scores up to four rows against each tile of keys.

This sets a group up. `hopper_loops` goes over the tiles, and `hopper_outliers` corrects FP4.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from mqa_kernels.indexer.device_code.hopper_heads import score_axes
from mqa_kernels.indexer.device_code.hopper_int8 import has_outlier
from mqa_kernels.indexer.device_code.hopper_loops import score_in_turn, score_overlapped
from mqa_kernels.indexer.device_code.hopper_outliers import rescore
from mqa_kernels.indexer.device_code.hopper_queries import load_part, share_part
from mqa_kernels.indexer.device_code.hopper_ring import fetch, find_tiles, new_ring
from mqa_kernels.planning.device_code.lines import load_row


@gluon.jit
def indices(COUNT: gl.constexpr) -> gl.tensor:
    """For `decode_logits_kernel`."""
    return gl.arange(0, COUNT, gl.BlockedLayout([max(1, COUNT // 128)], [32], [4], [0]))


@gluon.jit
def score_group(
    work: gl.tuple,
    tensors: gl.tuple,
    q_scales: gl.tensor,
    ROWS: gl.constexpr,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    _, _, _, first_tile, stop_tile = work
    TILES: gl.constexpr = 1 if ROWS == 4 else 2
    SLOTS: gl.constexpr = CONFIG.stages
    if first_tile < stop_tile:
        # Every load starts before any is waited for.
        found: gl.tuple = ()
        for slot in gl.static_range(0, SLOTS, TILES):
            found += (find_tiles(work, first_tile + slot, TILES, LAYOUT),)
        loaded: gl.tuple = ()
        for i in gl.static_range(2 // TILES):
            loaded += (load_part(work, tensors, q_scales, i, ROWS, LAYOUT, CONFIG),)
        outputs = _outputs(work, tensors, ROWS, CONFIG)
        ring = new_ring(tensors[4], tensors[5], LAYOUT, CONFIG)
        for step in gl.static_range(len(found) - 1):
            fetch(ring, step * TILES, found[step], LAYOUT, CONFIG)
        parts: gl.tuple = ()
        for i in gl.static_range(len(loaded)):
            parts += (share_part(loaded[i], LAYOUT),)
        hopper.fence_async_shared()
        has_outlier_row = False
        if LAYOUT.fp4:
            for i in gl.static_range(len(loaded)):
                has_outlier_row |= has_outlier(loaded[i][1])

        ahead = found[len(found) - 1]
        if CONFIG.overlaps:
            score_overlapped(work, ring, ahead, parts, outputs, ROWS, LAYOUT, CONFIG)
        else:
            marks = score_in_turn(work, ring, ahead, parts, outputs, ROWS, LAYOUT, CONFIG)
            if LAYOUT.fp4:
                marks = gl.where(has_outlier_row, -1, marks)
                if marks != 0:
                    rescore(work, tensors, q_scales, marks, LAYOUT, CONFIG)


@gluon.jit
def _outputs(
    work: gl.tuple, tensors: gl.tuple, ROWS: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """Each score's address in tile 0, and the range of a tile's first key for which it is kept."""
    first_row, row_count, _, _, stop_tile = work
    logits, logits_stride, _, _, _, _, rows = tensors
    key, member = score_axes(ROWS, CONFIG)
    row = load_row(rows, first_row + member, member < row_count)
    out = logits + (first_row + member) * logits_stride + (key - row.origin)
    # A step's second tile may be past the work.
    length = gl.maximum(gl.minimum(row.end, stop_tile * 64) - row.start, 0)
    return out, row.start - key, length.to(gl.uint32)
