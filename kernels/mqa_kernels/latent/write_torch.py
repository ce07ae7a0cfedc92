"""The latent writers in PyTorch. Arguments arrive checked.

Like the kernels, they take a model's parameters and leave no gradient.
"""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch.nn.functional import layer_norm, pad

from mqa_kernels.checks import scalar_value
from mqa_kernels.device import Device
from mqa_kernels.formats.floats import E8M0_ONE, FP8_BY_DTYPE, SmallFloat
from mqa_kernels.formats.latent_layout import ROPE_DIM
from mqa_kernels.indexer import torch_backend as indexer
from mqa_kernels.indexer.write import key_floor
from mqa_kernels.latent.compressor import Compression, IndexTarget, Target
from mqa_kernels.latent.indexer_inputs import QUERY_FLOOR, IndexerInputs
from mqa_kernels.latent.rotation import HADAMARD_DIM, PAIRS, Rotation, Transform
from mqa_kernels.latent.vectors import SCALE_FLOOR, Move, Vectors

_Places: TypeAlias = tuple[torch.Tensor, ...]


@torch.no_grad()
def move(
    moves: Sequence[Move], slots: torch.Tensor | None, transform: Transform, device: Device
) -> None:
    for source, target, placing in moves:
        tokens = torch.arange(len(source.rope), device=device.torch_device)
        if slots is not None and placing != "always":
            tokens = tokens[slots >= 0]
        vectors = torch.cat([source.nope[tokens].float(), source.rope[tokens].float()], dim=2)
        vectors = _transformed(vectors, tokens, transform)
        if slots is not None and placing == "at_slot":
            _store_keys(target, slots[tokens], vectors[:, 0], device)
        else:
            _store(target, (tokens,), vectors)


@torch.no_grad()
def compress(step: Compression, transform: Transform, target: Target, device: Device) -> None:
    positions, states, length = step.positions(), step.state_slots.long(), step.state.kv.shape[1]
    kv, gates = step.kv.float(), step.gates.float()
    gates = gates if step.ape is None else gates + step.ape[positions % step.ratio]

    def neighbours(tokens: torch.Tensor, distance: torch.Tensor | int) -> tuple[torch.Tensor, ...]:
        """The rows so far from these, and whether each is its sequence's token at that distance."""
        rows = (tokens + distance).clamp(0, len(kv) - 1)
        is_there = positions[rows] == positions[tokens] + distance
        return rows, is_there & (states[rows] == states[tokens])

    entries = step.makes_entry().nonzero()
    member = torch.arange(step.span, device=kv.device)
    rows, is_new = neighbours(entries, member + 1 - step.span)
    earlier = positions[entries] + member + 1 - step.span
    groups = (-1, step.head_dim)
    group, place = member // step.ratio, (states[entries], earlier % length)
    values, scores = (
        new.unflatten(1, groups)[rows, group]
        .where(is_new[..., None], ring.unflatten(2, groups)[(*place, group)])
        .where(earlier[..., None] >= 0, absent)
        for new, ring, absent in ((kv, step.state.kv, 0), (gates, step.state.gates, -torch.inf))
    )
    pooled = (scores.softmax(dim=1) * values).sum(dim=1, keepdim=True)
    keys = _transformed(pooled, entries[:, 0], transform)[:, 0]
    _store_keys(target, step.slots[entries[:, 0]], keys, device)

    tokens = (positions >= 0).nonzero()[:, 0]
    kept = tokens[~neighbours(tokens, step.kept)[1]]
    place = states[kept], positions[kept] % length
    step.state.kv[place], step.state.gates[place] = kv[kept], gates[kept]


