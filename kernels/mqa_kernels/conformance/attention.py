"""The check of an attention variant."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from mqa_kernels.attention.attend import Attention, attend, output_dtype
from mqa_kernels.attention.cache import KVCache
from mqa_kernels.attention.plan import MAX_GROUP, PAGED_MAX_NEXT_N, plan_attention
from mqa_kernels.attention.reference import reference_attention
from mqa_kernels.attention.scoring import Scoring
from mqa_kernels.conformance.compare import Accuracy, expect_attention, expect_equal
from mqa_kernels.conformance.samples import (
    Dice,
    Sample,
    attention_queries,
    is_interpreted,
    kv_sample,
    place,
    scoring_for,
)
from mqa_kernels.conformance.variants import AttentionVariant
from mqa_kernels.conformance.verdicts import Check
from mqa_kernels.device import Backend, Device
from mqa_kernels.planning.rows import Rows


class _Shapes(NamedTuple):
    lens: list[int]
    new_rows: list[list[int]]
    """For each batch, the rows of each sequence."""
    splits: dict[int | None, tuple[int | None, ...]]
    """By window."""


def attention_check(variant: AttentionVariant, device: Device) -> Check:
    dice, shapes = Dice(), (_brief if device.arch == "cpu" else _thorough)(variant)
    sample = kv_sample(variant.layout, shapes.lens, dice)
    decoded: Any = _Decoded(sample)
    cases = []
    for rows in map(sample.rows, shapes.new_rows):
        q = attention_queries(variant, len(rows), dice)
        for window, splits in shapes.splits.items():
            right = reference_attention(
                q, decoded, rows, scoring_for(variant, "cpu"), window=window
            )
            cases += [(q, rows, {"window": window, "split_kv": n}, right) for n in splits]

    def accuracies(backend: Backend) -> Iterator[Accuracy]:
        cache = place(variant.layout, sample.blocks, variant.placement, device)
        scoring = scoring_for(variant, device.torch_device)
        for q, rows, options, right in cases:
            output, lse = attention_of(
                q, cache, rows, scoring, backend, kernel=variant.kernel, **options
            )
            what = f"{len(rows)} rows with {options}"
            yield expect_attention(f"attention of {what}", output, right.output)
            expect_equal(f"log-sum-exp of {what}", lse, right.lse, rtol=1e-5, atol=1e-4)

    return lambda backend: max(accuracies(backend))


def attention_of(
    q: torch.Tensor, cache: KVCache, rows: Rows, scoring: Scoring, backend: Backend, **options: Any
) -> Attention:
    where = cache.device.torch_device
    # The interpreter truncates to bfloat16, where every device rounds.
    dtype = torch.float32 if is_interpreted(cache.device, backend) else output_dtype(q)
    # Fresh memory could still hold another back end's right answer.
    out = torch.full(q.shape, torch.nan, dtype=dtype, device=where)
    plan = plan_attention(cache, rows, heads=q.shape[1], backend=backend, **options)
    return attend(q.to(where), cache, plan, scoring, out=out)


def _thorough(variant: AttentionVariant) -> _Shapes:
    # Whole tiles and an edge; whole tiles alone; an edge alone; no key.
    lens = [443, 256, 17, 0, 130, 65, 443]
    group = variant.heads // variant.layout.kv_heads
    if variant.kernel == "paged_decode":
        batches = [[n] * len(lens) for n in sorted({1, min(PAGED_MAX_NEXT_N, MAX_GROUP // group)})]
    else:
        # Decode rows, and runs that fill programs of 8, 16 and 128 query vectors, with a rest.
        batches = [[1, 1, 1, 1, max(2, 8 // group), max(3, 16 // group), 128 // group + 3]]
    return _Shapes(lens, batches, {None: (1, 3), 200: (1, None)})


def _brief(variant: AttentionVariant) -> _Shapes:
    """Nothing is compiled for a CPU, so there is less to go wrong."""
    counts = [1, 1, 1 if variant.kernel == "paged_decode" else 3]
    return _Shapes([70, 0, 5], [counts], {67: (2,)})


class _Decoded:
    """Stands in for a sample's cache, which the reference would decode anew for every row."""

    def __init__(self, sample: Sample[KVCache]) -> None:
        self.layout = sample.cache.layout
        self._slots = sample.slots.sort().values
        self._keys, self._values = sample.cache.gather(self._slots)

    def gather(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        places = torch.searchsorted(self._slots, slots)
        return self._keys[places], self._values[places]
