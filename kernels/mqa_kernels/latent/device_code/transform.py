"""The norm, RoPE and the Hadamard transform, on float32 `[vectors, n]`."""

import triton
import triton.language as tl


@triton.jit
def transformed(
    nope: tl.tensor,
    rope: tl.tensor,
    position: tl.tensor,  # [vectors, 1], or None for no RoPE
    transform: tl.tuple,
    TRANSFORM: tl.constexpr,
    NOPE_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`nope` must be 0 past its first `NOPE_DIM` columns."""
    if transform.eps is not None:
        squares = tl.sum(nope * nope, 1, keep_dims=True) + tl.sum(rope * rope, 1, keep_dims=True)
        factor = tl.rsqrt(squares / (NOPE_DIM + 64) + transform.eps)
        nope, rope = nope * factor, rope * factor
    if transform.weight is not None:
        column = tl.arange(0, nope.shape[1])[None, :]
        nope *= tl.load(transform.weight + column, column < NOPE_DIM, other=0.0).to(tl.float32)
        rope *= tl.load(transform.weight + NOPE_DIM + tl.arange(0, 64)[None, :]).to(tl.float32)
    if position is not None:
        rope = rotated(rope, position, transform, TRANSFORM)
    if TRANSFORM.hadamard:
        nope, rope = halves(_hadamard(joined(nope, rope)))
    return nope, rope


@triton.jit
def rotated(
    rope: tl.tensor, position: tl.tensor, transform: tl.tuple, TRANSFORM: tl.constexpr
) -> tl.tensor:
    N: tl.constexpr = rope.shape[0]
    pair, position = tl.arange(0, 32)[None, :], tl.maximum(position, 0)
    if transform.frequencies is not None:
        cos, sin = _cos_and_sin(position.to(tl.float32) * tl.load(transform.frequencies + pair))
    else:
        row = tl.minimum(position, transform.last_position)
        cos = tl.load(transform.cos.data + row * transform.cos.outer + pair).to(tl.float32)
        sin = tl.load(transform.sin.data + row * transform.sin.outer + pair).to(tl.float32)
    if TRANSFORM.inverse:
        sin = -sin
    if TRANSFORM.is_neox:
        a, b = halves(rope)
        rope = joined(a * cos - b * sin, b * cos + a * sin)
    else:
        a, b = tl.split(rope.reshape(N, 32, 2))
        rope = tl.join(a * cos - b * sin, b * cos + a * sin).reshape(N, 64)
    return rope


@triton.jit
def _cos_and_sin(angle: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Within 2e-7 for angles of millions, where the hardware's own functions are far off.

    The vendors' libraries are as accurate, but NVIDIA's needs a stack for such angles.
    """
    quarter_turns = angle.to(tl.float64) * tl.full([1, 1], 0.6366197723675814, tl.float64)
    nearest = tl.floor(quarter_turns + 0.5)
    x = (quarter_turns - nearest).to(tl.float32) * 1.5707963267948966
    # Taylor's series, for |x| up to pi / 4.
    y = x * x
    sin = x + x * y * (-1 / 6 + y * (1 / 120 + y * (-1 / 5040 + y * (1 / 362880))))
    cos = 1 + y * (-1 / 2 + y * (1 / 24 + y * (-1 / 720 + y * (1 / 40320 - y * (1 / 3628800)))))
    quadrant = nearest.to(tl.int64)
    is_odd, sign = (quadrant & 1) == 1, tl.where((quadrant & 2) == 2, -1.0, 1.0)
    return sign * tl.where(is_odd, -sin, cos), sign * tl.where(is_odd, cos, sin)


@triton.jit
def _hadamard(vectors: tl.tensor) -> tl.tensor:
    """Of 128 elements, in Sylvester's order."""
    for _ in tl.static_range(7):
        even, odd = tl.split(vectors.reshape(vectors.shape[0], 64, 2))
        vectors = joined(even + odd, even - odd)
    return vectors * 0.08838834764831845  # 128 ** -0.5


@triton.jit
def joined(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def halves(vectors: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    stacked = vectors.reshape(vectors.shape[0], 2, vectors.shape[1] // 2)
    left, right = tl.split(stacked.permute(0, 2, 1))
    return left, right
