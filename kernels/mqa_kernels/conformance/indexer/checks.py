"""The indexer's self-check and workload: logits against the reference, top-k against a sort."""

from typing import NamedTuple

import torch

import mqa_kernels as mqa
from mqa_kernels import Backend, Device, IndexCache, IndexLayout, Rows, mqa_logits
from mqa_kernels.conformance.compare import Accuracy, expect_equal, expect_within
from mqa_kernels.conformance.indexer.variants import IndexerVariant, Queries
from mqa_kernels.conformance.results import Check
from mqa_kernels.conformance.samples import Rng, Sample
from mqa_kernels.conformance.timing import Run
from mqa_kernels.conformance.workloads import Batch, Workload
from mqa_kernels.formats.floats import E8M0_NAN, MX_GROUP


class _Cases(NamedTuple):
    sample: Sample
    rows: dict[str, Rows]
    scored: list[str]
    """The batches whose logits are compared with the reference."""
    k: dict[str, int]
    """For the batches whose top-k is checked."""


def indexer_check(variant: IndexerVariant, device: Device) -> Check:
    rng, limit = Rng(), logits_tolerance(device, variant.layout)
    sample, rows, scored, ks = (_brief if device.arch == "cpu" else _thorough)(variant, rng)
    queries = {name: variant.queries(len(batch), rng) for name, batch in rows.items()}
    if variant.layout.fp4:
        _spread_scales(sample.cache, queries, rng)
    expected = {name: queries[name].reference(sample.cache, rows[name]) for name in scored}

    def check(backend: Backend) -> Accuracy:
        cache, accuracies = variant.place(sample.blocks, device), []
        for name, right in expected.items():
            whole, split = (logits_of(queries[name], cache, rows[name], backend, n) for n in (1, 3))
            accuracies.append(_expect_logits(f"logits of {name}", whole, right, limit))
            expect_equal(f"logits of {name}, split", split, whole)
        for name, k in ks.items():
            _check_top_k(name, queries[name], cache, rows[name], backend, k)
        return max(accuracies)

    return check


def logits_workload(variant: IndexerVariant, batch: Batch, rng: Rng) -> Workload:
    cache, rows, heads, checked = batch.cache, batch.rows, variant.heads, batch.checked
    queries, pairs = variant.queries(len(rows), rng), int(rows.ends.sum())
    expected = queries.of_rows(checked).reference(batch.host_cache, batch.host_rows)
    q, weights, scales = queries.to(cache.device)
    limit = logits_tolerance(cache.device, variant.layout)

    def plan(backend: Backend) -> Run:
        made = mqa.plan_logits(cache, rows, heads=heads, schedule="balanced", backend=backend)
        out = torch.full((len(rows), rows.longest), -torch.inf, device=q.device)
        return lambda: mqa_logits(q, weights, cache, made, q_scales=scales, out=out, clean=False)

    return Workload(
        rows,
        bytes=batch.key_bytes + q.nbytes + 4 * pairs,
        flops=2 * pairs * heads * variant.layout.head_dim,
        plan=plan,
        check=lambda logits: _expect_logits(batch.name, logits[checked], expected, limit),
    )


def logits_tolerance(device: Device, layout: IndexLayout) -> float:
    # Hopper's FP8 units accumulate with about 13 bits.
    return 1e-5 if device.arch == "cpu" or layout.fp4 else 1e-3


def logits_of(
    queries: Queries, cache: IndexCache, rows: Rows, backend: Backend, split_kv: int | None = None
) -> torch.Tensor:
    """On the host. Without a split, under the balanced schedule."""
    q, weights, q_scales = queries.to(cache.device)
    schedule: mqa.Schedule = "legacy" if split_kv else "balanced"
    plan = mqa.plan_logits(
        cache, rows, heads=q.shape[1], split_kv=split_kv, schedule=schedule, backend=backend
    )
    return mqa_logits(q, weights, cache, plan, q_scales=q_scales).cpu()


def _thorough(variant: IndexerVariant, rng: Rng) -> _Cases:
    # More tiles than a pipeline has stages; whole tiles alone; an edge alone; no key.
    sample = variant.sample([1339, 443, 256, 17, 0], rng)
    prefill = sample.rows([14, 37, 7, 17, 1])
    rows = {"decode": sample.rows([1] * 5), "decode in pairs": sample.rows([2] * 5)}
    rows |= {"prefill": prefill, "ranges": prefill.windowed(200)}
    scored, ks = [*rows], {"decode": 256, "ranges": 5}
    # These repeat all blocks, the unwritten one too, so they are full of ties and NaNs.
    for name, length, k in (("a long row", 30_001, 300), ("a row in segments", 70_001, 2048)):
        table = rng.below(len(sample.blocks), 1, -(-length // variant.layout.block_size))
        rows[name], ks[name] = Rows.decode(table, [length]), k
    return _Cases(sample, rows, scored, ks)


def _brief(variant: IndexerVariant, rng: Rng) -> _Cases:
    """Nothing is compiled for a CPU, so there is less to go wrong."""
    sample, name = variant.sample([70, 21, 0], rng), "decode and prefill"
    return _Cases(sample, {name: sample.rows([1, 5, 1]).windowed(67)}, [name], {name: 20})


def _spread_scales(cache: IndexCache, queries: dict[str, Queries], rng: Rng) -> None:
    """Shrinks a few groups of FP4. Vectors whose scales lie far apart take a path of their own."""
    scales = cache.scales
    is_shrunk = (rng.uniform(*scales.shape) < 0.01) & (scales != E8M0_NAN)
    scales -= (is_shrunk * rng.below(6, *scales.shape)).to(torch.uint8)
    for q, _, q_scales in queries.values():
        if q_scales is None:
            q[0, 0, :MX_GROUP] /= 64
        else:
            q_scales[0, 0, 0] -= 6


def _expect_logits(what: str, actual: torch.Tensor, right: torch.Tensor, limit: float) -> Accuracy:
    """The same -inf mask, and every error within `limit` as a share of the largest logit."""
    actual, inside = actual.cpu().double(), right.isfinite()
    expect_equal(f"{what}, outside the rows", actual.where(~inside, 0), right.where(~inside, 0))
    return expect_within(what, (actual - right)[inside].abs() / right[inside].abs().max(), limit)


def _check_top_k(
    name: str, queries: Queries, cache: IndexCache, rows: Rows, backend: Backend, k: int
) -> None:
    """Top-k is exact in the back end's own logits, not in the reference's."""
    logits = logits_of(queries, cache, rows, backend)
    q, weights, q_scales = queries.to(cache.device)
    plan = mqa.plan_select(cache, rows, heads=q.shape[1], k=k, backend=backend)
    actual = mqa.select(q, weights, cache, plan, q_scales=q_scales, return_slots=True)

    best = mqa.reference_top_k(logits, rows, k)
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
