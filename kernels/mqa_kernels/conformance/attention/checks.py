"""Attention's self-check and workload: the output and log-sum-exp against the reference."""

from typing import Any, NamedTuple

import torch

import mqa_kernels as mqa
from mqa_kernels import Attention, Backend, Device, KVCache, Rows, Scoring, reference_attention
from mqa_kernels.attention.plan import MAX_GROUP, PAGED_MAX_NEXT_N
from mqa_kernels.conformance.attention.variants import AttentionVariant
from mqa_kernels.conformance.compare import Accuracy, expect_equal, expect_rows
from mqa_kernels.conformance.results import Check
from mqa_kernels.conformance.samples import Rng, Sample, is_interpreted
from mqa_kernels.conformance.timing import Run
from mqa_kernels.conformance.workloads import Batch, Workload
from mqa_kernels.softmax.results import output_dtype


class _Shapes(NamedTuple):
    lens: list[int]
    new_rows: list[list[int]]
    """For each batch, the rows of each sequence."""
    splits_by_window: dict[int | None, tuple[int | None, ...]]


def attention_check(variant: AttentionVariant, device: Device) -> Check:
    rng, shapes = Rng(), (_brief if device.arch == "cpu" else _thorough)(variant)
    sample, cases = variant.sample(shapes.lens, rng), []
    decoded: Any = _Decoded(sample)
    for rows in map(sample.rows, shapes.new_rows):
        q = variant.queries(len(rows), rng)
        for window, splits in shapes.splits_by_window.items():
            right = reference_attention(q, decoded, rows, variant.scoring("cpu"), window=window)
            cases += [(q, rows, {"window": window, "split_kv": n}, right) for n in splits]

    def check(backend: Backend) -> Accuracy:
        cache, scoring = variant.place(sample.blocks, device), variant.scoring(device.torch_device)
        accuracies, kernel = [], variant.kernel
        for q, rows, options, right in cases:
            output, lse = attention_of(q, cache, rows, scoring, backend, kernel=kernel, **options)
            what = f"{len(rows)} rows with {options}"
            accuracies.append(expect_rows(f"attention of {what}", output, right.output))
            expect_equal(f"log-sum-exp of {what}", lse, right.lse, rtol=1e-5, atol=1e-4)
        return max(accuracies)

    return check


def attention_workload(variant: AttentionVariant, batch: Batch, rng: Rng) -> Workload:
    cache, rows, checked = batch.cache, batch.rows, batch.checked
    queries = variant.queries(len(rows), rng)
    expected, _ = reference_attention(
        queries.float()[checked], batch.host_cache, batch.host_rows, variant.scoring("cpu")
    )
    q = queries.to(cache.device.torch_device)
    scoring = variant.scoring(q.device)

    def plan(backend: Backend) -> Run:
        made = mqa.plan_attention(cache, rows, heads=variant.heads, backend=backend)
        out = torch.full(q.shape, torch.nan, dtype=output_dtype(q), device=q.device)
        return lambda: mqa.attend(q, cache, made, scoring, out=out).output

    return Workload(
        rows,
        bytes=batch.key_bytes + q.nbytes + q.numel() * output_dtype(q).itemsize,
        flops=4 * int(rows.ends.sum()) * variant.heads * variant.layout.head_dim,
        plan=plan,
        check=lambda output: expect_rows(batch.name, output[checked], expected),
    )


def attention_of(
    q: torch.Tensor, cache: KVCache, rows: Rows, scoring: Scoring, backend: Backend, **options: Any
) -> Attention:
    where = cache.device.torch_device
    # The interpreter truncates to bfloat16, where every device rounds.
    dtype = torch.float32 if is_interpreted(cache.device, backend) else output_dtype(q)
    # Fresh memory could still hold another back end's right answer.
    out = torch.full(q.shape, torch.nan, dtype=dtype, device=where)
    plan = mqa.plan_attention(cache, rows, heads=q.shape[1], backend=backend, **options)
    return mqa.attend(q.to(where), cache, plan, scoring, out=out)


def _thorough(variant: AttentionVariant) -> _Shapes:
    # Whole tiles and an edge; whole tiles alone; an edge alone; no key.
    lens = [443, 256, 17, 0, 130, 65, 443]
    group = variant.heads // variant.layout.kv_heads
    if variant.kernel == "paged_decode":
        batches = [[n] * len(lens) for n in sorted({1, min(PAGED_MAX_NEXT_N, MAX_GROUP // group)})]
    else:
        # Decode rows, and prefills that fill programs of 8, 16 and 192 query vectors, and more.
        batches = [[1, 1, 1, 1, max(2, 8 // group), max(3, 16 // group), 192 // group + 3]]
    return _Shapes(lens, batches, {None: (1, 3), 200: (1, None)})


def _brief(variant: AttentionVariant) -> _Shapes:
    """Nothing is compiled for a CPU, so there is less to go wrong."""
    counts = [1, 1, 1 if variant.kernel == "paged_decode" else 3]
    return _Shapes([70, 0, 5], [counts], {67: (2,)})


class _Decoded:
    """Stands in for a sample's cache, which the reference would decode anew for every row."""

    def __init__(self, sample: Sample) -> None:
        self.layout = sample.cache.layout
        self._slots = sample.used_slots.sort().values
        self._keys, self._values = sample.cache.gather(self._slots)

    def gather(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        places = torch.searchsorted(self._slots, slots)
        return self._keys[places], self._values[places]