@torch.no_grad()
def write_indexer(
    inputs: IndexerInputs,
    slots: torch.Tensor,
    rotation: Rotation,
    target: IndexTarget,
    device: Device,
) -> None:
    def rotate_first_half(vectors: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        rope, nope = vectors.float().chunk(2, dim=2)
        return torch.cat([_rounded(_rotated(rope, tokens, rotation), vectors.dtype), nope], dim=2)

    tokens = (slots >= 0).nonzero()[:, 0]
    keys, weight, bias = inputs.keys[tokens, None], inputs.norm_weight, inputs.norm_bias
    normed = layer_norm(keys.float(), weight.shape, weight.float(), bias.float(), inputs.eps)
    keys = rotate_first_half(_rounded(normed, keys.dtype), tokens)
    _store_keys(target, slots[tokens], keys[:, 0], device)

    tokens = torch.arange(len(slots), device=slots.device) if inputs.every_query else tokens
    q, fp8 = rotate_first_half(inputs.q[tokens], tokens), FP8_BY_DTYPE[inputs.q_out.dtype]
    finite = q.isfinite().all(dim=2, keepdim=True)
    q = q.where(finite, 0.0)
    scales = q.abs().amax(dim=2, keepdim=True).clamp(min=QUERY_FLOOR) * (1 / fp8.largest)
    scales = _power_of_two(_ceil_exponent(scales)) if target.pow2 else scales
    inputs.q_out.view(torch.uint8)[tokens] = fp8.encode(q * scales.reciprocal())
    scales = scales.where(finite, torch.nan)[..., 0]
    inputs.weights_out[tokens] = inputs.weights[tokens] * scales * inputs.weights_scale


def _store_keys(target: Target, slots: torch.Tensor, keys: torch.Tensor, device: Device) -> None:
    if isinstance(target, Vectors):
        block_size = target.rope.shape[1]
        _store(target, (slots.long() // block_size, slots.long() % block_size), keys)
    else:
        cache, pow2 = target
        indexer.write(cache, keys, slots, device, pow2=pow2, floor=key_floor(cache.layout))


def _transformed(vectors: torch.Tensor, tokens: torch.Tensor, transform: Transform) -> torch.Tensor:
    """`vectors` are float32 `[n, heads, head_dim]`, and belong to these `tokens` of the batch."""
    norm, rotation, inverse, hadamard = transform
    if norm is not None:
        vectors = vectors * (vectors.square().mean(dim=2, keepdim=True) + norm.eps).rsqrt()
        vectors = vectors if norm.weight is None else vectors * norm.weight
    if rotation is not None:
        rope = _rotated(vectors[..., -ROPE_DIM:], tokens, rotation, inverse=inverse)
        vectors = torch.cat([vectors[..., :-ROPE_DIM], rope], dim=2)
    if hadamard:
        for _ in range(HADAMARD_DIM.bit_length() - 1):
            even, odd = vectors[..., ::2], vectors[..., 1::2]
            vectors = torch.cat([even + odd, even - odd], dim=2)
        vectors = vectors * HADAMARD_DIM**-0.5
    return vectors


def _rotated(
    rope: torch.Tensor, tokens: torch.Tensor, rotation: Rotation, *, inverse: bool = False
) -> torch.Tensor:
    positions = (rotation.positions[tokens, None].long() + rotation.offset).clamp(min=0)
    if rotation.cos is not None and rotation.sin is not None:
        positions = positions.clamp(max=len(rotation.cos) - 1)
        cos, sin = rotation.cos[positions].float(), rotation.sin[positions].float()
    else:
        assert rotation.frequencies is not None
        angles = positions[..., None].float() * rotation.frequencies
        cos, sin = angles.cos(), angles.sin()
    sin = -sin if inverse else sin
    shape, axis = ((2, PAIRS), 2) if rotation.is_neox else ((PAIRS, 2), 3)
    a, b = rope.unflatten(2, shape).unbind(axis)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=axis).flatten(2)


def _store(target: Vectors, places: _Places, vectors: torch.Tensor) -> None:
    exponents = []
    parts = vectors[..., :-ROPE_DIM], vectors[..., -ROPE_DIM:]
    for field, values in zip((target.nope, target.rope), parts, strict=True):
        if (fp8 := FP8_BY_DTYPE.get(field.dtype)) is None:
            field[places] = _rounded(values, field.dtype)
            continue
        if target.group:
            groups = values.unflatten(-1, (-1, target.group))
            exponents.append(_scale_exponents(groups, fp8))
            values = (groups * _power_of_two(-exponents[-1])[..., None]).flatten(-2)
        else:
            values = values * (values.new_ones(()) * scalar_value(target.descale)).reciprocal()
        field.view(torch.uint8)[places] = fp8.encode(values)
    if target.scales is not None:
        found = torch.cat(exponents, dim=-1)
        scales = found + E8M0_ONE if target.scales.dtype == torch.uint8 else _power_of_two(found)
        unused = target.scales.shape[2] - scales.shape[-1]
        target.scales[places] = pad(scales, (0, unused)).to(target.scales.dtype)


def _rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """float16 saturates."""
    return (values.clamp(-65504, 65504) if dtype == torch.float16 else values).to(dtype)


def _scale_exponents(groups: torch.Tensor, fp8: SmallFloat) -> torch.Tensor:
    # A NaN or an infinity must not rescale its finite neighbours.
    peaks = groups.nan_to_num(0, 0, 0).abs().amax(dim=-1)
    # On a GPU, torch would multiply by the rounded reciprocal of a scalar divisor.
    return _ceil_exponent((peaks / peaks.new_tensor(fp8.largest)).clamp(min=SCALE_FLOOR))


def _ceil_exponent(magnitudes: torch.Tensor) -> torch.Tensor:
    return ((magnitudes.view(torch.int32) + 0x7FFFFF) >> 23) - 127


def _power_of_two(exponents: torch.Tensor) -> torch.Tensor:
    return ((exponents + 127) << 23).view(torch.float32)
