"""What V3.2's and GLM-5's indexers make of their projections before they score."""

from typing import NamedTuple

import torch

QUERY_FLOOR = 1e-10
"""The least magnitude that a query's scale is made for."""


class IndexerInputs(NamedTuple):
    """RoPE is on the first 64 of 128 elements. Each step rounds to the dtype that it was given."""

    keys: torch.Tensor
    """Float `[tokens, 128]`. They get a layer norm and RoPE, and go into the cache."""
    norm_weight: torch.Tensor
    norm_bias: torch.Tensor
    eps: float
    q: torch.Tensor
    """Float `[tokens, heads, 128]`. It gets RoPE, and a scale for each head."""
    q_out: torch.Tensor
    """FP8."""
    weights: torch.Tensor
    """Float `[tokens, heads]`."""
    weights_out: torch.Tensor
    """float32: `weights`, times the head's scale, times `weights_scale`."""
    weights_scale: float
    every_query: bool
    """Otherwise the outputs of a token with a negative slot are left alone."""
