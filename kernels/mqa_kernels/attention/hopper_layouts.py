"""Where Hopper's prefill kernel keeps each matrix, and how its warpgroups share the registers."""

from dataclasses import dataclass
from functools import cache

from triton.experimental.gluon import language as gl

from mqa_kernels.attention.settings import TileSettings
from mqa_kernels.device_code.architectures import Layout
from mqa_kernels.formats.kv_layout import KVLayout


@dataclass(frozen=True)
class HopperLayouts:
    scores: Layout
    output: Layout
    stored: Layout
    """The output again, with enough neighbours in a lane to store whole 32-byte sectors."""
    queries: Layout
    keys: Layout
    values: Layout
    """These three are for the loads from the GPU's memory."""
    key_tile: Layout
    value_tile: Layout
    """These two are in shared memory."""
    stages: int
    consumers: int
    """Warpgroups that take 64 queries each."""
    consumer_registers: int
    loader_registers: int
    overlaps: bool
    """A consumer computes a tile's weights while it multiplies the tile before."""


@cache
def hopper_layouts(layout: KVLayout, settings: TileSettings) -> HopperLayouts:
    dim, tile, pack = layout.head_dim, settings.tile, layout.pack
    swizzled = gl.NVMMASharedLayout(128, 16)
    down_strips = gl.BlockedLayout([1, pack], [32, 1], [2, 2], [1, 0])
    if layout.order == "plain":
        keys = values = _along_lines(dim, pack)
        key_tile = value_tile = swizzled
    elif layout.order == "shuffled":
        keys = values = down_strips
        key_tile, value_tile = _strips(tile, dim), _strips(dim, tile)
    else:
        keys, values = down_strips, _along_lines(64, pack)
        key_tile, value_tile = _strips(tile, dim), swizzled

    consumers = settings.queries // 64
    products = [gl.NVMMADistributedLayout([3, 0], [4, 1], [16, n, 16]) for n in (tile, dim)]
    return HopperLayouts(
        scores=gl.constexpr(products[0]),
        output=gl.constexpr(products[1]),
        stored=gl.constexpr(_stored(dim)),
        queries=gl.constexpr(_along_lines(dim, 8)),
        keys=gl.constexpr(keys),
        values=gl.constexpr(values),
        key_tile=gl.constexpr(key_tile),
        value_tile=gl.constexpr(value_tile),
        stages=settings.num_stages,
        consumers=consumers,
        consumer_registers=152 if consumers == 3 else 200,
        loader_registers=56 if consumers == 3 else 104,
        # Three consumers fill each other's gaps. With FP8, the loader needs its stages back sooner.
        overlaps=consumers == 2 and not layout.fp8,
    )


def _along_lines(columns: int, pack: int) -> Layout:
    lanes = columns // pack
    return gl.BlockedLayout([1, pack], [32 // lanes, lanes], [4, 1], [1, 0])


def _strips(rows: int, columns: int) -> Layout:
    """`[columns / 8, rows, 8]`: the order of a shuffled cache, and one that `wgmma` can read.

    Copying a shuffled tile into a swizzled order would take longer than attending to it.
    """
    down, along = [[n, 0] for n in _bits(1, rows)], [[0, n] for n in _bits(1, columns)]
    return gl.SharedLinearLayout(along[:3] + down + along[3:], alignment=128)


def _stored(dim: int) -> Layout:
    """A product's layout, after neighbouring lanes have swapped pairs of columns."""
    registers = [[0, 1], [0, 2], [8, 0], *([0, n] for n in _bits(16, dim))]
    lanes, warps = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [64, dim])


def _bits(least: int, size: int) -> list[int]:
    return [1 << bit for bit in range(least.bit_length() - 1, size.bit_length() - 1)]
