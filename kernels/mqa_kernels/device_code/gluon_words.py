"""From the 16 bytes that a lane loads to the operand that it feeds, without changing lanes.

A matrix instruction wants a few neighbours of the summed axis from each lane in turn, while a load
gives each lane many. A sum does not mind its order, so the loaded elements stay where they are, and
the other operand is put in the same order. Tiles in flight are held as 32-bit words: the compilers
would give every byte that crosses a loop's end a register of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def stored_order(index: gl.tensor, ORDER: gl.constexpr) -> gl.tensor:
    """Where an element of an operand's summed axis lies in memory."""
    SPAN: gl.constexpr = ORDER.lanes * ORDER.loaded
    turn, lane = index % SPAN // (ORDER.lanes * ORDER.taken), index // ORDER.taken % ORDER.lanes
    return index // SPAN * SPAN + lane * ORDER.loaded + turn * ORDER.taken + index % ORDER.taken


@gluon.jit
def operand_order(stored: gl.tensor, ORDER: gl.constexpr) -> gl.tensor:
    """`stored[:, stored_order(index)]`. It only renames registers."""
    ROWS: gl.constexpr = stored.shape[0]
    DEPTH: gl.constexpr = stored.shape[1]
    SPANS: gl.constexpr = DEPTH // (ORDER.lanes * ORDER.loaded)
    parts = stored.reshape(ROWS, SPANS, ORDER.lanes, ORDER.loaded // ORDER.taken, ORDER.taken)
    return parts.permute(0, 1, 3, 2, 4).reshape(ROWS, DEPTH)


@gluon.jit
def unpack(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """The elements `[rows, 2 or 4 * columns]` of words `[rows, columns]`."""
    if DTYPE.primitive_bitwidth == 16:
        parts = gl.join(words, words >> 16).to(gl.int16)
    else:
        parts = gl.join(gl.join(words, words >> 16), gl.join(words >> 8, words >> 24)).to(gl.int8)
    return parts.reshape(words.shape[0], parts.numel // words.shape[0]).to(DTYPE, bitcast=True)


@gluon.jit
def load_words(
    pool: gl.tensor,
    block: gl.tensor,
    STRIDE: gl.constexpr,
    offsets: gl.tensor,
    word: gl.tensor,
    ORDER: gl.constexpr,
    ARCH: gl.constexpr,
) -> gl.tensor:
    """Loads runs of words. `offsets`, in elements, is where the run of each `word` starts."""
    offsets = offsets // ORDER.loaded * ORDER.words + word % ORDER.words
    start = (pool + block.to(gl.int64) * STRIDE).to(gl.pointer_type(gl.int32))
    # A buffer load has 32-bit offsets, so its base moves to each block, anywhere in the pool.
    return ARCH.load(start, offsets) if len(block.shape) == 0 else gl.load(start + offsets)


@gluon.jit
def run_start(word: gl.tensor, ORDER: gl.constexpr) -> gl.tensor:
    """The first element of the run of words that one load brings."""
    return word // ORDER.words * ORDER.loaded
