"""Rotation and compression as their definitions read, in float64. Slow but obvious."""

import torch

from mqa_kernels.formats.latent_layout import ROPE_DIM
from mqa_kernels.latent.rotation import PAIRS, RMSNorm, Rotation


def reference_rotate(
    x: torch.Tensor,
    rotation: Rotation,
    *,
    norm: RMSNorm | None = None,
    inverse: bool = False,
    hadamard: bool = False,
) -> torch.Tensor:
    """What `rotate` computes. A pair is a complex number, and RoPE multiplies it by another."""
    x = x.to(torch.float64, copy=True)
    if norm is not None:
        x /= (x.square().mean(dim=-1, keepdim=True) + norm.eps).sqrt()
        x *= 1 if norm.weight is None else norm.weight
    pair = torch.arange(PAIRS, device=x.device)
    real, imaginary = (pair, pair + PAIRS) if rotation.is_neox else (2 * pair, 2 * pair + 1)
    for rope, position in zip(x[..., -ROPE_DIM:], rotation.positions.tolist(), strict=True):
        turn = _turn(rotation, max(0, position + rotation.offset))
        pairs = torch.complex(rope[..., real], rope[..., imaginary])
        pairs *= turn.conj() if inverse else turn
        rope[..., real], rope[..., imaginary] = pairs.real, pairs.imag
    if hadamard:
        size = x.shape[-1]
        signs = [[(-1) ** (i & j).bit_count() for i in range(size)] for j in range(size)]
        x = x @ x.new_tensor(signs) * size**-0.5
    return x


def _turn(rotation: Rotation, position: int) -> torch.Tensor:
    if rotation.cos is not None and rotation.sin is not None:
        return torch.complex(rotation.cos[position].double(), rotation.sin[position].double())
    assert rotation.frequencies is not None
    return (1j * (position * rotation.frequencies).double()).exp()
