"""Where a cache lies in memory, as far as that changes the compiled kernel."""

from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch

from mqa_kernels import Device

Placement: TypeAlias = Literal["pool", "large_pool", "apart"]
"""Whole blocks end to end; the same in a large allocation; or each part in a tensor of its own."""

LARGE_POOL_BYTES = 2**31
"""In allocations below this size, Triton compiles 32-bit buffer loads for AMD GPUs."""


def pool_placement(pool: torch.Tensor, device: Device) -> Placement:
    is_large = device.is_amd and pool.untyped_storage().nbytes() >= LARGE_POOL_BYTES
    return "large_pool" if is_large else "pool"


def parts_of(cache: object) -> dict[str, torch.Tensor]:
    return {name: part for name, part in vars(cache).items() if isinstance(part, torch.Tensor)}


def apart(cache: Any, device: torch.device) -> Any:
    """A copy with each part in a dense tensor. `Tensor.to` would keep a lone block's stride."""
    copies = {}
    for name, part in parts_of(cache).items():
        copies[name] = torch.empty(part.shape, dtype=part.dtype, device=device)
        copies[name].view(torch.uint8).copy_(part.view(torch.uint8))
    return replace(cache, **copies)
