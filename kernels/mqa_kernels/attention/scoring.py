"""How query-key products become attention weights."""

from dataclasses import dataclass

import torch

from mqa_kernels.checks import (
    FLOAT_DTYPES,
    Scalar,
    check_float,
    check_scalar,
    check_tensor,
    scalar_value,
)


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """For a visible key j, in this order:

    s_j = softmax_scale · q_descale · k_descale · (q · k_j)
    s_j = softcap · tanh(s_j / softcap)
    s_j += alibi_slopes[head] · (j - position of the sequence's first new token)
    output = v_descale · Σ exp(s_j) v_j / (exp(sinks[head]) + Σ exp(s_j))

    The descales and the softcap may be tensors on the device, which are not checked there.
    """

    softmax_scale: float | None = None
    """The default is `head_dim ** -0.5`."""
    softcap: Scalar = 0.0
    """0 for none. A tensor must not hold 0."""
    sinks: torch.Tensor | None = None
    alibi_slopes: torch.Tensor | None = None
    q_descale: Scalar = 1.0
    k_descale: Scalar = 1.0
    v_descale: Scalar = 1.0

    def check(self, heads: int) -> None:
        if self.softmax_scale is not None:
            check_float("softmax_scale", self.softmax_scale, allow_zero=True)
        check_scalar("softcap", self.softcap, allow_zero=True)
        for name in ("q_descale", "k_descale", "v_descale"):
            check_scalar(name, getattr(self, name))
        for name, per_head in (("sinks", self.sinks), ("alibi_slopes", self.alibi_slopes)):
            if per_head is not None:
                check_tensor(name, per_head, (heads,), FLOAT_DTYPES)

    def score_scale(self, head_dim: int) -> Scalar:
        scale = head_dim**-0.5 if self.softmax_scale is None else self.softmax_scale
        return scale * scalar_value(self.q_descale) * scalar_value(self.k_descale)


def softcap_of(scoring: Scoring) -> Scalar | None:
    softcap = scalar_value(scoring.softcap)
    return softcap if isinstance(softcap, torch.Tensor) else softcap or None
