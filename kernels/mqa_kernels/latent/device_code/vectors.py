"""Loading vectors, and quantising and storing them. Every latent writer stores through here.

A vector is two float32 tensors: its `nope`, padded with zeros, and its 64 of `rope`. A place is
`(outer, inner)`, each `[vectors, 1]`: a token and a head, or a block and a token.
"""

import triton
import triton.language as tl

from mqa_kernels.device_code.factors import load_factor
from mqa_kernels.device_code.floats import ceil_exponent_of, encode, power_of_two
from mqa_kernels.latent import vectors as host

SCALE_FLOOR = tl.constexpr(host.SCALE_FLOOR)


@triton.jit
def at(view: tl.tuple, place: tl.tuple) -> tl.tensor:
    """`place` is int64, as a cache may be larger than 4 GiB."""
    return view.data + (place[0] * view.outer + place[1] * view.inner)


@triton.jit
def load_vectors(
    source: tl.tuple, place: tl.tuple, live: tl.tensor, SOURCE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    column = tl.arange(0, SOURCE.padded_nope_dim)[None, :]
    nope = tl.load(at(source.nope, place) + column, live & (column < SOURCE.nope_dim), other=0.0)
    rope = tl.load(at(source.rope, place) + tl.arange(0, 64)[None, :], live, other=0.0)
    return nope.to(tl.float32), rope.to(tl.float32)


@triton.jit
def store_vectors(
    target: tl.tuple,
    place: tl.tuple,
    live: tl.tensor,
    nope: tl.tensor,
    rope: tl.tensor,
    TARGET: tl.constexpr,
) -> None:
    FORMAT: tl.constexpr = TARGET.fp8
    IS_ROPE_FP8: tl.constexpr = target.rope.data.dtype.element_ty == tl.uint8
    if TARGET.group > 0:
        nope, scales = _quantize_groups(nope, target, TARGET)
        group = tl.arange(0, scales.shape[1])[None, :]
        if IS_ROPE_FP8:
            rope, last_scale = _quantize_groups(rope, target, TARGET)
        else:
            last_scale = tl.zeros([1, 1], scales.dtype)
        # Where `nope` leaves a scale over, that is the RoPE's, or else unused and zero.
        scales = tl.where(group * TARGET.group < TARGET.nope_dim, scales, last_scale)
        tl.store(at(target.scales, place) + group, scales, live)
    elif FORMAT is not None:
        factor = tl.div_rn(1.0, load_factor(target.descale))
        nope, rope = encode(nope * factor, FORMAT), encode(rope * factor, FORMAT)
    else:
        nope = rounded(nope, target.nope.data.dtype.element_ty)
    if not IS_ROPE_FP8:
        rope = rounded(rope, target.rope.data.dtype.element_ty)
    column = tl.arange(0, TARGET.padded_nope_dim)[None, :]
    tl.store(at(target.nope, place) + column, nope, live & (column < TARGET.nope_dim))
    tl.store(at(target.rope, place) + tl.arange(0, 64)[None, :], rope, live)


@triton.jit
def _quantize_groups(
    values: tl.tensor, target: tl.tuple, TARGET: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """FP8 codes, and for each group a power of two in the form that the target keeps."""
    FORMAT: tl.constexpr = TARGET.fp8
    groups = values.reshape(values.shape[0], values.shape[1] // TARGET.group, TARGET.group)
    # A NaN or an infinity must not rescale its finite neighbours.
    peak = tl.max(tl.where(tl.abs(groups) < float("inf"), tl.abs(groups), 0.0), axis=2)
    exponent = ceil_exponent_of(tl.maximum(tl.div_rn(peak, FORMAT.largest), SCALE_FLOOR))
    codes = encode(groups * power_of_two(-exponent)[:, :, None], FORMAT)
    if target.scales.data.dtype.element_ty == tl.uint8:
        scales = (exponent + 127).to(tl.uint8)
    else:
        scales = power_of_two(exponent)
    return codes.reshape(values.shape[0], values.shape[1]), scales


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To the nearest, ties to even. float16 saturates."""
    if tl.bfloat16 == DTYPE:
        # By bit arithmetic, because Triton's interpreter truncates.
        bits = values.to(tl.int32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        values = bits.to(tl.int16).to(DTYPE, bitcast=True)
    elif tl.float16 == DTYPE:
        values = tl.where(values > 65504, 65504.0, tl.where(values < -65504, -65504.0, values))
    return values.to(DTYPE)
