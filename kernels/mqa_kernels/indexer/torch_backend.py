"""The indexer in vectorised PyTorch, for machines without a GPU."""

import numpy as np
import torch

from mqa_kernels.checks import check_prefix_sums, host_indices
from mqa_kernels.device import Device
from mqa_kernels.formats.floats import E8M0_NAN, E8M0_ONE, MX_GROUP
from mqa_kernels.formats.index_layout import dequantize
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.segments import Ranges, Selection
from mqa_kernels.planning.chunks import Pacer, Pause, row_groups
from mqa_kernels.planning.columns import Row
from mqa_kernels.planning.plan import Work
from mqa_kernels.planning.rows import MAX_CONTEXT, Rows

_ROWS_AT_ONCE = 16
_KEYS_AT_ONCE = 2048
_GATHERED_AT_ONCE = 2**16
"""A gather takes an int64 offset for every byte that it moves."""


def logits(
    q: torch.Tensor,
    q_scales: torch.Tensor | None,
    weights: torch.Tensor,
    cache: IndexCache,
    work: Work,
    pause: Pause | None,
    out: torch.Tensor,
) -> None:
    tables, lines = work.tables, Row(*work.rows.T[..., None])
    layout, weights = cache.layout, weights.float()
    if q_scales is not None and not layout.fp4:
        weights = weights * q_scales
    pacer = Pacer(pause, work.spec.pair_flops)
    for rows, sequence, keys in row_groups(work.host_rows(), _ROWS_AT_ONCE):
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
            visible = (columns >= lines.start[rows]) & (columns < lines.end[rows])
            row, key = visible.nonzero(as_tuple=True)
            out[rows][row, columns[key] - lines.origin[rows][row, 0]] = scores[row, key]


def mask(work: Work, out: torch.Tensor) -> None:
    out.fill_(-torch.inf)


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


def gather(
    cache: IndexCache,
    tables: torch.Tensor,
    offsets: torch.Tensor,
    keys: torch.Tensor,
    scales: torch.Tensor,
) -> None:
    slots = gathered_slots(cache, tables, offsets, len(keys))
    for first in range(0, len(slots), _GATHERED_AT_ONCE):
        span = slice(first, min(first + _GATHERED_AT_ONCE, len(slots)))
        keys[span], scales[span] = cache.gather(torch.from_numpy(slots[span]).to(keys.device))


def gathered_slots(
    cache: IndexCache, tables: torch.Tensor, offsets: torch.Tensor, room: int
) -> np.ndarray:
    starts, size = host_indices("cu_seq_lens", offsets), cache.layout.block_size
    check_prefix_sums("cu_seq_lens", starts, room)
    rows = Rows.decode(tables, np.diff(starts)).checked(size, cache.num_blocks)
    return np.concatenate([starts[:0], *(rows.slots(row, size) for row in range(len(rows)))])


def top_k(logits: torch.Tensor, ranges: Ranges, result: Selection) -> None:
    segments, lines, tables, block_size = ranges.segments, Row(*ranges.rows.T), *ranges[2:4]
    columns = torch.arange(max(lines.end.tolist(), default=0), device=logits.device)
    result.nan_counts.zero_()
    for first in range(0, len(logits), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        scores = logits[rows, : len(columns)]
        visible = (columns >= lines.start[rows, None]) & (columns < lines.end[rows, None])
        result.nan_counts[0] += (visible & scores.isnan()).sum()
        # One integer orders a key by score, then by the lower column. Adding 0 turns -0 into 0.
        bits = (scores + 0.0).view(torch.int32).long()
        ranks = (bits ^ (bits >> 31) & 0x7FFFFFFF) << 32 | (MAX_CONTEXT - columns)
        eligible = visible & ~scores.isnan()
        best = ranks.masked_fill(~eligible, -(2**63)).topk(min(segments.k, len(columns))).indices
        chosen = best.where(eligible.gather(1, best), MAX_CONTEXT).sort().values
        found, chosen = chosen < MAX_CONTEXT, chosen % MAX_CONTEXT

        outputs = [
            (result.indices, chosen, -1),
            (result.scores, scores.gather(1, chosen), segments.padding),
        ]
        if result.slots is not None:
            blocks = tables[lines.sequence[rows]].gather(1, chosen // block_size)
            outputs.append((result.slots, blocks * block_size + chosen % block_size, -1))
        for output, values, padding in outputs:
            output[rows] = padding
            output[rows, : chosen.shape[1]] = values.where(found, padding)
