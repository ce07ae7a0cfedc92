"""Latent attention as its definition reads: one row at a time, in float64. Slow but obvious."""

from collections.abc import Iterable

import torch

from mqa_kernels.checks import scalar_value
from mqa_kernels.formats.latent_layout import VALUE_DIM
from mqa_kernels.latent.scoring import LatentScoring
from mqa_kernels.softmax.results import Attention


def reference_latent(
    q: torch.Tensor, keys: Iterable[torch.Tensor], scoring: LatentScoring
) -> Attention:
    """What `attend_latent` and `attend_sparse` compute.

    `keys` has, for each row, the keys `[n, head_dim]` that it sees, as `LatentCache.gather` gives.
    """
    q = q.double()
    sinks = q.new_full(q.shape[1:2], -torch.inf) if scoring.sinks is None else scoring.sinks
    output, lse = q.new_empty((*q.shape[:2], VALUE_DIM)), q.new_empty(q.shape[:2])
    for row, seen in zip(range(len(q)), keys, strict=True):
        scores = q[row] @ seen.double().T * scoring.score_scale()
        lse[row] = torch.cat([scores, sinks.double()[:, None]], dim=1).logsumexp(dim=1)
        values = seen.double()[:, :VALUE_DIM] * scalar_value(scoring.kv_descale)
        output[row] = (scores - lse[row, :, None]).exp() @ values
    return Attention(output, lse)
