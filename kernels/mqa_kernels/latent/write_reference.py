"""Rotation and compression as their definitions read, in float64. Slow but obvious."""

from dataclasses import replace

import torch

from mqa_kernels.formats.latent_layout import ROPE_DIM
from mqa_kernels.latent.compressor import overlap
from mqa_kernels.latent.rotation import PAIRS, RMSNorm, Rotation


@torch.no_grad()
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
    angles = (position * rotation.frequencies).double()
    return torch.complex(angles.cos(), angles.sin())  # A complex `exp` on a GPU would need NVRTC.


def reference_compress(
    kv: torch.Tensor,
    gates: torch.Tensor,
    *,
    ratio: int,
    rotation: Rotation,
    norm: RMSNorm,
    ape: torch.Tensor | None = None,
    hadamard: bool = False,
) -> torch.Tensor:
    """The entries `[tokens // ratio, head_dim]` that `compress` makes of one whole sequence."""
    count, head_dim = len(kv) // ratio, kv.shape[1] // overlap(ratio)
    kv, gates = (x[: count * ratio].double().unflatten(0, (count, ratio)) for x in (kv, gates))
    both = torch.stack([kv, gates if ape is None else gates + ape])
    pooled = kv.new_empty((count, head_dim))
    for entry in range(count):
        members = both[:, entry, :, -head_dim:]
        if overlap(ratio) == 2 and entry > 0:
            members = torch.cat([both[:, entry - 1, :, :head_dim], members], dim=1)
        pooled[entry] = (members[1].softmax(dim=0) * members[0]).sum(dim=0)
    firsts = replace(rotation, positions=rotation.positions[: count * ratio : ratio])
    return reference_rotate(pooled, firsts, norm=norm, hadamard=hadamard)
