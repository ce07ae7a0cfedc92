"""On Hopper, the shared memory and the barriers that a program's warpgroups meet at."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mqa_kernels.device_code.gluon_paging import axes
from mqa_kernels.latent.device_code.scores import load_queries

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # Renamed after Triton 3.6.

STAGES = gl.constexpr(2)
OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
BY_LINE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
"""Eight lanes take 128 bytes of one line of 16-bit elements."""
STORED = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
"""The same for float32."""


class Ring(NamedTuple):
    """Each has a line for each stage. Tile t of a program goes in stage `t % STAGES`.

    A tile's upper 256 columns, with its RoPE part and bias, come and go before its lower 256.
    """

    lower: Any
    upper: Any
    rope: Any
    bias: Any
    lower_filled: Any
    lower_emptied: Any
    upper_filled: Any
    upper_emptied: Any


@gluon.jit
def new_barriers(LINES: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [LINES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(LINES):
        mbarrier.init(barriers.index(i), count=1)
    return barriers


@gluon.jit
def new_ring(CONFIG: gl.constexpr) -> gl.tuple:
    return Ring(
        gl.allocate_shared_memory(CONFIG.operand, [STAGES, 64, 256], OPERAND),
        gl.allocate_shared_memory(CONFIG.operand, [STAGES, 64, 256], OPERAND),
        gl.allocate_shared_memory(CONFIG.operand, [STAGES, 64, 64], OPERAND),
        gl.allocate_shared_memory(gl.float32, [STAGES, 64], VECTOR),
        new_barriers(STAGES),
        new_barriers(STAGES),
        new_barriers(STAGES),
        new_barriers(STAGES),
    )


@gluon.jit
def signal(arrival: gl.shared_memory_descriptor) -> None:
    """One thread arrives for its warpgroup, once all have finished with shared memory."""
    barrier()
    mbarrier.arrive(arrival)


@gluon.jit
def await_tile(barriers: gl.shared_memory_descriptor, tile: gl.tensor) -> None:
    """Returns at once for a tile before the first."""
    turn = tile + STAGES
    mbarrier.wait(barriers.index(turn % STAGES), (turn // STAGES + 1) % 2, tile >= 0)


@gluon.jit
def share_queries(call: gl.tuple, share: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    """The lower half, the upper half and any RoPE part, in shared memory."""
    parts: gl.tuple = ()
    for i in gl.static_range((CONFIG.head_dim + 255) // 256):
        query, dim = axes(CONFIG.queries, min(256, CONFIG.head_dim - i * 256), BY_LINE)
        parts += (load_queries(call, share, query, i * 256 + dim, CONFIG),)
    queries: gl.tuple = ()
    for i in gl.static_range(len(parts)):
        queries += (gl.allocate_shared_memory(CONFIG.operand, parts[i].shape, OPERAND, parts[i]),)
    hopper.fence_async_shared()
    barrier()
    return queries
