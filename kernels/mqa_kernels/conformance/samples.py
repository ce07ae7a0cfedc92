"""Scratch caches and queries. They are made on the host, and are the same on every machine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from mqa_kernels.attention.cache import KVCache
from mqa_kernels.attention.scoring import Scoring
from mqa_kernels.attention.write import write_kv
from mqa_kernels.checks import FLOAT_DTYPES
from mqa_kernels.conformance.variants import (
    LARGE_POOL_BYTES,
    AttentionVariant,
    IndexerVariant,
    Layout,
    Placement,
)
from mqa_kernels.device import Backend, Device
from mqa_kernels.formats.floats import E4M3FNUZ
from mqa_kernels.formats.index_layout import IndexLayout
from mqa_kernels.formats.kv_layout import KVLayout
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.reference import reference_logits
from mqa_kernels.indexer.write import quantize_queries, write_index_keys
from mqa_kernels.planning.rows import Rows

Cache = TypeVar("Cache", IndexCache, KVCache)

_FEW_HEADS = 8
"""Over fewer heads, the rounding of Hopper's FP8 sums need not average out to the tolerance. They
get small integers, whose sums are exact."""


class Dice:
    """Random numbers that leave torch's global state alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, whole: bool = False) -> torch.Tensor:
        numbers = torch.randn(shape, generator=self._generator)
        return (3 * numbers).round() if whole else numbers

    def uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self._generator)

    def below(self, limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, shape, generator=self._generator)

    def permutation(self, size: int) -> torch.Tensor:
        return torch.randperm(size, generator=self._generator)


def is_interpreted(device: Device, backend: Backend) -> bool:
    return device.arch == "cpu" and backend != "torch"


