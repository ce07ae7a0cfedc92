"""Latent attention in vectorised PyTorch, for machines without a GPU."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from mqa_kernels.checks import scalar_value
from mqa_kernels.formats.latent_layout import VALUE_DIM
from mqa_kernels.latent.cache import LatentCache
from mqa_kernels.latent.call import PackedTables, Results
from mqa_kernels.latent.key_list import KeyList, bounds_of
from mqa_kernels.latent.plan import LatentPlan, SparseLaunch, pair_flops
from mqa_kernels.latent.scoring import LatentScoring
from mqa_kernels.planning.chunks import Pacer, Pause, row_groups
from mqa_kernels.planning.columns import Row

_QUERIES_AT_ONCE = 1024
_KEYS_AT_ONCE = 2048

_Tile = tuple[torch.Tensor, torch.Tensor | None]
"""Keys `[n, head_dim]`, and which of them each row does not see, if there are any such."""


def dense(
    results: Results,
    q: torch.Tensor,
    cache: LatentCache,
    plan: LatentPlan,
    scoring: LatentScoring,
    pause: Pause | None,
    tables: PackedTables | None,
) -> None:
    work, pacer, size = (
        next(plan.work()),
        Pacer(pause, plan.spec.pair_flops),
        cache.layout.block_size,
    )

    def tiles(rows: slice, sequence: int, span: range) -> Iterator[_Tile]:
        row = Row(*work.rows[rows].T[..., None, None])
        table = work.tables[sequence]
        if tables is not None:
            first = int(tables.offsets[sequence])
            table = tables.entries[first:] if first >= 0 else tables.entries[:0]
        for positions in _pieces(range(span.start, min(span.stop, len(table) * size)), q.device):
            pacer.before(len(row.end) * len(positions))
            blocks = table[positions // size].long()
            exists = (blocks >= 0) & (blocks < cache.num_blocks)
            positions = positions[exists]
            keys = cache.gather(blocks[exists] * size + positions % size)
            yield keys, (positions < row.start) | (positions >= row.end)

    for rows, sequence, span in row_groups(work.host_rows(), _QUERIES_AT_ONCE // plan.heads):
        _attend(results, q, rows, tiles(rows, sequence, span), scoring)


def sparse(
    results: Results,
    q: torch.Tensor,
    lists: Sequence[KeyList],
    scoring: LatentScoring,
    how: SparseLaunch,
    pause: Pause | None,
) -> None:
    pacer = Pacer(pause, pair_flops(q.shape[1], lists[0].cache.layout))

    def tiles(own_slots: Iterable[torch.Tensor]) -> Iterator[_Tile]:
        for keys, slots in zip(lists, own_slots, strict=True):
            for piece in slots.split(_KEYS_AT_ONCE):
                pacer.before(len(piece))
                yield keys.cache.gather(piece), None

    for row, own_slots in enumerate(zip(*(_slots(keys, len(q)) for keys in lists), strict=True)):
        _attend(results, q, slice(row, row + 1), tiles(own_slots), scoring)


def _slots(keys: KeyList, rows: int) -> Iterator[torch.Tensor]:
    """Those of each row."""
    size, device = keys.cache.layout.block_size, keys.cache.data.device
    entries = None if keys.indices is None else keys.indices.flatten().long()
    work = keys.plan and next(keys.plan.work())
    for row, (first, stop, low, high) in enumerate(zip(*bounds_of(keys, rows), strict=True)):
        own = torch.arange(first, stop, device=device) if entries is None else entries[first:stop]
        own = own[(own >= low) & (own < high)]
        if work:
            table = work.tables[Row(*work.rows[row]).sequence]
            own = table[own // size].long() * size + own % size
        yield own


def _pieces(span: range, device: torch.device) -> Iterator[torch.Tensor]:
    for first in span[::_KEYS_AT_ONCE]:
        yield torch.arange(first, min(first + _KEYS_AT_ONCE, span.stop), device=device)


@torch.no_grad()
def _attend(
    results: Results, q: torch.Tensor, rows: slice, tiles: Iterable[_Tile], scoring: LatentScoring
) -> None:
    queries = q[rows].float() * scoring.score_scale()
    mean = queries.new_zeros((*queries.shape[:2], VALUE_DIM))
    log_total = peak = torch.full_like(queries[..., :1], -torch.inf)
    for keys, is_hidden in tiles:
        if not len(keys):
            continue
        scores = queries @ keys.T
        if is_hidden is not None:
            scores.masked_fill_(is_hidden, -torch.inf)
        peak = peak.maximum(scores.amax(-1, keepdim=True))
        before, log_total = log_total, log_total.logaddexp(scores.logsumexp(-1, keepdim=True))
        shift = log_total.clamp(min=torch.finfo(torch.float32).min)
        mean = mean * (before - shift).exp() + (scores - shift).exp() @ keys[:, :VALUE_DIM]

    if results.key_lse is not None:
        results.key_lse[rows] = log_total.masked_fill(log_total.isneginf(), torch.inf)[..., 0]
    if results.peaks is not None:
        results.peaks[rows] = peak[..., 0]
    if scoring.sinks is not None:
        before, log_total = log_total, log_total.logaddexp(scoring.sinks.float()[:, None])
        mean = mean * (before - log_total.clamp(min=torch.finfo(torch.float32).min)).exp()
    results.output[rows] = mean * scalar_value(scoring.kv_descale)
    results.lse[rows] = log_total[..., 0]
