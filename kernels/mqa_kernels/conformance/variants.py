"""What a kernel is compiled for. Batch sizes, lengths, windows, k and splits are not part of it."""

from dataclasses import dataclass, fields, replace
from typing import ClassVar, Literal, Self, TypeAlias

import torch

from mqa_kernels.attention.plan import AttentionKernel
from mqa_kernels.device import Device
from mqa_kernels.formats.index_layout import IndexLayout
from mqa_kernels.formats.kv_layout import KVLayout
from mqa_kernels.indexer.write import KeyScales

Layout: TypeAlias = IndexLayout | KVLayout

Placement: TypeAlias = Literal["pool", "large_pool", "apart"]
"""Whole blocks end to end; the same in a large allocation; or each part in a tensor of its own."""

LARGE_POOL_BYTES = 2**31
"""In allocations below this size, Triton compiles 32-bit buffer loads for AMD GPUs."""


def pool_placement(pool: torch.Tensor, device: Device) -> Placement:
    is_large = device.is_amd and pool.untyped_storage().nbytes() >= LARGE_POOL_BYTES
    return "large_pool" if is_large else "pool"


@dataclass(frozen=True, kw_only=True)
class _Variant:
    family: ClassVar[str]
    layout: Layout
    placement: Placement = "pool"

    def __str__(self) -> str:
        """The layout, and whatever is not the default."""
        words = [_describe(self.layout)]
        for field in fields(self)[1:]:
            if (value := getattr(self, field.name)) != field.default:
                words.append(field.name if value is True else f"{field.name}={value}")
        return f"{self.family}: {', '.join(words)}".replace("torch.", "")


@dataclass(frozen=True, kw_only=True)
class IndexerVariant(_Variant):
    """Logits and top-k together, so that both get the same back end."""

    family = "indexer"
    layout: IndexLayout
    heads: int
    q: torch.dtype = torch.bfloat16
    weights: torch.dtype = torch.float32
    q_scales: bool = False

    @property
    def timed(self) -> Self:
        return self


@dataclass(frozen=True, kw_only=True)
class AttentionVariant(_Variant):
    family = "attention"
    layout: KVLayout
    heads: int
    kernel: AttentionKernel = "unified"
    q: torch.dtype = torch.bfloat16
    sinks: torch.dtype | None = None
    alibi_slopes: torch.dtype | None = None
    softcap: bool = False

    @property
    def timed(self) -> Self:
        """The variant that stands for this one in a race, which includes a prefill."""
        return replace(self, kernel="unified")


@dataclass(frozen=True, kw_only=True)
class WriteVariant(_Variant):
    family = "write"
    keys: torch.dtype = torch.bfloat16
    values: torch.dtype = torch.bfloat16
    """KV caches only."""
    key_scales: KeyScales = "pow2"
    """Index caches only."""


Reader: TypeAlias = IndexerVariant | AttentionVariant
Variant: TypeAlias = Reader | WriteVariant

FAMILIES = (IndexerVariant.family, AttentionVariant.family, WriteVariant.family)


def _describe(layout: Layout) -> str:
    if isinstance(layout, IndexLayout):
        order = "shuffled" if layout.shuffled else "plain"
        return f"{layout.format} {order} {layout.block_size}×{layout.head_dim}"
    element = layout.fp8.name if layout.fp8 else layout.dtype
    sizes = f"{layout.block_size}×{layout.kv_heads}×{layout.head_dim}"
    return f"{element} {layout.order} {sizes}" + " with token scales" * layout.token_scales
