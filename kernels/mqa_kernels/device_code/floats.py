"""Small floats by bit arithmetic, so that every format means the same on every device."""

import triton
import triton.language as tl


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def exponent_of(magnitude: tl.tensor) -> tl.tensor:
    """floor(log2) of a non-negative float32."""
    return (magnitude.to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def ceil_exponent_of(magnitude: tl.tensor) -> tl.tensor:
    """ceil(log2) of a non-negative float32."""
    return ((magnitude.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23) - 127


@triton.jit
def encode(values: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest code, ties to even, saturating."""
    SIGN: tl.constexpr = 1 << (FORMAT.bits - 1)
    magnitude = tl.minimum(tl.abs(values), FORMAT.largest)
    exponent = tl.maximum(exponent_of(magnitude), 1 - FORMAT.bias)
    steps = magnitude * power_of_two(FORMAT.mantissa_bits - exponent)
    # Adding 2**23 leaves no bits for a fraction, so the adder does the rounding.
    rounded = (steps + 8388608.0).to(tl.int32, bitcast=True) & 0xFF
    code = ((exponent + (FORMAT.bias - 1)) << FORMAT.mantissa_bits) + rounded
    negative = values.to(tl.int32, bitcast=True) < 0
    if FORMAT.bits == 4:
        code |= tl.where(negative, SIGN, 0)
    elif FORMAT.has_negative_zero:
        code = tl.where(values != values, SIGN - 1, code) | tl.where(negative, SIGN, 0)
    else:
        code = tl.where(values != values, SIGN, code | tl.where(negative & (code != 0), SIGN, 0))
    return code.to(tl.uint8)


@triton.jit
def fp8_to_half(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Decodes either FP8 flavour exactly."""
    wide = codes.to(tl.uint16)
    # The fields line up with those of float16, subnormals included. Only the bias differs.
    bits = ((wide & 0x80) << 8) | ((wide & 0x7F) << 7)
    is_nan = (wide & 0x7F) == 0x7F if FORMAT.has_negative_zero else wide == 0x80
    bits = tl.where(is_nan, 0x7E00, bits).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True) * (1 << (15 - FORMAT.bias))


@triton.jit
def fp4_to_float(words: tl.tensor, exponents: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Dequantises int32 `[n, 16]`, eight E2M1 codes to a word, under E8M0 scales `[n, 4, 1 or 4]`.

    The result `[n, 128]` is exact, but its columns are permuted: two codes 16 bits apart become a
    pair of bfloat16 in one step, and each thread of a matrix instruction keeps to one scale. A dot
    product does not notice, so long as both operands come from here.
    """
    N: tl.constexpr = words.shape[0]
    words = words.reshape(N, 4, 4)
    pairs = tl.join(
        tl.join(_code_pair(words, 0), _code_pair(words, 1)),
        tl.join(_code_pair(words, 2), _code_pair(words, 3)),
    ).reshape(N, 4, 4, 4)
    tiny = _as_bfloat16(tl.join(pairs, pairs >> 16), DTYPE)
    rebias = _as_bfloat16(tl.full([1], (127 + 126) << 7, tl.int32), DTYPE)
    # Indexing with None here, unlike a reshape, would send the result through shared memory.
    values = tiny * rebias * e8m0_to_float(exponents, DTYPE).reshape(N, 4, exponents.shape[2], 1, 1)
    # From key, group, word, code, half.
    return values.permute(0, 2, 3, 1, 4).reshape(N, 128)


@triton.jit
def e8m0_to_float(exponents: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    bits = tl.where(exponents == 255, 0x7FC0, tl.maximum(exponents.to(tl.int32) << 7, 0x40))
    return _as_bfloat16(bits, DTYPE)


@triton.jit
def _code_pair(words: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """Codes `INDEX` and `INDEX + 4` of each word, as two bfloat16 that are 2**126 too small."""
    NIBBLE: tl.constexpr = INDEX % 2 * 4
    # The product holds two copies of each code: one for its magnitude and one for its sign.
    copies = ((words >> INDEX // 2 * 8) & (0x000F000F << NIBBLE)) * (0x1040 >> NIBBLE)
    return copies & ~0x7E3F7E3F


@triton.jit
def _as_bfloat16(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.float32 == DTYPE:
        value = (bits << 16).to(DTYPE, bitcast=True)
    else:
        value = bits.to(tl.int16).to(DTYPE, bitcast=True)
    return value
