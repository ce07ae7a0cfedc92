"""Latent attention's variants, and their sample inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mqa_kernels import LatentCache, LatentLayout, LatentScoring, write_latent
from mqa_kernels.conformance.placement import Placement
from mqa_kernels.conformance.samples import CacheKind, Rng, Sample
from mqa_kernels.conformance.variants import ReadVariant


def _describe(layout: LatentLayout) -> str:
    return f"{layout.format} {layout.block_size}×{layout.head_dim}"


LATENT_CACHE = CacheKind(LatentCache.from_blocks, lambda layout: layout.token.dtype, _describe)


@dataclass(frozen=True, kw_only=True)
class LatentVariant(ReadVariant):
    """Dense attention."""

    label, cache_kind, prefill_keys = "latent", LATENT_CACHE, (4096, 256)
    layout: LatentLayout
    q: torch.dtype = torch.bfloat16
    sinks: torch.dtype | None = None

    def sample(self, lens: Sequence[int], rng: Rng) -> Sample:
        sample = LATENT_CACHE.unwritten_sample(self.layout, lens, rng)
        # Each group of 64 has its own magnitude, so that a scale in the wrong place shows.
        shape = (sum(lens), self.layout.head_dim // 64)
        keys = rng.normal(*shape, 64) * (rng.below(4, *shape, 1) - 2).exp2()
        write_latent(sample.cache, keys.flatten(1), sample.used_slots, backend="torch")
        return sample

    def queries(self, rows: int, rng: Rng) -> torch.Tensor:
        # The kernels round queries to 16 bits. These lose nothing by it.
        return rng.normal(rows, self.heads, self.layout.head_dim).bfloat16().to(self.q)

    def scoring(self, device: torch.device | str) -> LatentScoring:
        """The same numbers on any device."""
        sinks = Rng().normal(self.heads).to(self.sinks).to(device) if self.sinks else None
        return LatentScoring(softmax_scale=0.1, sinks=sinks, q_descale=0.5, kv_descale=1.5)


@dataclass(frozen=True, kw_only=True)
class SparseVariant(LatentVariant):
    """Attention over positions of one cache or two."""

    label = "sparse"
    is_listed: bool = True
    """Otherwise a row attends to its whole range."""
    extra_layout: LatentLayout | None = None
    extra_placement: Placement = "pool"
    extra_is_listed: bool = False

    @property
    def timed(self) -> LatentVariant:
        """Both kernels have one body, so one ranking serves them."""
        return LatentVariant(
            layout=self.layout, placement=self.placement, heads=self.heads, q=self.q
        )