def poisoned_blocks(layout: Layout, count: int) -> torch.Tensor:
    """Blocks in which every vector and scale holds NaN."""
    element = layout.element if isinstance(layout, IndexLayout) else layout.fp8
    word = [0x80, 0x80, 0xFF, 0xFF] if element == E4M3FNUZ else [0xFF] * 4
    return torch.tensor(word, dtype=torch.uint8).repeat(count, layout.block_bytes // 4)


def parts_of(cache: IndexCache | KVCache) -> dict[str, torch.Tensor]:
    return {name: part for name, part in vars(cache).items() if isinstance(part, torch.Tensor)}


def apart(cache: Cache, device: torch.device) -> Cache:
    """A copy with each part in a dense tensor. `Tensor.to` would keep a lone block's stride."""
    copies: dict[str, Any] = {}
    for name, part in parts_of(cache).items():
        copies[name] = torch.empty(part.shape, dtype=part.dtype, device=device)
        copies[name].view(torch.uint8).copy_(part.view(torch.uint8))
    return replace(cache, **copies)


def wrap(layout: Layout, blocks: torch.Tensor) -> Any:
    if isinstance(layout, IndexLayout):
        return IndexCache.from_blocks(layout, blocks)
    return KVCache.from_blocks(layout, blocks)


def place(layout: Layout, blocks: torch.Tensor, placement: Placement, device: Device) -> Any:
    """A cache with a copy of these blocks, lying so that kernels compile as for `placement`."""
    if placement == "apart":
        return apart(wrap(layout, blocks), device.torch_device)
    # Only the allocation's size counts, so the lead is never touched.
    lead = LARGE_POOL_BYTES if placement == "large_pool" else 0
    memory = torch.empty(lead + blocks.numel(), dtype=torch.uint8, device=device.torch_device)
    return wrap(layout, memory[lead:].view(blocks.shape).copy_(blocks))


@dataclass(frozen=True)
class Sample(Generic[Cache]):
    """Random sequences in scattered blocks, with NaN in every slot that they leave unused."""

    cache: Cache
    blocks: torch.Tensor
    tables: torch.Tensor
    lens: Sequence[int]
    slots: torch.Tensor
    """Those in use."""

    def rows(self, counts: Sequence[int]) -> Rows:
        """So many causal rows at the end of each sequence."""
        return Rows.prefill(self.tables, self.lens, np.cumsum([0, *counts]))


def index_sample(variant: IndexerVariant, lens: Sequence[int], dice: Dice) -> Sample[IndexCache]:
    layout = variant.layout
    sample: Sample[IndexCache] = _unwritten(layout, lens, dice)
    keys = dice.normal(sum(lens), layout.head_dim, whole=variant.heads < _FEW_HEADS)
    write_index_keys(
        sample.cache, keys * 2 ** dice.below(2, sum(lens), 1), sample.slots, backend="torch"
    )
    if not layout.fp4:
        sample.cache.scales.mul_(dice.uniform(*sample.cache.scales.shape) + 0.5)
    return sample


def kv_sample(layout: KVLayout, lens: Sequence[int], dice: Dice) -> Sample[KVCache]:
    sample: Sample[KVCache] = _unwritten(layout, lens, dice)
    keys, values = dice.normal(2, sum(lens), layout.kv_heads, layout.head_dim)
    write_kv(sample.cache, keys, values, sample.slots, backend="torch")
    return sample


def _unwritten(layout: Layout, lens: Sequence[int], dice: Dice) -> Sample[Any]:
    size = layout.block_size
    counts = [-(-length // size) for length in lens]
    tables = torch.full((len(lens), max(counts) + 1), -1)
    # Plans point the entries that no row needs at block 0, so that one stays poisoned.
    for table, own in zip(tables, (dice.permutation(sum(counts)) + 1).split(counts), strict=True):
        table[: len(own)] = own
    slots = (tables[:, :, None] * size + torch.arange(size)).flatten(1)
    used = torch.arange(slots.shape[1]) < torch.tensor(lens)[:, None]
    blocks = poisoned_blocks(layout, sum(counts) + 1)
    return Sample(wrap(layout, blocks), blocks, tables, lens, slots[used])


class IndexQueries(NamedTuple):
    q: torch.Tensor
    weights: torch.Tensor
    q_scales: torch.Tensor | None = None

    def to(self, device: Device) -> "IndexQueries":
        where = device.torch_device
        scales = None if self.q_scales is None else self.q_scales.to(where)
        return IndexQueries(self.q.to(where), self.weights.to(where), scales)

    def of_rows(self, rows: slice | list[int]) -> "IndexQueries":
        scales = None if self.q_scales is None else self.q_scales[rows]
        q = self.q.view(torch.uint8)[rows].view(self.q.dtype)
        return IndexQueries(q, self.weights[rows], scales)

    def reference(self, cache: IndexCache, rows: Rows, width: int | None = None) -> torch.Tensor:
        """From the quantised queries, which tells the kernel's error from the format's."""
        q, scales = self.q, self.q_scales
        if q.dtype in FLOAT_DTYPES:
            q, scales = quantize_queries(q, cache.layout, backend="torch")
        return reference_logits(q, self.weights, cache, rows, width, q_scales=scales)


def index_queries(variant: IndexerVariant, rows: int, dice: Dice) -> IndexQueries:
    layout, heads = variant.layout, variant.heads
    q = dice.normal(rows, heads, layout.head_dim, whole=heads < _FEW_HEADS)
    weights = dice.normal(rows, heads).to(variant.weights)
    if variant.q == torch.uint8:
        codes, exponents = quantize_queries(q, layout, backend="torch")
        return IndexQueries(codes, weights, exponents)
    scales = dice.uniform(rows, heads) + 0.5 if variant.q_scales else None
    return IndexQueries(q.to(variant.q), weights, scales)


def attention_queries(variant: AttentionVariant, rows: int, dice: Dice) -> torch.Tensor:
    # The kernels round queries to the cache's type. These lose nothing by it.
    return dice.normal(rows, variant.heads, variant.layout.head_dim).bfloat16().to(variant.q)


def scoring_for(variant: AttentionVariant, device: torch.device | str) -> Scoring:
    """The same numbers on any device."""
    dice, heads = Dice(), variant.heads

    def per_head(numbers: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor | None:
        return None if dtype is None else numbers.to(dtype).to(device)

    return Scoring(
        softcap=2.0 * variant.softcap,
        sinks=per_head(dice.normal(heads), variant.sinks),
        alibi_slopes=per_head(dice.uniform(heads) / 8, variant.alibi_slopes),
        q_descale=0.5,
        k_descale=1.5,
        v_descale=3.0,
    )
