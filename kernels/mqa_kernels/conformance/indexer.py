"""The check of an indexer variant: logits against the reference, then top-k against a sort."""

from typing import NamedTuple

import torch

from mqa_kernels.conformance.compare import Accuracy, expect_equal, expect_logits, logits_tolerance
from mqa_kernels.conformance.samples import (
    Dice,
    IndexQueries,
    Sample,
    index_queries,
    index_sample,
    place,
)
from mqa_kernels.conformance.variants import IndexerVariant
from mqa_kernels.conformance.verdicts import Check
from mqa_kernels.device import Backend, Device
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.logits import mqa_logits
from mqa_kernels.indexer.plan import plan_logits
from mqa_kernels.indexer.reference import reference_top_k
from mqa_kernels.indexer.select import plan_select, select
from mqa_kernels.planning.rows import Rows


class _Batch(NamedTuple):
    name: str
    rows: Rows
    queries: IndexQueries


def indexer_check(variant: IndexerVariant, device: Device) -> Check:
    dice = Dice()
    sample, scored, selected = (_brief if device.arch == "cpu" else _thorough)(variant, dice)
    batches = {
        name: _Batch(name, rows, index_queries(variant, len(rows), dice))
        for name, rows in (scored | {name: rows for name, (rows, _) in selected.items()}).items()
    }
    expected = {
        name: batches[name].queries.reference(sample.cache, scored[name]) for name in scored
    }
    limit = logits_tolerance(device, variant.layout)

    def check(backend: Backend) -> Accuracy:
        cache = place(variant.layout, sample.blocks, variant.placement, device)
        worst = max(
            _check_logits(batches[name], cache, backend, right, limit)
            for name, right in expected.items()
        )
        for name, (_, k) in selected.items():
            _check_selection(batches[name], cache, backend, k)
        return worst

    return check


class _Cases(NamedTuple):
    sample: Sample[IndexCache]
    scored: dict[str, Rows]
    selected: dict[str, tuple[Rows, int]]
    """With the k of each."""


def _thorough(variant: IndexerVariant, dice: Dice) -> _Cases:
    # More tiles than a pipeline has stages; whole tiles alone; an edge alone; no key.
    sample = index_sample(variant, [1339, 443, 256, 17, 0], dice)
    decode, prefill = sample.rows([1] * 5), sample.rows([14, 37, 7, 17, 1])

    def long_row(length: int) -> Rows:
        """Repeats all blocks, so it is full of ties and NaNs."""
        entries = -(-length // variant.layout.block_size)
        return Rows.decode(dice.below(len(sample.blocks), 1, entries), [length])

    scored = {
        "decode": decode,
        "decode in pairs": sample.rows([2] * 5),
        "prefill": prefill,
        "ranges": prefill.windowed(200),
    }
    selected = {
        "decode": (decode, 256),
        "ranges": (scored["ranges"], 5),
        "a long row": (long_row(30_001), 300),
        "a row in segments": (long_row(70_001), 2048),
    }
    return _Cases(sample, scored, selected)


def _brief(variant: IndexerVariant, dice: Dice) -> _Cases:
    """Nothing is compiled for a CPU, so there is less to go wrong."""
    sample = index_sample(variant, [70, 21, 0], dice)
    mixed = sample.rows([1, 5, 1]).windowed(67)
    name = "decode and prefill"
    return _Cases(sample, {name: mixed}, {name: (mixed, 20)})


def logits_of(
    queries: IndexQueries, cache: IndexCache, rows: Rows, backend: Backend, split_kv: int | None
) -> torch.Tensor:
    """On the host. Without a split, under the balanced schedule."""
    q, weights, q_scales = queries.to(cache.device)
    plan = plan_logits(
        cache,
        rows,
        heads=q.shape[1],
        split_kv=split_kv,
        schedule="legacy" if split_kv else "balanced",
        backend=backend,
    )
    return mqa_logits(q, weights, cache, plan, q_scales=q_scales).cpu()


def _check_logits(
    batch: _Batch, cache: IndexCache, backend: Backend, expected: torch.Tensor, limit: float
) -> Accuracy:
    whole, split = (logits_of(batch.queries, cache, batch.rows, backend, n) for n in (1, 3))
    accuracy = expect_logits(f"logits of {batch.name}", whole, expected, limit)
    expect_equal(f"logits of {batch.name}, split", split, whole)
    return accuracy


def _check_selection(batch: _Batch, cache: IndexCache, backend: Backend, k: int) -> None:
    """Top-k is exact in the back end's own logits, not in the reference's."""
    name, rows, queries = batch
    logits = logits_of(queries, cache, rows, backend, None)
    q, weights, q_scales = queries.to(cache.device)
    plan = plan_select(cache, rows, heads=q.shape[1], k=k, backend=backend)
    actual = select(q, weights, cache, plan, q_scales=q_scales, return_slots=True)

    best = reference_top_k(logits, rows, k)
    found, columns, size = best >= 0, best.clamp(min=0).long(), cache.layout.block_size
    blocks = torch.from_numpy(rows.block_tables[rows.sequences]).gather(1, columns // size)
    assert actual.slots is not None
    for what, given, right in (
        ("indices", actual.indices, best),
        ("scores", actual.scores, logits.gather(1, columns).where(found, -torch.inf)),
        ("slots", actual.slots, (blocks * size + columns % size).where(found, -1)),
        ("NaN count", actual.nan_counts.sum(), logits.isnan().sum()),
    ):
        expect_equal(f"top-k {what} of {name}", given, right)
