"""The indexer in vectorised PyTorch, for machines without a GPU."""

import numpy as np
import torch

from mqa_kernels.device import Device
from mqa_kernels.formats.floats import E8M0_NAN, E8M0_ONE, MX_GROUP
from mqa_kernels.formats.index_layout import dequantize
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.plan import LogitsPlan
from mqa_kernels.indexer.top_k_plan import Selection, TopKPlan
from mqa_kernels.planning.chunks import Pacer, Pause
from mqa_kernels.planning.rows import MAX_CONTEXT
from mqa_kernels.planning.schedule import Groups

_ROWS_AT_ONCE = 16
_KEYS_AT_ONCE = 2048


def logits(
    q: torch.Tensor,
    q_scales: torch.Tensor | None,
    weights: torch.Tensor,
    cache: IndexCache,
    plan: LogitsPlan,
    pause: Pause | None,
    out: torch.Tensor,
) -> None:
    tables, _, bounds = plan.uploaded
    layout, weights = cache.layout, weights.float()
    if q_scales is not None and not layout.fp4:
        weights = weights * q_scales
    pacer = Pacer(pause, plan.pair_flops)
    for rows, sequence, keys in Groups.of(plan.rows, _ROWS_AT_ONCE).spans():
        queries = q[rows].double()
        if q_scales is not None and layout.fp4:
            queries = dequantize(layout.element, q[rows], q_scales[rows])
        for first in keys[::_KEYS_AT_ONCE]:
            stop = min(first + _KEYS_AT_ONCE, keys.stop)
            pacer.before(len(queries) * (stop - first))
            columns = torch.arange(first, stop, device=q.device)
            blocks = tables[sequence, columns // layout.block_size].long()
            codes, scales = cache.gather(blocks * layout.block_size + columns % layout.block_size)
            # Sums of such short products are exact in float64, so their order cannot show.
            if layout.fp4:
                vectors, scales = (
                    dequantize(layout.element, codes, scales),
                    torch.ones_like(scales[:, :1]),
                )
            else:
                vectors = layout.element.decode(codes).double()
            scores = (
                _sum_heads((queries @ vectors.T).float().relu_() * weights[rows, :, None])
                * scales.T
            )
            visible = (columns >= bounds[rows, :1]) & (columns < bounds[rows, 1:])
            out[rows, first:stop] = torch.where(visible, scores, out[rows, first:stop])


def _sum_heads(terms: torch.Tensor) -> torch.Tensor:
    """Sums `[rows, heads, keys]` in an order that, unlike torch.sum's, ignores rows and keys."""
    heads = terms.shape[1]
    while heads > 1:
        half = heads // 2
        terms[:, :half] += terms[:, heads - half : heads]
        heads -= half
    return terms[:, 0]


def write(
    cache: IndexCache,
    keys: torch.Tensor,
    slots: torch.Tensor | None,
    device: Device,
    *,
    pow2: bool,
    floor: float,
) -> None:
    layout = cache.layout
    slots = torch.arange(len(keys), device=keys.device) if slots is None else slots.long()
    keys, slots = keys[slots >= 0].float(), slots[slots >= 0]
    groups = keys.unflatten(1, (-1, MX_GROUP if layout.fp4 else layout.head_dim))
    finite = groups.isfinite().all(dim=2, keepdim=True)
    groups = groups.where(finite, 0.0)
    peaks = groups.abs().amax(dim=2, keepdim=True).clamp(min=floor)
    # On a GPU, torch would multiply by the rounded reciprocal of a scalar divisor.
    scales = peaks / peaks.new_tensor(layout.element.largest)
    exponents = (scales.view(torch.int32) + 0x7FFFFF) >> 23
    if pow2:
        scales = (exponents << 23).view(torch.float32)
    codes = layout.element.encode((groups * scales.reciprocal()).flatten(1))
    if layout.fp4:
        exponents = exponents.where(finite, E8M0_NAN).flatten(1).to(torch.uint8)
        scales = torch.nn.functional.pad(exponents, (0, 4 - exponents.shape[1]), value=E8M0_ONE)
    else:
        scales = scales.where(finite, torch.nan).flatten(1)
    cache.scatter(slots, codes, scales)


def top_k(logits: torch.Tensor, plan: TopKPlan, result: Selection) -> None:
    columns = torch.arange(plan.rows.longest, device=logits.device)
    tables, bounds = plan.device.upload(
        plan.rows.block_tables, np.stack([plan.rows.starts, plan.rows.ends])
    )
    result.nan_counts.zero_()
    for first in range(0, len(logits), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        scores = logits[rows, : len(columns)]
        visible = (columns >= bounds[0, rows, None]) & (columns < bounds[1, rows, None])
        result.nan_counts[0] += (visible & scores.isnan()).sum()
        # One integer orders a key by score, then by the lower column. Adding 0 turns -0 into 0.
        bits = (scores + 0.0).view(torch.int32).long()
        ranks = (bits ^ (bits >> 31) & 0x7FFFFFFF) << 32 | (MAX_CONTEXT - columns)
        eligible = visible & ~scores.isnan()
        best = ranks.masked_fill(~eligible, -(2**63)).topk(min(plan.k, len(columns))).indices
        chosen = best.where(eligible.gather(1, best), MAX_CONTEXT).sort().values
        found, chosen = chosen < MAX_CONTEXT, chosen % MAX_CONTEXT

        outputs = [
            (result.indices, chosen, -1),
            (result.scores, scores.gather(1, chosen), -torch.inf),
        ]
        if result.slots is not None:
            own_tables = tables[torch.from_numpy(plan.rows.sequences[rows]).to(tables.device)]
            blocks = own_tables.gather(1, chosen // plan.block_size)
            outputs.append((result.slots, blocks * plan.block_size + chosen % plan.block_size, -1))
        for output, values, padding in outputs:
            output[rows] = padding
            output[rows, : chosen.shape[1]] = values.where(found, padding)
