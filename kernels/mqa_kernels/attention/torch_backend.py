"""Attention in vectorised PyTorch, for machines without a GPU."""

import torch

from mqa_kernels.attention.cache import KVCache
from mqa_kernels.attention.plan import AttentionPlan
from mqa_kernels.attention.scoring import Scoring, softcap_of
from mqa_kernels.checks import Scalar, scalar_value
from mqa_kernels.device import Device
from mqa_kernels.formats.kv_layout import KVLayout
from mqa_kernels.planning.chunks import Pacer, Pause, row_groups
from mqa_kernels.planning.columns import Row

_ROWS_AT_ONCE = 64
_KEYS_AT_ONCE = 2048


def attend(
    q: torch.Tensor,
    cache: KVCache,
    plan: AttentionPlan,
    scoring: Scoring,
    pause: Pause | None,
    output: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    layout = cache.layout
    by_kv_head = (layout.kv_heads, plan.heads // layout.kv_heads)
    work, pacer = next(plan.work()), Pacer(pause, plan.spec.pair_flops)
    for rows, sequence, span in row_groups(work.host_rows(), _ROWS_AT_ONCE):
        row = Row(*work.rows[rows].T[..., None, None, None])
        queries = q[rows].float().unflatten(1, by_kv_head) * scoring.score_scale(layout.head_dim)
        # The sink is where the running softmax starts: some weight, and no value.
        mean = queries.new_zeros((*queries.shape[:3], layout.value_dim))
        log_total = torch.full_like(queries[..., :1], -torch.inf)
        if scoring.sinks is not None:
            log_total[:] = scoring.sinks.view(*by_kv_head, 1)
        for first in span[::_KEYS_AT_ONCE]:
            positions = torch.arange(first, min(first + _KEYS_AT_ONCE, span.stop), device=q.device)
            pacer.before(len(queries) * len(positions))
            blocks = work.tables[sequence, positions // layout.block_size].long()
            keys, values = cache.gather(blocks * layout.block_size + positions % layout.block_size)
            scores = torch.einsum("rhgd,nhd->rhgn", queries, keys)
            if (softcap := softcap_of(scoring)) is not None:
                scores = softcap * torch.tanh(scores / softcap)
            if scoring.alibi_slopes is not None:
                scores += scoring.alibi_slopes.float().view(*by_kv_head, 1) * (
                    positions - row.origin
                )
            scores.masked_fill_((positions < row.start) | (positions >= row.end), -torch.inf)

            before, log_total = log_total, log_total.logaddexp(scores.logsumexp(-1, keepdim=True))
            shift = log_total.clamp(min=torch.finfo(torch.float32).min)
            mean *= (before - shift).exp()
            mean += torch.einsum("rhgn,nhd->rhgd", (scores - shift).exp(), values)
        output[rows] = mean.flatten(1, 2) * scalar_value(scoring.v_descale)
        lse[rows] = log_total.flatten(1)


def write(
    cache: KVCache,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
    device: Device,
    k_descale: Scalar,
    v_descale: Scalar,
) -> None:
    kept = slots >= 0
    keys, *key_scales = _convert(keys[kept], cache.layout, k_descale)
    values, *value_scales = _convert(values[kept], cache.layout, v_descale)
    cache.scatter(slots[kept].long(), keys, values, *key_scales, *value_scales)


def _convert(vectors: torch.Tensor, layout: KVLayout, descale: Scalar) -> list[torch.Tensor]:
    """The vectors as the cache stores them, then their scales if it keeps any."""
    if not layout.fp8:
        if layout.dtype == torch.float16:
            vectors = vectors.float().clamp(-65504, 65504)
        return [vectors.to(layout.dtype)]
    vectors = vectors.float()
    vectors = vectors * (vectors.new_ones(()) * scalar_value(descale)).reciprocal()
    if not layout.token_scales:
        return [layout.fp8.encode(vectors)]
    peaks = vectors.nan_to_num(0, 0, 0).abs().amax(dim=2, keepdim=True)
    scales = peaks / vectors.new_tensor(layout.fp8.largest)
    return [layout.fp8.encode(vectors * scales.clamp(min=1e-12).reciprocal()), scales]
