"""Attention's variants, and their sample inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from mqa_kernels import AttentionKernel, Backend, KVCache, KVLayout, Scoring, write_kv
from mqa_kernels.conformance.quantized import QuantizedWriteVariant
from mqa_kernels.conformance.samples import CacheKind, Rng, Sample
from mqa_kernels.conformance.variants import ReadVariant
from mqa_kernels.conformance.writes import WriteVariant


def _describe(layout: KVLayout) -> str:
    element = layout.fp8.name if layout.fp8 else layout.dtype
    sizes = f"{layout.block_size}×{layout.kv_heads}×{layout.head_dim}"
    return f"{element} {layout.order} {sizes}" + " with token scales" * layout.token_scales


KV_CACHE = CacheKind(KVCache.from_blocks, lambda layout: layout.dtype, _describe)


@dataclass(frozen=True, kw_only=True)
class AttentionVariant(ReadVariant):
    label, cache_kind, prefill_keys = "attention", KV_CACHE, (4096, 256)
    layout: KVLayout
    kernel: AttentionKernel = "unified"
    q: torch.dtype = torch.bfloat16
    sinks: torch.dtype | None = None
    alibi_slopes: torch.dtype | None = None
    softcap: bool = False

    @property
    def timed(self) -> Self:
        """The workloads include a prefill, which only the unified kernel runs."""
        return replace(self, kernel="unified")

    def sample(self, lens: Sequence[int], rng: Rng) -> Sample:
        sample = KV_CACHE.unwritten_sample(self.layout, lens, rng)
        keys, values = rng.normal(2, sum(lens), self.layout.kv_heads, self.layout.head_dim)
        write_kv(sample.cache, keys, values, sample.used_slots, backend="torch")
        return sample

    def queries(self, rows: int, rng: Rng) -> torch.Tensor:
        # The kernels round queries to the cache's type. These lose nothing by it.
        return rng.normal(rows, self.heads, self.layout.head_dim).bfloat16().to(self.q)

    def scoring(self, device: torch.device | str) -> Scoring:
        """The same numbers on any device."""
        rng = Rng()
        sinks, slopes = rng.normal(self.heads), rng.uniform(self.heads) / 8
        return Scoring(
            softcap=2.0 * self.softcap,
            sinks=sinks.to(self.sinks).to(device) if self.sinks else None,
            alibi_slopes=slopes.to(self.alibi_slopes).to(device) if self.alibi_slopes else None,
            q_descale=0.5,
            k_descale=1.5,
            v_descale=3.0,
        )


@dataclass(frozen=True, kw_only=True)
class KVWriteVariant(WriteVariant):
    cache_kind = KV_CACHE
    layout: KVLayout
    values: torch.dtype = torch.bfloat16

    def tokens(self, count: int, rng: Rng) -> list[torch.Tensor]:
        keys, values = rng.normal(2, count, self.layout.kv_heads, self.layout.head_dim)
        return [keys.to(self.keys), values.to(self.values)]

    def write(self, cache: Any, slots: torch.Tensor, backend: Backend, *new: torch.Tensor) -> None:
        (keys, values), (k, v) = new, self._descales()
        write_kv(cache, keys, values, slots, k_descale=k, v_descale=v, backend=backend)

    def read(self, cache: KVCache, slots: torch.Tensor) -> list[torch.Tensor]:
        return [x * scale for x, scale in zip(cache.gather(slots), self._descales(), strict=True)]

    def rounding_error(self) -> float:
        fp8 = self.layout.fp8
        return 0.5 ** (fp8.mantissa_bits + 1) if fp8 else torch.finfo(self.layout.dtype).eps / 2

    def _descales(self) -> tuple[float, float]:
        return (0.5, 2.0) if self.layout.fp8 else (1.0, 1.0)


class QuantizedKVWriteVariant(QuantizedWriteVariant):
    cache_kind = KV_CACHE
