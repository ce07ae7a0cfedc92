"""Latent attention's self-checks and workload: the output and log-sum-exp against the reference."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

import mqa_kernels as mqa
from mqa_kernels import Attention, Backend, Device, KeyList, LatentCache, Rows, reference_latent
from mqa_kernels.conformance.compare import Accuracy, expect_equal, expect_rows
from mqa_kernels.conformance.latent.variants import LatentVariant, SparseVariant
from mqa_kernels.conformance.results import Check
from mqa_kernels.conformance.samples import Rng, is_interpreted
from mqa_kernels.conformance.timing import Run
from mqa_kernels.conformance.workloads import Batch, Workload
from mqa_kernels.formats.latent_layout import VALUE_DIM
from mqa_kernels.latent.plan import pair_flops
from mqa_kernels.softmax.results import output_dtype


class _Shapes(NamedTuple):
    lens: list[int]
    new_rows: list[int]
    k: int
    splits: tuple[int | None, ...]


def dense_check(variant: LatentVariant, device: Device) -> Check:
    rng, shapes = Rng(), (_brief if device.arch == "cpu" else _thorough)(variant)
    sample = variant.sample(shapes.lens, rng)
    rows = sample.rows(shapes.new_rows)
    q = variant.queries(len(rows), rng)
    right = reference_latent(q, _keys_of(sample.cache, rows), variant.scoring("cpu"))

    def check(backend: Backend) -> Accuracy:
        cache, scoring = variant.place(sample.blocks, device), variant.scoring(device.torch_device)
        sent, accuracies = q.to(device.torch_device), []
        for split_kv in shapes.splits:
            options = {"heads": variant.heads, "split_kv": split_kv}
            plan = mqa.plan_latent(cache, rows, backend=backend, **options)  # type: ignore[arg-type]
            found = mqa.attend_latent(sent, cache, plan, scoring, out=nans_for(sent, backend))
            accuracies.append(_compare(f"SplitKV {split_kv}", found, right))
        return max(accuracies)

    return check


class _Source(NamedTuple):
    variant: LatentVariant
    blocks: torch.Tensor
    rows: Rows
    positions: torch.Tensor | None
    seen: list[torch.Tensor]
    """The keys of each row."""


def sparse_check(variant: SparseVariant, device: Device) -> Check:
    rng, shapes = Rng(), (_brief if device.arch == "cpu" else _thorough)(variant)
    sources = [_source(variant, variant.is_listed, shapes, rng)]
    if variant.extra_layout:
        extra = replace(variant, layout=variant.extra_layout, placement=variant.extra_placement)
        sources.append(_source(extra, variant.extra_is_listed, shapes, rng))
    q = variant.queries(sum(shapes.new_rows), rng)
    seen = map(torch.cat, zip(*(source.seen for source in sources), strict=True))
    right = reference_latent(q, seen, variant.scoring("cpu"))

    def key_list(source: _Source, backend: Backend, split_kv: int | None) -> KeyList:
        cache, positions = source.variant.place(source.blocks, device), source.positions
        plan = mqa.plan_sparse(
            cache, source.rows, heads=variant.heads, k=shapes.k, split_kv=split_kv, backend=backend
        )
        indices = None if positions is None else positions.to(device.torch_device)
        return KeyList(cache, indices, plan=plan)

    def check(backend: Backend) -> Accuracy:
        sent, scoring = q.to(device.torch_device), variant.scoring(device.torch_device)
        accuracies = []
        for split_kv in shapes.splits:
            keys, *others = (key_list(source, backend, split_kv) for source in sources)
            out, extra_keys = nans_for(sent, backend), next(iter(others), None)
            found = mqa.attend_sparse(sent, keys, scoring, extra_keys=extra_keys, out=out)
            accuracies.append(_compare(f"SplitKV {split_kv}", found, right))
        return max(accuracies)

    return check


def latent_workload(variant: LatentVariant, batch: Batch, rng: Rng) -> Workload:
    cache, rows, checked = batch.cache, batch.rows, batch.checked
    queries, seen = variant.queries(len(rows), rng), _keys_of(batch.host_cache, batch.host_rows)
    expected, _ = reference_latent(queries.float()[checked], seen, variant.scoring("cpu"))
    q = queries.to(cache.device.torch_device)
    scoring = variant.scoring(q.device)

    def plan(backend: Backend) -> Run:
        made = mqa.plan_latent(cache, rows, heads=variant.heads, backend=backend)
        out = nans_for(q, backend)
        return lambda: mqa.attend_latent(q, cache, made, scoring, out=out).output

    return Workload(
        rows,
        bytes=batch.key_bytes + q.nbytes + q[..., :VALUE_DIM].numel() * output_dtype(q).itemsize,
        flops=int(rows.ends.sum()) * pair_flops(variant.heads, variant.layout),
        plan=plan,
        check=lambda output: expect_rows(batch.name, output[checked], expected),
    )


def nans_for(q: torch.Tensor, backend: Backend) -> torch.Tensor:
    """An output. Fresh memory could still hold another back end's right answer."""
    # The interpreter truncates to bfloat16, where every device rounds.
    dtype = torch.float32 if is_interpreted(Device.of(q.device), backend) else output_dtype(q)
    return torch.full((*q.shape[:2], VALUE_DIM), torch.nan, dtype=dtype, device=q.device)


def _source(variant: LatentVariant, is_listed: bool, shapes: _Shapes, rng: Rng) -> _Source:
    sample = variant.sample(shapes.lens, rng)
    rows = sample.rows(shapes.new_rows)
    seen = list(_keys_of(sample.cache, rows))
    if not is_listed:
        return _Source(variant, sample.blocks, rows, None, seen)
    # With repeats, and with -1 here and there.
    ends = torch.from_numpy(rows.ends)[:, None]
    positions = (rng.uniform(len(rows), shapes.k) * ends).int()
    positions[(rng.uniform(*positions.shape) < 0.1) | (ends == 0)] = -1
    chosen = [keys[own[own >= 0]] for keys, own in zip(seen, positions, strict=True)]
    return _Source(variant, sample.blocks, rows, positions, chosen)


def _keys_of(cache: LatentCache, rows: Rows) -> Iterator[torch.Tensor]:
    for row in range(len(rows)):
        yield cache.gather(torch.from_numpy(rows.slots(row, cache.layout.block_size)))


def _compare(what: str, found: Attention, right: Attention) -> Accuracy:
    # Each head is judged alone, since each has its own place in a program.
    heads = found.output.flatten(0, 1), right.output.flatten(0, 1)
    accuracy = expect_rows(f"attention with {what}", *heads)
    expect_equal(f"log-sum-exp with {what}", found.lse, right.lse, rtol=1e-5, atol=1e-4)
    return accuracy


def _thorough(variant: LatentVariant) -> _Shapes:
    """Whole tiles and an edge; whole tiles; an edge; no key; and rows that fill a wide program."""
    new_rows = [1, 1, 1, 1, 2, 64 // variant.heads + 2]
    return _Shapes([443, 256, 17, 0, 130, 321], new_rows, k=300, splits=(1, 3, None))


def _brief(variant: LatentVariant) -> _Shapes:
    """Nothing is compiled for a CPU, so there is less to go wrong."""
    return _Shapes([70, 0, 5], [1, 1, 2], k=70, splits=(2,))
