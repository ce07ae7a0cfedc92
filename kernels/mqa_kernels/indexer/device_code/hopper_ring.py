"""On Hopper, the ring of shared memory that tiles of keys and their scales are copied to."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from mqa_kernels.device_code.gluon_paging import axes
from mqa_kernels.indexer.device_code.operands import key_offset

# Both were renamed after Triton 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
copy_async = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)

OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 8))
STRIPS = gl.constexpr(
    gl.SharedLinearLayout(
        [[0, byte] for byte in (1, 2, 4, 8)]
        + [[key, 0] for key in (1, 2, 4, 8, 16, 32)]
        + [[0, byte] for byte in (16, 32, 64)],
        alignment=128,
    )
)
"""The unswizzled operand: 16 bytes of every key, then the next 16. A shuffled block has runs of 256
bytes in this order, and copies are slow if they scatter."""
QUARTERS = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))
"""FP4 words `[4, 256]` in the cache's order. A shuffled key's four groups get different banks."""
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
BY_LINE = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
"""Eight lanes take the 128 bytes of a vector."""
BY_STRIP = gl.constexpr(gl.BlockedLayout([1, 16], [16, 2], [1, 4], [0, 1]))
"""Sixteen lanes take 16 bytes of as many keys, which a shuffled block has side by side."""
BY_QUARTER = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [2, 2], [1, 0]))


class Ring(NamedTuple):
    keys: Any
    """A slot for each tile."""
    scales: Any
    """Likewise, in the cache's order."""
    cached_keys: Any
    cached_scales: Any


@gluon.jit
def new_ring(
    values: gl.tensor, scales: gl.tensor, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    SLOTS: gl.constexpr = CONFIG.stages
    gl.static_assert(SLOTS >= 4 and SLOTS & (SLOTS - 1) == 0)
    if LAYOUT.fp4:
        keys = gl.allocate_shared_memory(gl.int32, [SLOTS, 4, 256], QUARTERS)
        key_scales = gl.allocate_shared_memory(gl.uint8, [SLOTS, 256], VECTOR)
    else:
        KEYS: gl.constexpr = STRIPS if LAYOUT.shuffled else OPERAND
        keys = gl.allocate_shared_memory(values.dtype.element_ty, [SLOTS, 64, 128], KEYS)
        key_scales = gl.allocate_shared_memory(gl.float32, [SLOTS, 64], VECTOR)
    return Ring(keys, key_scales, values, scales)


@gluon.jit
def find_tile(work: gl.tuple, tile: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """A tile's block, its first token there, and whether the tile is part of the work."""
    _, _, table, _, stop_tile = work
    TILES: gl.constexpr = LAYOUT.block_size // 64
    block = gl.load(table + gl.minimum(tile, stop_tile - 1) // TILES)
    return block, tile % TILES * 64, tile < stop_tile


@gluon.jit
def find_tiles(
    work: gl.tuple, first_tile: gl.tensor, COUNT: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    found: gl.tuple = ()
    for i in gl.static_range(COUNT):
        found += (find_tile(work, first_tile + i, LAYOUT),)
    return found


@gluon.jit
def fetch(
    ring: gl.tuple,
    slot: gl.tensor,
    found: gl.tuple,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Starts one group of copies, to the slots from `slot`. A tile past the work reads nothing."""
    PER_KEY: gl.constexpr = LAYOUT.scales_per_key
    BY_KEY: gl.constexpr = gl.BlockedLayout([PER_KEY], [32], [4], [0])
    scales = ring.cached_scales + gl.arange(0, 64 * PER_KEY, BY_KEY)
    for i in gl.static_range(len(found)):
        block, first, is_wanted = found[i]
        start = block.to(gl.int64) * CONFIG.scale_stride + first * PER_KEY
        copy_async(ring.scales.index(slot + i), scales + start, is_wanted)
    own, apart = _offsets(LAYOUT, CONFIG)
    for i in gl.static_range(len(found)):
        block, first, is_wanted = found[i]
        start = block.to(gl.int64) * CONFIG.value_stride + first * CONFIG.width
        keys = ring.cached_keys + own + start + apart
        copy_async(ring.keys.index(slot + i), keys, is_wanted, cache_modifier=".cg")
    async_copy.commit_group()


@gluon.jit
def _offsets(LAYOUT: gl.constexpr, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Where in a tile a lane starts, and constants from there: its copies share an address."""
    if LAYOUT.fp4:
        quarter, word = axes(4, 256, BY_QUARTER)
        own, apart = quarter % 2 * 256 + word, quarter // 2 * 512
    else:
        key, byte = axes(64, 128, BY_STRIP if LAYOUT.shuffled else BY_LINE)
        own, apart = key_offset(key % 16, byte, LAYOUT, CONFIG), key // 16 * 2048
    return own, apart
