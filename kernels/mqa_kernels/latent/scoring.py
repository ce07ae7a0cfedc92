"""How products with latent keys become attention weights."""

from dataclasses import dataclass

import torch

from mqa_kernels.checks import FLOAT_DTYPES, Scalar, check_scalar, check_tensor, scalar_value


@dataclass(frozen=True, kw_only=True)
class LatentScoring:
    """With k_j = kv_descale · key j:

    s_j = softmax_scale · q_descale · (q · k_j)
    output = Σ exp(s_j) k_j[:512] / (exp(sinks[head]) + Σ exp(s_j))

    The three scales may be tensors on the device, which are not checked there.
    """

    softmax_scale: Scalar
    """The model's own. It has no default, because no model uses `576 ** -0.5`."""
    sinks: torch.Tensor | None = None
    q_descale: Scalar = 1.0
    kv_descale: Scalar = 1.0

    def check(self, heads: int) -> None:
        check_scalar("softmax_scale", self.softmax_scale, allow_zero=True)
        check_scalar("q_descale", self.q_descale)
        check_scalar("kv_descale", self.kv_descale)
        if self.sinks is not None:
            check_tensor("sinks", self.sinks, (heads,), FLOAT_DTYPES)

    def score_scale(self) -> Scalar:
        scales = self.softmax_scale, self.q_descale, self.kv_descale
        softmax_scale, q_descale, kv_descale = map(scalar_value, scales)
        return softmax_scale * q_descale * kv_descale
