"""Gluon's way from a tile's keys to their places, with the table read apart and so ahead."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mqa_kernels.device_code.paging import load_constant


@gluon.jit
def axes(
    ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The row numbers `[ROWS, 1]` and column numbers `[1, COLUMNS]` of a matrix in a layout."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return rows[:, None], columns[None, :]


@gluon.jit
def find_blocks(
    table: gl.tensor, tile: gl.tensor, key: gl.tensor, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """The block of each of a tile's keys, or one number if a tile lies within a block."""
    if LAYOUT.block_size % CONFIG.tile == 0:
        block = load_constant(table + tile // (LAYOUT.block_size // CONFIG.tile))
    else:
        block = gl.load(table + (tile * CONFIG.tile + key) // LAYOUT.block_size)
    return block


@gluon.jit
def find_tokens(
    tile: gl.tensor, key: gl.tensor, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Where a tile's keys lie in their blocks: a number for all of them, plus one for each."""
    if LAYOUT.block_size % CONFIG.tile == 0:
        first, token = tile % (LAYOUT.block_size // CONFIG.tile) * CONFIG.tile, key
    elif CONFIG.tile % LAYOUT.block_size == 0:
        first, token = tile * 0, key % LAYOUT.block_size
    else:
        first, token = tile * 0, (tile * CONFIG.tile + key) % LAYOUT.block_size
    return first, token
