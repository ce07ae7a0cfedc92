"""Attention as its definition reads: one row at a time, in float64. Slow but obvious."""

import torch

from mqa_kernels.attention.cache import KVCache
from mqa_kernels.attention.scoring import Scoring, softcap_of
from mqa_kernels.checks import scalar_value
from mqa_kernels.planning.rows import Rows
from mqa_kernels.softmax.results import Attention


def reference_attention(
    q: torch.Tensor,
    cache: KVCache,
    rows: Rows,
    scoring: Scoring | None = None,
    *,
    window: int | None = None,
) -> Attention:
    """What `attend` computes."""
    scoring = scoring or Scoring()
    rows = rows if window is None else rows.windowed(window)
    q = q.double()
    _, heads, head_dim = q.shape
    kv_heads = cache.layout.kv_heads
    sinks = q.new_full((heads,), -torch.inf) if scoring.sinks is None else scoring.sinks.double()
    output, lse = q.new_empty((*q.shape[:2], cache.layout.value_dim)), q.new_empty(q.shape[:2])
    for row in range(len(rows)):
        slots = torch.from_numpy(rows.slots(row, cache.layout.block_size)).to(q.device)
        keys, values = (part.double().transpose(0, 1) for part in cache.gather(slots))
        scores = (q[row].view(kv_heads, -1, head_dim) @ keys.mT).flatten(0, 1)
        scores *= scoring.score_scale(head_dim)
        if (softcap := softcap_of(scoring)) is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if scoring.alibi_slopes is not None:
            positions = torch.arange(int(rows.starts[row]), int(rows.ends[row]), device=q.device)
            scores += scoring.alibi_slopes.double()[:, None] * (
                positions - int(rows.first_new[row])
            )
        lse[row] = torch.cat([scores, sinks[:, None]], dim=1).logsumexp(dim=1)
        weights = (scores - lse[row, :, None]).exp().unflatten(0, (kv_heads, -1))
        output[row] = (weights @ values).flatten(0, 1) * scalar_value(scoring.v_descale)
    return Attention(output, lse)
