"""RoPE on queries, keys and outputs."""

import torch

from mqa_kernels.checks import FLOAT_DTYPES, check_int, check_same_device, check_tensor, check_type
from mqa_kernels.device import Backend
from mqa_kernels.formats.latent_layout import ROPE_DIM, VALUE_DIM
from mqa_kernels.latent.rotation import (
    RMSNorm,
    Rotation,
    Transform,
    check_transform,
    from_operands,
    operands,
)
from mqa_kernels.latent.vectors import Move, Vectors, check_writable, dense
from mqa_kernels.latent.write_backends import run_moves
from mqa_kernels.operators import operator


def rotate(
    x: torch.Tensor,
    rotation: Rotation,
    *,
    norm: RMSNorm | None = None,
    inverse: bool = False,
    hadamard: bool = False,
    out: torch.Tensor | None = None,
    backend: Backend | None = None,
) -> torch.Tensor:
    """Rotates the last 64 elements of float `x`, `[tokens, heads, head_dim]` or without heads.

    `norm` comes first, over each whole vector. `inverse` turns the other way. `hadamard` then mixes
    vectors of 128, as `compress` can the indexer's keys. `out` may have any float dtype, and may be
    `x` itself; otherwise the two must not overlap.
    """
    check_type("x", x, torch.Tensor)
    check_type("rotation", rotation, Rotation)
    out = x.new_empty(x.shape) if out is None else out
    _rotate(out, None if out is x else x, *operands(norm, rotation), inverse, hadamard, backend)
    return out


@operator("out")
def _rotate(
    out: torch.Tensor,
    x: torch.Tensor | None,
    weight: torch.Tensor | None,
    eps: float | None,
    positions: torch.Tensor,
    frequencies: torch.Tensor | None,
    cos: torch.Tensor | None,
    sin: torch.Tensor | None,
    offset: int,
    is_neox: bool,
    inverse: bool,
    hadamard: bool,
    backend: str | None,
) -> None:
    steps = from_operands(weight, eps, positions, frequencies, cos, sin, offset, is_neox)
    transform, given = Transform(*steps, inverse, hadamard), out if x is None else x
    heads = () if given.ndim == 2 else ("heads",)
    check_tensor("x", given, ("tokens", *heads, "head_dim"), FLOAT_DTYPES)
    check_int("head_dim", given.shape[-1], ROPE_DIM, VALUE_DIM + ROPE_DIM)
    check_tensor("out", out, given.shape, FLOAT_DTYPES)
    check_writable("out", out)
    check_same_device(given.device, out=out)
    check_transform(transform, len(given), given.shape[-1], given.device)
    if x is None and transform.norm is None and not hadamard:
        given = out = out[..., -ROPE_DIM:]  # The rest is already right.
    run_moves([Move(Vectors.of(dense(given)), Vectors.of(out), "always")], None, transform, backend)
