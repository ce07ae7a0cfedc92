"""The indexer's variants, and their sample inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import mqa_kernels as mqa
from mqa_kernels import Backend, Device, IndexCache, IndexLayout, Rows
from mqa_kernels.checks import FLOAT_DTYPES
from mqa_kernels.conformance.quantized import QuantizedWriteVariant
from mqa_kernels.conformance.samples import CacheKind, Rng, Sample
from mqa_kernels.conformance.variants import ReadVariant
from mqa_kernels.conformance.writes import WriteVariant
from mqa_kernels.formats.index_layout import dequantize
from mqa_kernels.indexer.write import KeyScales


def _describe(layout: IndexLayout) -> str:
    order = "shuffled" if layout.shuffled else "plain"
    return f"{layout.format} {order} {layout.block_size}×{layout.head_dim}"


INDEX_CACHE = CacheKind(IndexCache.from_blocks, lambda layout: layout.element.dtype, _describe)


class Queries(NamedTuple):
    q: torch.Tensor
    weights: torch.Tensor
    q_scales: torch.Tensor | None = None

    def to(self, device: Device) -> "Queries":
        where = device.torch_device
        scales = None if self.q_scales is None else self.q_scales.to(where)
        return Queries(self.q.to(where), self.weights.to(where), scales)

    def of_rows(self, rows: list[int]) -> "Queries":
        scales = None if self.q_scales is None else self.q_scales[rows]
        q = self.q.view(torch.uint8)[rows].view(self.q.dtype)
        return Queries(q, self.weights[rows], scales)

    def reference(self, cache: IndexCache, rows: Rows) -> torch.Tensor:
        """From the quantised queries, so that only the kernel's error counts, not the format's."""
        q, scales = self.q, self.q_scales
        if q.dtype in FLOAT_DTYPES:
            q, scales = mqa.quantize_queries(q, cache.layout, backend="torch")
        return mqa.reference_logits(q, self.weights, cache, rows, q_scales=scales)


@dataclass(frozen=True, kw_only=True)
class IndexerVariant(ReadVariant):
    """Logits and top-k together, so that both get the same back end."""

    label, cache_kind, prefill_keys = "indexer", INDEX_CACHE, (16384, 1024)
    layout: IndexLayout
    q: torch.dtype = torch.bfloat16
    weights: torch.dtype = torch.float32
    q_scales: bool = False

    def sample(self, lens: Sequence[int], rng: Rng) -> Sample:
        sample = INDEX_CACHE.unwritten_sample(self.layout, lens, rng)
        keys = self._vectors(rng, sum(lens)) * 2 ** rng.below(2, sum(lens), 1)
        mqa.write_index_keys(sample.cache, keys, sample.used_slots, backend="torch")
        if not self.layout.fp4:
            sample.cache.scales.mul_(rng.uniform(*sample.cache.scales.shape) + 0.5)
        return sample

    def queries(self, rows: int, rng: Rng) -> Queries:
        q = self._vectors(rng, rows, self.heads)
        weights = rng.normal(rows, self.heads).to(self.weights)
        if self.q == torch.uint8:
            codes, exponents = mqa.quantize_queries(q, self.layout, backend="torch")
            return Queries(codes, weights, exponents)
        scales = rng.uniform(rows, self.heads) + 0.5 if self.q_scales else None
        return Queries(q.to(self.q), weights, scales)

    def _vectors(self, rng: Rng, *shape: int) -> torch.Tensor:
        vectors = rng.normal(*shape, self.layout.head_dim)
        # Over few heads, the rounding of Hopper's FP8 sums may not average out to the tolerance.
        # Sums of small integers are exact.
        return (3 * vectors).round() if self.heads < 8 else vectors


@dataclass(frozen=True, kw_only=True)
class IndexWriteVariant(WriteVariant):
    cache_kind = INDEX_CACHE
    layout: IndexLayout
    key_scales: KeyScales = "pow2"

    def tokens(self, count: int, rng: Rng) -> list[torch.Tensor]:
        magnitudes = 10.0 ** (rng.below(5, count, 1) - 2)
        return [(rng.normal(count, self.layout.head_dim) * magnitudes).to(self.keys)]

    def write(self, cache: Any, slots: torch.Tensor, backend: Backend, *new: torch.Tensor) -> None:
        mqa.write_index_keys(cache, new[0], slots, key_scales=self.key_scales, backend=backend)

    def read(self, cache: IndexCache, slots: torch.Tensor) -> list[torch.Tensor]:
        return [dequantize(self.layout.element, *cache.gather(slots))]

    def rounding_error(self) -> float:
        return 0.5 ** (self.layout.element.mantissa_bits + 1)


class QuantizedIndexWriteVariant(QuantizedWriteVariant):
    cache_kind = INDEX_CACHE
