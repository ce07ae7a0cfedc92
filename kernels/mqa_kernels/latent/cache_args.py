"""A latent cache as device code takes it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from mqa_kernels.device import Device
from mqa_kernels.formats.floats import SmallFloat
from mqa_kernels.latent.cache import LatentCache, fields_of


@dataclass(frozen=True)
class Strides:
    """Of a field, in its own elements."""

    block: int
    token: int


@dataclass(frozen=True)
class CacheConfig:
    block_size: int
    head_dim: int
    code_count: int
    group: int
    """Codes that share a scale, or 0."""
    is_half: bool
    fp8: SmallFloat | None
    is_native: bool
    """The device converts this FP8 flavour itself."""
    codes: Strides
    scales: Strides
    rope: Strides

    @classmethod
    def of(cls, cache: LatentCache, device: Device) -> "CacheConfig":
        layout, token = cache.layout, cache.layout.token
        return cls(
            layout.block_size,
            layout.head_dim,
            token.codes,
            token.group,
            token.dtype == torch.float16,
            layout.fp8,
            layout.fp8 is not None and layout.fp8 == device.native_fp8,
            *(Strides(*field.stride()[:2]) for field in fields_of(cache)),
        )


class CacheArgs(NamedTuple):
    """The codes stand in for a field that the format lacks."""

    codes: torch.Tensor
    scales: torch.Tensor
    rope: torch.Tensor

    @classmethod
    def of(cls, cache: LatentCache, config: CacheConfig) -> "CacheArgs":
        codes, scales, rope = fields_of(cache)
        if config.is_native:
            codes = codes.view(cache.layout.token.dtype)
        return cls(codes, *(field if field.shape[2] else codes for field in (scales, rope)))
