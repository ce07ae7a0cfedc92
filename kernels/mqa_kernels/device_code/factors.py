"""Scales that are either numbers or tensors, with one binary for both."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Factor(NamedTuple):
    value: float
    """NaN if `stored` holds the value."""
    stored: torch.Tensor

    @classmethod
    def of(cls, scalar: float | torch.Tensor, stand_in: torch.Tensor) -> "Factor":
        """`stand_in` is any float32 tensor on the device. It is not read."""
        if isinstance(scalar, torch.Tensor):
            return cls(math.nan, scalar)
        return cls(float(scalar), stand_in)


@triton.jit
def load_factor(factor: tl.tuple) -> tl.tensor:
    return tl.load(factor.stored, factor.value != factor.value, other=factor.value)
