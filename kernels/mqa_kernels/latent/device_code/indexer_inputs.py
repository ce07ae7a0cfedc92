"""The kernel that normalises, rotates and quantises an indexer's keys and queries."""

from functools import partial

import triton
import triton.language as tl

from mqa_kernels.device_code.floats import ceil_exponent_of, encode, power_of_two
from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.indexer.device_code.write import store_keys
from mqa_kernels.latent.device_code.transform import halves, joined, rotated
from mqa_kernels.latent.device_code.vectors import at, rounded


@partial(kernel, unaligned=["slots", "positions"])
def indexer_inputs_kernel(
    tokens: tl.int64,
    slots: tl.tensor,
    capacity: tl.int64,
    positions: tl.tensor,
    position_stride: tl.int64,
    position_offset: tl.int64,
    transform: tl.tuple,
    TRANSFORM: tl.constexpr,
    inputs: tl.tuple,
    weight_stride: tl.int64,
    weight_head_stride: tl.int64,
    out_stride: tl.int64,
    out_head_stride: tl.int64,
    cache: tl.tuple,
    WRITE: tl.constexpr,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """The first programs take a tile of keys each, and the rest a tile of queries' heads."""
    wait_for_inputs(True)
    program, key_programs = tl.program_id(0).to(tl.int64), tl.cdiv(tokens, CONFIG.tile)
    is_key, dim = program < key_programs, tl.arange(0, 128)[None, :]
    first = tl.where(is_key, program, program - key_programs) * CONFIG.tile
    vector = first + tl.arange(0, CONFIG.tile)[:, None]
    token = tl.where(is_key, vector, vector // CONFIG.heads)
    exists = token < tokens
    slot = tl.load(slots + token, exists, other=-1).to(tl.int64)
    position = tl.load(positions + token * position_stride, exists, other=0) + position_offset
    if is_key:
        given = tl.load(inputs.keys.data + token * inputs.keys.outer + dim, exists, other=0.0)
        keys = rounded(_layer_norm(given.to(tl.float32), inputs), given.dtype)
        keys = _rotate_first_half(keys, position, transform, TRANSFORM)
        store_keys(cache[0], cache[1], tl.where(slot < capacity, slot, -1), keys, LAYOUT, WRITE)
    else:
        head = vector % CONFIG.heads
        place = token, head
        q = tl.load(at(inputs.q, place) + dim, exists, other=0.0)
        q = _rotate_first_half(q, position, transform, TRANSFORM)
        codes, scale = _quantize(q, WRITE, CONFIG)
        live = exists if CONFIG.every_query else slot >= 0
        tl.store(at(inputs.q_out, place) + dim, codes, live)
        weight = tl.load(inputs.weights + token * weight_stride + head * weight_head_stride, live)
        weight = weight.to(tl.float32) * scale * inputs.weights_scale
        tl.store(inputs.weights_out + token * out_stride + head * out_head_stride, weight, live)


@triton.jit
def _layer_norm(keys: tl.tensor, inputs: tl.tuple) -> tl.tensor:
    dim = tl.arange(0, 128)[None, :]
    centred = keys - tl.sum(keys, 1, keep_dims=True) / 128
    centred *= tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / 128 + inputs.eps)
    weight, bias = tl.load(inputs.norm_weight + dim), tl.load(inputs.norm_bias + dim)
    return centred * weight.to(tl.float32) + bias.to(tl.float32)


@triton.jit
def _rotate_first_half(
    vectors: tl.tensor, position: tl.tensor, transform: tl.tuple, TRANSFORM: tl.constexpr
) -> tl.tensor:
    """float32, but rounded to the dtype of `vectors`."""
    rope, nope = halves(vectors.to(tl.float32))
    rope = rounded(rotated(rope, position, transform, TRANSFORM), vectors.dtype)
    return joined(rope.to(tl.float32), nope)


@triton.jit
def _quantize(
    q: tl.tensor, WRITE: tl.constexpr, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A head that is not finite gets a NaN scale, as a key does."""
    FORMAT: tl.constexpr = CONFIG.query_fp8
    peak = tl.max(tl.where(q == q, tl.abs(q), float("inf")), 1, keep_dims=True)
    finite = peak < float("inf")
    # AITER multiplies by the reciprocal here, though it divides for a key.
    scale = tl.maximum(tl.where(finite, peak, 0.0), CONFIG.query_floor) * (1 / FORMAT.largest)
    if WRITE.pow2:
        scale = power_of_two(ceil_exponent_of(scale))
    codes = encode(tl.where(finite, q, 0.0) * tl.div_rn(1.0, scale), FORMAT)
    return codes, tl.where(finite, scale, float("nan"))
