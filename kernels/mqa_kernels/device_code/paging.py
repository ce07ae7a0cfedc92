"""From a sequence's keys to the blocks that hold them."""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

# Triton 3.6 takes the address space's number, and 3.9 goes by `const`.
_CONSTANT_INT32 = tl.constexpr(tl.pointer_type(tl.int32, 4, const=True))


@triton.jit
def load_constant(pointer: tl.tensor) -> tl.tensor:
    """An int32 that the kernel does not change.

    On AMD it comes through the constant address space, and so into a scalar register, even between
    stores. A buffer load whose base came by a vector register would loop over the lanes' values.
    """
    if is_hip():
        # The mask changes nothing, but keeps Triton 3.9 from folding the casts into one it refuses.
        pointer = (pointer.to(tl.int64) & -4).to(_CONSTANT_INT32)
    return tl.load(pointer)


@triton.jit
def locate_tile(
    table: tl.tensor, tile: tl.tensor, TILE: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The block (64-bit) of each key of a tile, and the key's place in it."""
    if BLOCK_SIZE % TILE == 0:
        TILES_PER_BLOCK: tl.constexpr = BLOCK_SIZE // TILE
        block = load_constant(table + tile // TILES_PER_BLOCK) + tl.zeros([TILE], tl.int32)
        token = tile % TILES_PER_BLOCK * TILE + tl.arange(0, TILE)
    else:
        keys = tile * TILE + tl.arange(0, TILE)
        block = tl.load(table + keys // BLOCK_SIZE)
        token = keys % BLOCK_SIZE
    return block.to(tl.int64), token


@triton.jit
def load_strips(
    base: tl.tensor, offsets: tl.tensor, STRIP: tl.constexpr, PACK: tl.constexpr
) -> tl.tensor:
    """Loads a tile `[rows, columns]` that memory holds as `[columns / STRIP, rows, STRIP]`.

    Loaded as it stands, neighbouring threads would split every 32-byte sector. So it is loaded in
    memory's order; the compiler folds the reordering into the read from shared memory. A
    strip is made of packs, each at a multiple of `PACK`.
    """
    ROWS: tl.constexpr = offsets.shape[0]
    STRIPS: tl.constexpr = offsets.shape[1] // STRIP
    offsets = offsets.reshape(ROWS, STRIPS, STRIP).permute(1, 0, 2).reshape(STRIPS, ROWS * STRIP)
    offsets |= offsets & 1  # Changes nothing. Triton would drop hints that sat on a reshape.
    strips = tl.load(base + tl.max_contiguous(tl.multiple_of(offsets, [1, PACK]), [1, PACK]))
    return strips.reshape(STRIPS, ROWS, STRIP).permute(1, 0, 2).reshape(ROWS, STRIPS * STRIP)
