"""The indexer as its definition reads: one row at a time, in float64. Slow but obvious."""

import torch

from mqa_kernels.formats.index_layout import dequantize
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.planning.rows import Rows


def reference_logits(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: IndexCache,
    rows: Rows,
    width: int | None = None,
    *,
    q_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """What `mqa_logits` computes. Float queries are taken as they are, not quantised."""
    layout, weights = cache.layout, weights.double()
    if q_scales is not None and not layout.fp4:
        weights = weights * q_scales
    shape = (len(rows), rows.longest if width is None else width)
    logits = torch.full(shape, -torch.inf, dtype=torch.float64, device=q.device)
    for row, (start, end) in enumerate(zip(rows.starts, rows.ends, strict=True)):
        query = q[row].double()
        if q_scales is not None and layout.fp4:
            query = dequantize(layout.element, q[row], q_scales[row])
        slots = torch.from_numpy(rows.slots(row, layout.block_size)).to(q.device)
        keys = dequantize(layout.element, *cache.gather(slots))
        logits[row, start:end] = weights[row] @ (query @ keys.T).relu()
    return logits


def reference_top_k(logits: torch.Tensor, rows: Rows, k: int) -> torch.Tensor:
    """The indices that `top_k` returns."""
    indices = torch.full((len(rows), k), -1, dtype=torch.int32, device=logits.device)
    for row, (start, end) in enumerate(zip(rows.starts, rows.ends, strict=True)):
        columns = torch.arange(int(start), int(end), device=logits.device)
        columns = columns[~logits[row, columns].isnan()]
        best = columns[(logits[row, columns] + 0.0).argsort(descending=True, stable=True)[:k]]
        indices[row, : len(best)] = best.sort().values
    return indices
