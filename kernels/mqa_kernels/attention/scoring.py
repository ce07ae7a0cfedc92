"""How query-key products become attention weights."""

from dataclasses import dataclass

import torch

from mqa_kernels.checks import FLOAT_DTYPES, check_float, check_tensor


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """For a visible key j, in this order:

    s_j = softmax_scale · q_descale · k_descale · (q · k_j)
    s_j = softcap · tanh(s_j / softcap)
    s_j += alibi_slopes[head] · (j - position of the sequence's first new token)
    output = v_descale · Σ exp(s_j) v_j / (exp(sinks[head]) + Σ exp(s_j))
    """

    softmax_scale: float | None = None
    """The default is `head_dim ** -0.5`."""
    softcap: float = 0.0
    """0 for none."""
    sinks: torch.Tensor | None = None
    alibi_slopes: torch.Tensor | None = None
    q_descale: float = 1.0
    k_descale: float = 1.0
    v_descale: float = 1.0

    def check(self, heads: int) -> None:
        if self.softmax_scale is not None:
            check_float("softmax_scale", self.softmax_scale, allow_zero=True)
        check_float("softcap", self.softcap, allow_zero=True)
        for name in ("q_descale", "k_descale", "v_descale"):
            check_float(name, getattr(self, name))
        for name, per_head in (("sinks", self.sinks), ("alibi_slopes", self.alibi_slopes)):
            if per_head is not None:
                check_tensor(name, per_head, (heads,), FLOAT_DTYPES)

    def score_scale(self, head_dim: int) -> float:
        scale = head_dim**-0.5 if self.softmax_scale is None else self.softmax_scale
        return float(scale * self.q_descale * self.k_descale)
