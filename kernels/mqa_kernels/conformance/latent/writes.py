"""The variants of the kernels that write a latent cache."""

from dataclasses import dataclass
from typing import Any

import torch

from mqa_kernels import Backend, LatentCache, LatentLayout, write_latent
from mqa_kernels.conformance.latent.variants import LATENT_CACHE
from mqa_kernels.conformance.quantized import QuantizedWriteVariant
from mqa_kernels.conformance.samples import Rng
from mqa_kernels.conformance.writes import WriteVariant


@dataclass(frozen=True, kw_only=True)
class LatentWriteVariant(WriteVariant):
    cache_kind = LATENT_CACHE
    layout: LatentLayout

    def tokens(self, count: int, rng: Rng) -> list[torch.Tensor]:
        return [rng.normal(count, self.layout.head_dim).to(self.keys)]

    def write(self, cache: Any, slots: torch.Tensor, backend: Backend, *new: torch.Tensor) -> None:
        write_latent(cache, new[0], slots, kv_descale=self.descale, backend=backend)

    def read(self, cache: LatentCache, slots: torch.Tensor) -> list[torch.Tensor]:
        return [cache.gather(slots) * self.descale]

    def rounding_error(self) -> float:
        return torch.finfo(self.layout.token.dtype).eps / 2

    @property
    def descale(self) -> float:
        return 0.5 if self.layout.takes_descale else 1.0


class QuantizedLatentWriteVariant(QuantizedWriteVariant):
    cache_kind = LATENT_CACHE
