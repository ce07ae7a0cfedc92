"""A decode and a prefill batch for a variant: bound by the device, yet bounded in memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from mqa_kernels.attention.attend import attend, output_dtype
from mqa_kernels.attention.plan import plan_attention
from mqa_kernels.attention.reference import reference_attention
from mqa_kernels.conformance import samples
from mqa_kernels.conformance.compare import (
    Accuracy,
    expect_attention,
    expect_logits,
    logits_tolerance,
)
from mqa_kernels.conformance.samples import Dice
from mqa_kernels.conformance.timing import Run
from mqa_kernels.conformance.variants import AttentionVariant, IndexerVariant, Reader
from mqa_kernels.device import Backend, Device
from mqa_kernels.indexer.logits import mqa_logits
from mqa_kernels.indexer.plan import plan_logits
from mqa_kernels.planning.rows import Rows

WORKLOADS = ("decode", "prefill")

_DISTINCT_BYTES = 2 << 20
_MAX_QUERY_ELEMENTS = 1 << 23


class _Scale(NamedTuple):
    pool_bytes: int
    decode_rows: int
    prefill_rows: int
    prefill_keys: dict[str, int]


_GPU = _Scale(256 << 20, 64, 1024, {"indexer": 16384, "attention": 4096})
_CPU = _Scale(2 << 20, 4, 32, {"indexer": 1024, "attention": 256})
_MIN_KEYS, _MAX_KEYS = 256, 32768


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    rows: int
    context: int
    bytes: int
    """What must cross the memory bus at the least: the keys once, the queries and the result."""
    flops: int
    plan: Callable[[Backend], Run]
    check: Callable[[torch.Tensor], Accuracy]
    """Holds some rows of a run's result against the reference."""


def workloads(variant: Reader, device: Device) -> list[Workload]:
    scale, layout, dice = _CPU if device.arch == "cpu" else _GPU, variant.layout, Dice()
    pool = _Pool(variant, device, scale.pool_bytes, dice)
    most_rows = max(4, _MAX_QUERY_ELEMENTS // (variant.heads * layout.head_dim))
    batch, new = min(scale.decode_rows, most_rows), min(scale.prefill_rows, most_rows)
    context = min(max(pool.cache.num_slots // batch, _MIN_KEYS), _MAX_KEYS)
    keys = scale.prefill_keys[variant.family]
    decode = Rows.decode(pool.tables(batch, context), [context] * batch)
    prefill = Rows.prefill(pool.tables(1, keys), [keys], [0, new])
    batches = dict(zip(WORKLOADS, (decode, prefill), strict=True))
    if isinstance(variant, IndexerVariant):
        return [_logits(name, variant, pool, rows, dice) for name, rows in batches.items()]
    return [_attention(name, variant, pool, rows, dice) for name, rows in batches.items()]


class _Pool:
    """A large cache whose blocks are copies of a few, so that the host need hold only those."""

    def __init__(self, variant: Reader, device: Device, size: int, dice: Dice) -> None:
        layout = variant.layout
        lens = [max(1, _DISTINCT_BYTES // layout.block_bytes) * layout.block_size]
        sample: Any = (
            samples.index_sample(variant, lens, dice)
            if isinstance(variant, IndexerVariant)
            else samples.kv_sample(variant.layout, lens, dice)
        )
        count = min(size // layout.block_bytes, _GPU.decode_rows * _MAX_KEYS // layout.block_size)
        self._dice = dice
        self._originals = 1 + dice.below(len(sample.blocks) - 1, max(1, count))
        blocks = sample.blocks.to(device.torch_device)[self._originals.to(device.torch_device)]
        self.cache = samples.place(layout, blocks, variant.placement, device)
        self.on_host = sample.cache

    def tables(self, batch: int, context: int) -> torch.Tensor:
        entries = -(-context // self.cache.layout.block_size)
        return self._dice.permutation(batch * entries).view(batch, -1) % len(self._originals)

    def host_rows(self, rows: Rows) -> Rows:
        """The same keys, in `on_host`."""
        return replace(rows, block_tables=self._originals.numpy()[rows.block_tables])

    def bytes_read(self, rows: Rows) -> int:
        layout = self.cache.layout
        return int(len(rows.block_tables) * rows.longest * layout.block_bytes // layout.block_size)


def _sampled(rows: Rows) -> list[int]:
    return sorted({0, len(rows) // 3, len(rows) - 1})


def _logits(name: str, variant: IndexerVariant, pool: _Pool, rows: Rows, dice: Dice) -> Workload:
    cache, some, pairs = pool.cache, _sampled(rows), int(rows.ends.sum())
    queries = samples.index_queries(variant, len(rows), dice)
    expected = queries.of_rows(some).reference(pool.on_host, pool.host_rows(rows[some]))
    q, weights, q_scales = queries.to(cache.device)
    limit = logits_tolerance(cache.device, variant.layout)

    def plan(backend: Backend) -> Run:
        made = plan_logits(cache, rows, heads=variant.heads, schedule="balanced", backend=backend)
        out = torch.full((len(rows), made.width), -torch.inf, device=q.device)
        return lambda: mqa_logits(q, weights, cache, made, q_scales=q_scales, out=out, clean=False)

    return Workload(
        name=name,
        rows=len(rows),
        context=rows.longest,
        bytes=pool.bytes_read(rows) + q.nbytes + 4 * pairs,
        flops=2 * pairs * variant.heads * variant.layout.head_dim,
        plan=plan,
        check=lambda logits: expect_logits(f"a large {name}", logits[some], expected, limit),
    )


def _attention(
    name: str, variant: AttentionVariant, pool: _Pool, rows: Rows, dice: Dice
) -> Workload:
    cache, some = pool.cache, _sampled(rows)
    queries = samples.attention_queries(variant, len(rows), dice)
    expected = reference_attention(
        queries.float()[some],
        pool.on_host,
        pool.host_rows(rows[some]),
        samples.scoring_for(variant, "cpu"),
    ).output
    q = queries.to(cache.device.torch_device)
    scoring = samples.scoring_for(variant, q.device)

    def plan(backend: Backend) -> Run:
        made = plan_attention(cache, rows, heads=variant.heads, backend=backend)
        out = torch.full(q.shape, torch.nan, dtype=output_dtype(q), device=q.device)
        return lambda: attend(q, cache, made, scoring, out=out).output

    return Workload(
        name=name,
        rows=len(rows),
        context=rows.longest,
        bytes=pool.bytes_read(rows) + q.nbytes + q.numel() * output_dtype(q).itemsize,
        flops=4 * int(rows.ends.sum()) * variant.heads * variant.layout.head_dim,
        plan=plan,
        check=lambda output: expect_attention(f"a large {name}", output[some], expected),
    )
