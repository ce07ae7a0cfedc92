"""Prefill on Hopper: one program to a multiprocessor, which takes tasks until none is left.

One warpgroup loads, and is already at the next task while the others finish theirs. Those are the
consumers. Each takes 64 of a task's queries at its own pace, so that one's products overlap
another's softmax.
"""

from functools import partial

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mqa_kernels.attention.device_code.hopper_loader import load_tasks
from mqa_kernels.attention.device_code.hopper_ring import (
    await_filled,
    barrier,
    describe_task,
    new_task_ring,
    new_tile_ring,
    signal,
    take_task,
)
from mqa_kernels.attention.device_code.hopper_tiles import by_query, sum_tiles
from mqa_kernels.attention.device_code.scores import (
    finish,
    load_queries,
    place_queries,
    score_scale,
    view_of,
)
from mqa_kernels.device_code.gluon_paging import axes
from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs

SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
LEAST_SCALE = gl.constexpr(2.0**-126)
"""Stands for a scale of 0, which would turn a masked score into NaN."""


@kernel
def reset_claims_kernel(claims: tl.tensor) -> None:
    wait_for_inputs(True)
    tl.store(claims, 0)


@partial(kernel, unaligned=["items"])
def prefill_kernel(
    q: tl.tensor,  # [rows, heads, head_dim]
    cache: tl.tuple,
    scoring: tl.tuple,
    result: tl.tuple,
    partials: tl.tuple,
    items: tl.tensor,  # int32 [items, Item]
    tables: tl.tensor,  # int32 [sequences, table_width]
    table_width: tl.int64,
    window: tl.int32,
    tasks: tl.int32,
    claims: tl.tensor,  # int32 [1], at 0. Not read if every task has a program.
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    CONSUMERS: gl.constexpr = CONFIG.layouts.consumers
    REGISTERS: gl.constexpr = CONFIG.layouts.consumer_registers
    rings = (new_task_ring(CONFIG), new_tile_ring(LAYOUT, CONFIG))
    queries = gl.allocate_shared_memory(CONFIG.operand, [CONSUMERS, 64, LAYOUT.head_dim], SWIZZLED)
    wait_for_inputs(False)
    work, call = (items, tasks, tables, table_width, window), (q, scoring, result, partials)
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consume, (rings, work, call, queries, 0, LAYOUT, CONFIG)),
                (_consume, (rings, work, call, queries, 1, LAYOUT, CONFIG)),
                (load_tasks, (rings, work, claims, q, cache, LAYOUT, CONFIG)),
            ],
            [4, 4],
            [REGISTERS, CONFIG.layouts.loader_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (rings, work, call, queries, 0, LAYOUT, CONFIG)),
                (_consume, (rings, work, call, queries, 1, LAYOUT, CONFIG)),
                (_consume, (rings, work, call, queries, 2, LAYOUT, CONFIG)),
                (load_tasks, (rings, work, claims, q, cache, LAYOUT, CONFIG)),
            ],
            [4, 4, 4],
            [REGISTERS, REGISTERS, CONFIG.layouts.loader_registers],
        )


