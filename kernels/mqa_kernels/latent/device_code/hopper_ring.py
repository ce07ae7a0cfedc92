"""On Hopper, the shared memory that a program's warpgroups meet in, and the one that fills it."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mqa_kernels.device_code.gluon_paging import axes
from mqa_kernels.latent.device_code.gluon_strips import find_tile, load_strips, replace_strips
from mqa_kernels.latent.device_code.keys import codes_at
from mqa_kernels.latent.device_code.scores import bias_of

# Both were renamed after Triton 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
copy_async = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)

STAGES = gl.constexpr(2)
OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
COPIED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
"""Of 16-bit elements `[64, n]`: eight lanes take 128 bytes of one key."""


class Ring(NamedTuple):
    """Each has a line for each stage. Tile t of a program goes in stage `t % STAGES`."""

    latent: Any
    rope: Any
    bias: Any
    filled: Any
    emptied: Any
    """Both warpgroups that multiply arrive here."""


@gluon.jit
def new_barriers(LINES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [LINES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(LINES):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def new_ring(CONFIG: gl.constexpr) -> gl.tuple:
    return Ring(
        gl.allocate_shared_memory(CONFIG.operand, [STAGES, 64, 512], OPERAND),
        gl.allocate_shared_memory(CONFIG.operand, [STAGES, 64, 64], OPERAND),
        gl.allocate_shared_memory(gl.float32, [STAGES, 64], VECTOR),
        new_barriers(STAGES, 1),
        new_barriers(STAGES, 2),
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
def fill_ring(
    ring: gl.tuple,
    keys: gl.tuple,
    extra_keys: gl.tuple,
    SOURCE: gl.constexpr,
    EXTRA_SOURCE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    _fill(ring, keys, 0, SOURCE, CONFIG)
    if EXTRA_SOURCE is not None:
        _fill(ring, extra_keys, keys.tiles, EXTRA_SOURCE, CONFIG)


@gluon.jit
def _fill(
    ring: gl.tuple, keys: gl.tuple, before: gl.tensor, SOURCE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """`before` counts the tiles of the sources that came earlier."""
    if SOURCE.fp8 is None:
        _copy_tiles(ring, keys, before, SOURCE, CONFIG)
    else:
        _convert_tiles(ring, keys, before, SOURCE, CONFIG)


@gluon.jit
def _copy_tiles(
    ring: gl.tuple, keys: gl.tuple, before: gl.tensor, SOURCE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """16-bit keys pass through no register, so both stages can be in flight."""
    for tile in range(keys.tiles):
        block, token = find_tile(keys, tile, COPIED, SOURCE, CONFIG)
        start = codes_at(keys.cache, block[:, None], token[:, None], SOURCE)
        stage, exists = (before + tile) % STAGES, block[:, None] >= 0
        await_tile(ring.emptied, before + tile - STAGES)
        copy_async(ring.latent.index(stage), start + axes(64, 512, COPIED)[1], exists)
        if CONFIG.head_dim > 512:
            copy_async(ring.rope.index(stage), start + 512 + axes(64, 64, COPIED)[1], exists)
        ring.bias.index(stage).store(bias_of(block))
        # This holds the barrier back until the thread's copies have landed.
        async_copy.mbarrier_arrive(ring.filled.index(stage))
        signal(ring.filled.index(stage))
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _convert_tiles(
    ring: gl.tuple, keys: gl.tuple, before: gl.tensor, SOURCE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    LOADED: gl.constexpr = CONFIG.layouts.loaded
    found = find_tile(keys, 0, LOADED, SOURCE, CONFIG)
    strips = load_strips(keys.cache, found, 0, CONFIG.head_dim // 64, SOURCE, CONFIG)
    for tile in range(keys.tiles):
        ahead = find_tile(keys, tile + 1, LOADED, SOURCE, CONFIG)
        stage = (before + tile) % STAGES
        targets: gl.tuple = ()
        for i in gl.static_range(8):
            targets += (ring.latent.index(stage).slice(i * 64, 64, dim=1),)
        targets += (ring.rope.index(stage),)

        await_tile(ring.emptied, before + tile - STAGES)
        ring.bias.index(stage).store(bias_of(found[0]))
        strips = replace_strips(strips, targets, keys.cache, ahead, SOURCE, CONFIG)
        # The readers fence. A fence here would wait for the loads of the tile ahead.
        signal(ring.filled.index(stage))
        found = ahead
