"""On Hopper, the two rings through which a program's loader hands over its tasks and tiles.

A task is one work item and one KV head. Entries take a ring's stages in turn: a `turn` counts the
entries since the program began.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mqa_kernels.planning.device_code.lines import load_item

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # Renamed after Triton 3.6.

TASK_STAGES = gl.constexpr(2)
SCALAR = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class TileRing(NamedTuple):
    k: Any
    v: Any
    filled: Any
    emptied: Any


class TaskRing(NamedTuple):
    tasks: Any
    filled: Any
    emptied: Any


@gluon.jit
def new_tile_ring(LAYOUT: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """A tile's values keep the axis that is contiguous in the cache as their last."""
    LAYOUTS: gl.constexpr = CONFIG.layouts
    STAGES: gl.constexpr = LAYOUTS.stages
    BY_KEY: gl.constexpr = (STAGES, CONFIG.tile, LAYOUT.head_dim)
    BY_DIM: gl.constexpr = (STAGES, LAYOUT.head_dim, CONFIG.tile)
    return TileRing(
        gl.allocate_shared_memory(CONFIG.operand, BY_KEY, LAYOUTS.key_tile),
        gl.allocate_shared_memory(
            CONFIG.operand, BY_KEY if LAYOUT.order == "plain" else BY_DIM, LAYOUTS.value_tile
        ),
        _new_barriers(STAGES, 1),
        _new_barriers(STAGES, LAYOUTS.consumers),
    )


@gluon.jit
def new_task_ring(CONFIG: gl.constexpr) -> gl.tuple:
    return TaskRing(
        gl.allocate_shared_memory(gl.int32, [TASK_STAGES, 1], mbarrier.MBarrierLayout()),
        _new_barriers(TASK_STAGES, 1),
        _new_barriers(TASK_STAGES, CONFIG.layouts.consumers),
    )


@gluon.jit
def _new_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def stage_of(stages: gl.shared_memory_descriptor, turn: gl.tensor) -> gl.shared_memory_descriptor:
    return stages.index((turn.to(gl.uint32) % stages.shape[0]).to(gl.int32))


@gluon.jit
def signal(barriers: gl.shared_memory_descriptor, turn: gl.tensor) -> None:
    """One thread arrives for its warpgroup, once all have finished with shared memory."""
    barrier()
    mbarrier.arrive(stage_of(barriers, turn))


@gluon.jit
def await_filled(ring: gl.tuple, turn: gl.tensor, wanted: gl.tensor = True) -> None:
    mbarrier.wait(stage_of(ring.filled, turn), _parity(ring, turn), wanted)


@gluon.jit
def await_room(ring: gl.tuple, turn: gl.tensor) -> None:
    """Waits until the entry a lap before is done with. On the first lap it returns at once."""
    mbarrier.wait(stage_of(ring.emptied, turn), 1 - _parity(ring, turn))


@gluon.jit
def _parity(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    return (turn.to(gl.uint32) // ring.filled.shape[0] % 2).to(gl.int32)


@gluon.jit
def post_task(ring: gl.tuple, turn: gl.tensor, task: gl.tensor) -> None:
    await_room(ring, turn)
    stage_of(ring.tasks, turn).store(gl.full([1], task, gl.int32, SCALAR))
    signal(ring.filled, turn)


@gluon.jit
def take_task(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    await_filled(ring, turn)
    task = gl.sum(stage_of(ring.tasks, turn).load(SCALAR), 0)
    signal(ring.emptied, turn)
    return task


@gluon.jit
def describe_task(work: gl.tuple, task: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """Its `rows` and `split`, as `attend_split` takes them. Past the last task, no rows."""
    items, tasks, tables, table_width, window = work
    # The KV head varies fastest, so programs that run together read the same blocks.
    item = load_item(items, task // LAYOUT.kv_heads, task < tasks)
    rows = (item.first_row, item.row_count, item.first_end, item.first_new, window)
    table, kv_head = tables + item.sequence * table_width, task % LAYOUT.kv_heads
    return rows, (table, kv_head, item.first_tile, item.stop_tile, item.first_partial, item.splits)
