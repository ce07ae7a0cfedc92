"""The latent writers' arguments as device code takes them.

Strides are run-time values inside tuples, where Triton compiles for whether 16 divides them. So
loads are wide, and a stride that grows with the batch causes no compile. None of them may be 1:
Triton makes a constant of that, and 3.6 loses a constant in a nested tuple.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton

from mqa_kernels.device_code.factors import Factor
from mqa_kernels.formats.floats import FP8_BY_DTYPE, SmallFloat
from mqa_kernels.latent.rotation import Rotation, Transform
from mqa_kernels.latent.vectors import Vectors, dense


class View(NamedTuple):
    """A tensor `[outer, inner, n]` or `[outer, n]`, and its strides. FP8 comes as bytes."""

    data: torch.Tensor
    outer: int
    inner: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "View":
        # PyTorch may report any stride for a dimension of 1.
        dims = zip(tensor.shape[:-1], tensor.stride(), strict=False)
        outer, inner, *_ = *(stride * (size != 1) for size, stride in dims), 0
        return cls(tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor, outer, inner)


class VectorArgs(NamedTuple):
    nope: View
    rope: View
    scales: View | None
    descale: Factor | None

    @classmethod
    def of(cls, vectors: Vectors) -> "VectorArgs":
        nope, rope, descale, scales, group = vectors
        takes_descale = nope.dtype in FP8_BY_DTYPE and not group
        return cls(
            View.of(nope if nope.shape[2] else rope),
            View.of(rope),
            None if scales is None else View.of(scales),
            Factor.of(descale, rope.new_empty(0, dtype=torch.float32)) if takes_descale else None,
        )


@dataclass(frozen=True)
class VectorConfig:
    inner: int
    """Heads, or a cache's block size."""
    nope_dim: int
    padded_nope_dim: int
    fp8: SmallFloat | None
    group: int

    @classmethod
    def of(cls, vectors: Vectors) -> "VectorConfig":
        _, inner, nope_dim = vectors.nope.shape
        padded = triton.next_power_of_2(max(1, nope_dim))
        return cls(inner, nope_dim, padded, FP8_BY_DTYPE.get(vectors.nope.dtype), vectors.group)


class TransformArgs(NamedTuple):
    """A step that is left out has None for its fields."""

    weight: torch.Tensor | None = None
    eps: float | None = None
    frequencies: torch.Tensor | None = None
    cos: View | None = None
    sin: View | None = None
    last_position: int | None = None


@dataclass(frozen=True)
class TransformConfig:
    is_neox: bool
    inverse: bool
    hadamard: bool


def position_args(rotation: Rotation | None) -> tuple[torch.Tensor | None, int, int]:
    """Outside any tuple, so that neither their alignment nor a value causes a compile."""
    if rotation is None:
        return None, 0, 0
    return rotation.positions, rotation.positions.stride(0), int(rotation.offset)


def transform_args(transform: Transform) -> tuple[TransformArgs, TransformConfig]:
    norm, rotation, inverse, hadamard = transform
    args = TransformArgs()
    if norm is not None:
        weight = None if norm.weight is None else dense(norm.weight)
        args = args._replace(weight=weight, eps=float(norm.eps))
    if rotation is not None and rotation.frequencies is not None:
        args = args._replace(frequencies=dense(rotation.frequencies))
    if rotation is not None and rotation.cos is not None and rotation.sin is not None:
        cos, sin = View.of(dense(rotation.cos)), View.of(dense(rotation.sin))
        args = args._replace(cos=cos, sin=sin, last_position=len(rotation.cos) - 1)
    return args, TransformConfig(bool(rotation and rotation.is_neox), inverse, hadamard)
