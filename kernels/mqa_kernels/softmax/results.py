"""What an attention call returns."""

from typing import NamedTuple

import torch

from mqa_kernels.formats.floats import FP8_BY_DTYPE


class Attention(NamedTuple):
    output: torch.Tensor
    """`[rows, heads, value_dim]`. A row that sees no key is 0."""
    lse: torch.Tensor
    """float32 `[rows, heads]`: the natural log of the softmax's denominator, sink included."""


def output_dtype(q: torch.Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype in FP8_BY_DTYPE else q.dtype