@gluon.jit
def _consume(
    rings: gl.tuple,
    work: gl.tuple,
    call: gl.tuple,
    all_queries: gl.shared_memory_descriptor,
    CONSUMER: gl.constexpr,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    FIRST: gl.constexpr = CONSUMER * 64
    task_ring, ring = rings
    queries, task_turn, turn = all_queries.index(CONSUMER), gl.to_tensor(0), gl.to_tensor(0)
    rows, split = describe_task(work, take_task(task_ring, task_turn), LAYOUT)
    while rows[1] > 0:
        stop_turn = turn + split[3] - split[2]
        if rows[1] * CONFIG.group_size > FIRST:
            own_rows, tiles = _own_share(rows, split, FIRST, CONFIG)
            view = _stage_queries(queries, call, rows, split, FIRST, LAYOUT, CONFIG)
            turn = _pass_over(ring, turn, turn + tiles[0] - split[2])
            sums = sum_tiles(ring, turn, tiles, queries, (view, own_rows, call[1]), LAYOUT, CONFIG)
            turn += tiles[1] - tiles[0]
            _finish(sums, call, rows, split, FIRST, LAYOUT, CONFIG)
        turn = _pass_over(ring, turn, stop_turn)
        task_turn += 1
        rows, split = describe_task(work, take_task(task_ring, task_turn), LAYOUT)


@gluon.jit
def _own_share(
    rows: gl.tuple, split: gl.tuple, FIRST: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """The rows that have a consumer's queries, and the task's tiles of which those see any key."""
    first_row, row_count, first_end, first_new, window = rows
    BEFORE: gl.constexpr = FIRST // CONFIG.group_size
    count = gl.minimum(row_count, (FIRST + 63) // CONFIG.group_size + 1) - BEFORE
    first_end += BEFORE
    first = gl.maximum(first_end - window, 0) // CONFIG.tile
    first = gl.minimum(gl.maximum(first, split[2]), split[3])
    stop = gl.maximum(gl.minimum(gl.cdiv(first_end + count - 1, CONFIG.tile), split[3]), first)
    return (first_row + BEFORE, count, first_end, first_new, window), (first, stop)


@gluon.jit
def _pass_over(ring: gl.tuple, first_turn: gl.tensor, stop_turn: gl.tensor) -> gl.tensor:
    """Every consumer must release every tile, whether it needs it or not."""
    for turn in range(first_turn, stop_turn):
        await_filled(ring, turn)
        signal(ring.emptied, turn)
    return stop_turn


@gluon.jit
def _stage_queries(
    target: gl.shared_memory_descriptor,
    call: gl.tuple,
    rows: gl.tuple,
    split: gl.tuple,
    FIRST: gl.constexpr,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Puts the queries in shared memory, with the scale's sign. Returns their `view_of`."""
    LOADED: gl.constexpr = CONFIG.layouts.queries
    SCORES: gl.constexpr = CONFIG.layouts.scores
    q, scoring = call[0], call[1]
    places = _places(rows, split, FIRST, LOADED, LAYOUT, CONFIG)
    queries, factor = load_queries(q, places, axes(64, LAYOUT.head_dim, LOADED)[1], LAYOUT, CONFIG)
    target.store(queries * gl.where(score_scale(scoring) < 0, -1.0, 1.0).to(queries.dtype))
    barrier()
    places = _places(rows, split, FIRST, SCORES, LAYOUT, CONFIG)
    if CONFIG.operand == gl.bfloat16:  # The factor is 1, and need not pass through shared memory.
        factor = gl.full([64], 1, gl.float32, gl.SliceLayout(1, SCORES))
    else:
        factor = gl.convert_layout(factor, gl.SliceLayout(1, SCORES))
    scale, slopes, ends, softcap = view_of(factor, places, rows, scoring)
    return gl.maximum(gl.abs(scale), LEAST_SCALE, tl.PropagateNan.ALL), slopes, ends, softcap


@gluon.jit
def _finish(
    sums: gl.tuple,
    call: gl.tuple,
    rows: gl.tuple,
    split: gl.tuple,
    FIRST: gl.constexpr,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    STORED: gl.constexpr = CONFIG.layouts.stored
    weighted, peak, totals = sums
    total = by_query(gl.sum(totals, 1), STORED)
    sums = (gl.convert_layout(weighted, STORED), by_query(peak, STORED), total[:, None])
    places = _places(rows, split, FIRST, STORED, LAYOUT, CONFIG)
    dim = axes(64, LAYOUT.head_dim, STORED)[1]
    finish(sums, places, dim, split, call[2], call[3], LAYOUT, CONFIG)


@gluon.jit
def _places(
    rows: gl.tuple,
    split: gl.tuple,
    FIRST: gl.constexpr,
    MATRIX: gl.constexpr,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """`place_queries` for a consumer, to go with a matrix in this layout."""
    query = FIRST + gl.arange(0, 64, gl.SliceLayout(1, MATRIX))
    return place_queries(query, rows, split[1], LAYOUT, CONFIG)
