"""MXFP4 as int8, whose products on Hopper are exact, and twice as fast as those of bfloat16.

Twice an E2M1 value is an integer up to 12. So a vector is int8 times one power of two, its base,
if its four scales lie within a factor of 8. Any other vector is an outlier, for `hopper_outliers`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

MAX_SHIFT = gl.constexpr(3)
QUERY_RANGE = gl.constexpr(40)
"""A query's base goes into its weight, so it may be only so many powers of two from 1."""
DOT_EXPONENT = gl.constexpr(21)
"""Undoes the doubling of both operands, and the division in `relu`."""

CODE_SIGNS = gl.constexpr(0x88888888 - 2**32)
BIAS = gl.constexpr(0x7F7F7F7F)


@gluon.constexpr_function
def by_group(vectors: int, words: int) -> gl.DistributedLinearLayout:
    """`[vectors, 4 * words]`: of each vector that it has in a product, a lane has one group."""
    registers = [[0, word] for word in (1, 2) if word < words]
    registers += [[vector, 0] for vector in (8, 64) if vector < vectors]
    lanes = [[0, words], [0, 2 * words], [1, 0], [2, 0], [4, 0]]
    warps = [[16 % vectors, 0], [32 % vectors, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [vectors, 4 * words])


@gluon.jit
def read_tile(ring: gl.tuple, slot: gl.tensor, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Words `[keys, 16]` and exponents `[keys, 4]`, from the cache's order."""
    # These two only carry the wanted layouts into that order.
    words = gl.full([64, 16], 0, gl.int32, by_group(64, 4))
    exponents = gl.full([64, 4], 0, gl.uint8, by_group(64, 1))
    if LAYOUT.shuffled:
        words = words.reshape(64, 4, 4).permute(1, 0, 2)
        exponents = exponents.reshape(4, 16, 4).permute(2, 1, 0)
    words = ring.keys.index(slot).load(words.reshape(4, 256).type.layout)
    exponents = ring.scales.index(slot).load(exponents.reshape(256).type.layout)
    if LAYOUT.shuffled:
        words = words.reshape(4, 64, 4).permute(1, 0, 2)
        exponents = exponents.reshape(4, 16, 4).permute(2, 1, 0)
    return (
        gl.convert_layout(words.reshape(64, 16), by_group(64, 4), assert_trivial=True),
        gl.convert_layout(exponents.reshape(64, 4), by_group(64, 1), assert_trivial=True),
    )


@gluon.jit
def split_exponents(exponents: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Each vector's base, and how far each group is above it. A NaN, 255, is always too far."""
    exponents = exponents.to(gl.int32)
    base = gl.minimum(gl.min(exponents, axis=1), 254 - MAX_SHIFT)
    return base, exponents - base[:, None]


@gluon.jit
def has_outlier(query_exponents: gl.tensor) -> gl.tensor:
    base, shifts = split_exponents(query_exponents)
    is_outlier = (gl.max(shifts, axis=1) > MAX_SHIFT) | (gl.abs(base - 127) > QUERY_RANGE)
    return gl.max(is_outlier.to(gl.int32), axis=0) > 0


@gluon.jit
def base_value(base: gl.tensor) -> gl.tensor:
    return gl.maximum(base << 23, 1 << 22).to(gl.float32, bitcast=True)


@gluon.jit
def to_int8(words: gl.tensor, shifts: gl.tensor) -> gl.tensor:
    """Twice the values of `[n, 16]` words, shifted left, and so ordered that none changes lanes."""
    N: gl.constexpr = words.shape[0]
    words = words.reshape(N, 4, 4)
    shifts = gl.convert_layout(shifts, gl.SliceLayout(2, words.type.layout), assert_trivial=True)
    tables, negated = _tables(shifts[:, :, None] & 31), words ^ CODE_SIGNS
    fours = gl.join(_decode(words, negated, tables), _decode(_high(words), _high(negated), tables))
    # Triton has no cast from a word to four bytes. This one costs no instruction.
    copies = gl.join(gl.join(fours, fours), gl.join(fours, fours))
    values = gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r,r,r", [copies], gl.int8, is_pure=True, pack=4
    )
    # From vector, group, half of a word, byte.
    return values.reshape(N, 4, 8, 4).permute(0, 2, 1, 3).reshape(N, 128)


@gluon.jit
def _high(words: gl.tensor) -> gl.tensor:
    """`words >> 16`, by the multiplier. A shift would queue with `prmt`, whose unit is busiest."""
    return gl.inline_asm_elementwise(
        "dp2a.lo.u32.u32 $0, $1, 0x100, 0;", "=r,r", [words], gl.int32, is_pure=True, pack=1
    )


@gluon.jit
def _tables(shifts: gl.tensor) -> gl.tuple:
    """For each of the eight magnitudes m: the byte 127 + m, and the byte 128 - m, or 127 for 0."""
    low, high = 0x03020100 << shifts, 0x0C080604 << shifts
    return (BIAS + low, BIAS + high), (BIAS - low + 0x01010100, BIAS - high + 0x01010101)


@gluon.jit
def _decode(codes: gl.tensor, negated: gl.tensor, tables: gl.tuple) -> gl.tensor:
    """The low four codes as bytes. No byte of the sum carries into the next.

    A positive code gives `(127 + m) + 0 - 127`, and a negative one `255 + (128 - m) - 127`, which
    is the byte -m. Minus zero gives `0 + 127 - 127`.
    """
    return _look_up(codes, tables[0]) + _look_up(negated, tables[1]) - BIAS


@gluon.jit
def _look_up(codes: gl.tensor, table: gl.tuple) -> gl.tensor:
    """Each magnitude's byte. If the code is negative, that byte's top bit eight times."""
    return gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [table[0], table[1], codes],
        gl.int32, is_pure=True, pack=1,
    )  # fmt: skip


@gluon.jit
def relu(dots: gl.tensor) -> gl.tensor:
    """`max(dots, 0) / 2**23` as float32, in one instruction, for integers below 2**23 in size.

    Read as a float, a positive one is a subnormal. A negative one is a NaN, which saturates to 0.
    """
    return gl.inline_asm_elementwise(
        "mul.sat.f32 $0, $1, 0f7E800000;", "=r,r", [dots], gl.float32, is_pure=True, pack=1
    )
