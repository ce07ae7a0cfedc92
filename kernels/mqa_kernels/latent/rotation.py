"""What is done to a vector before it is stored: a norm, RoPE, and the Hadamard transform."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch

from mqa_kernels.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_float,
    check_int,
    check_range,
    check_same_device,
    check_tensor,
    check_type,
    host_indices,
)
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.latent_layout import ROPE_DIM
from mqa_kernels.planning.device_rows import INDEX_DTYPES

PAIRS = ROPE_DIM // 2
HADAMARD_DIM = 128


@dataclass(frozen=True)
class Rotation:
    """RoPE for each token: pair (a, b) of 32 becomes (a·cos - b·sin, b·cos + a·sin).

    Give either `frequencies`, or `cos` and `sin`. A negative position is padding, and counts as 0.
    A position past the tables raises where that costs nothing; a kernel takes their last row.
    """

    positions: torch.Tensor
    """int32 or int64 `[tokens]`, with any stride."""
    frequencies: torch.Tensor | None = None
    """float32 `[32]`. An angle is the float32 product with the position, as in transformers."""
    _: KW_ONLY
    cos: torch.Tensor | None = None
    """Float `[max_positions, 32]`."""
    sin: torch.Tensor | None = None
    offset: int = 0
    """Added to every position."""
    is_neox: bool = False
    """Pair i is elements (i, i + 32). Otherwise it is (2i, 2i + 1)."""


@dataclass(frozen=True)
class RMSNorm:
    """x / sqrt(mean(x²) + eps), times a float `weight` `[head_dim]` if there is one."""

    weight: torch.Tensor | None = None
    eps: float = 1e-6


class Transform(NamedTuple):
    """The steps in their order. All are in float32, with no rounding between them."""

    norm: RMSNorm | None = None
    rotation: Rotation | None = None
    inverse: bool = False
    hadamard: bool = False


def check_transform(transform: Transform, tokens: int, head_dim: int, device: torch.device) -> None:
    norm, rotation, _, hadamard = transform
    if norm is not None:
        check_float("eps", norm.eps, allow_zero=True)
        if norm.weight is not None:
            check_tensor("weight", norm.weight, (head_dim,), FLOAT_DTYPES)
            check_same_device(device, weight=norm.weight)
    if rotation is not None:
        _check_rotation(rotation, tokens, device)
    if hadamard:
        check_choice("head_dim with hadamard", head_dim, [HADAMARD_DIM])


def _check_rotation(rotation: Rotation, tokens: int, device: torch.device) -> None:
    frequencies, cos, sin = rotation.frequencies, rotation.cos, rotation.sin
    check_tensor("positions", rotation.positions, (tokens,), INDEX_DTYPES)
    check_int("offset", rotation.offset, -(2**30), 2**30)
    if frequencies is not None and cos is None and sin is None:
        check_tensor("frequencies", frequencies, (PAIRS,), [torch.float32])
    elif frequencies is None and cos is not None and sin is not None:
        check_tensor("cos", cos, ("max_positions", PAIRS), FLOAT_DTYPES)
        check_int("the length of cos", len(cos), 1, 2**31 - 1)
        check_tensor("sin", sin, cos.shape, FLOAT_DTYPES)
    else:
        given = [x for x in ("frequencies", "cos", "sin") if getattr(rotation, x) is not None]
        raise InvalidArgument(f"rotation has {given}; it must have frequencies, or cos and sin")
    check_same_device(
        device, positions=rotation.positions, frequencies=frequencies, cos=cos, sin=sin
    )


def check_positions(rotation: Rotation | None, used: torch.Tensor | None = None) -> None:
    """Waits for the device, and raises if a token in use lies past the tables."""
    if rotation is not None and rotation.cos is not None:
        positions, first = host_indices("positions", rotation.positions), -rotation.offset
        if used is not None:
            positions[~used.cpu().numpy()] = first
        check_range("positions", positions.clip(first), first, first + len(rotation.cos) - 1)


def operands(
    norm: RMSNorm | None, rotation: Rotation | None
) -> tuple[Any, Any, Any, Any, Any, Any, int, bool]:
    """Both as an operator takes them."""
    weight, eps = None, None
    if norm is not None:
        check_type("norm", norm, RMSNorm)
        weight, eps = norm.weight, norm.eps
        if eps is None:  # `torch.nn.RMSNorm`'s default. To an operator it would mean no norm.
            check_float("eps", eps, allow_zero=True)
    if rotation is None:
        return weight, eps, None, None, None, None, 0, False
    check_type("rotation", rotation, Rotation)
    check_type("positions", rotation.positions, torch.Tensor)
    angles = rotation.frequencies, rotation.cos, rotation.sin
    return weight, eps, rotation.positions, *angles, rotation.offset, rotation.is_neox


def from_operands(*given: Any) -> tuple[RMSNorm | None, Rotation | None]:
    weight, eps, positions, frequencies, cos, sin, offset, is_neox = given
    rotation = Rotation(positions, frequencies, cos=cos, sin=sin, offset=offset, is_neox=is_neox)
    return None if eps is None else RMSNorm(weight, eps), None if positions is None else rotation
