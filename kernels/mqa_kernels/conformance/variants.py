"""What a kernel is compiled for. Batch sizes, lengths, windows, k and splits are not part of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch

from mqa_kernels import Device
from mqa_kernels.conformance.placement import LARGE_POOL_BYTES, Placement, apart
from mqa_kernels.conformance.samples import CacheKind, Rng, Sample


@dataclass(frozen=True, kw_only=True)
class Variant:
    label: ClassVar[str]
    """Starts the variant's name, and is the `family` label of its metrics."""
    cache_kind: ClassVar[CacheKind]
    layout: Any
    placement: Placement = "pool"

    def __str__(self) -> str:
        """The layout, and whatever is not the default. Reports and crash records store this."""
        words = [self.cache_kind.describe(self.layout)]
        for field in fields(self)[1:]:
            if (value := getattr(self, field.name)) != field.default:
                if isinstance(value, type(self.layout)):
                    value = self.cache_kind.describe(value)
                words.append(field.name if value is True else f"{field.name}={value}")
        return f"{self.label}: {', '.join(words)}".replace("torch.", "")

    @property
    def timed(self) -> "ReadVariant | None":
        """The variant that is timed to rank the back ends for this one, if any is."""
        return None

    def place(self, blocks: torch.Tensor, device: Device) -> Any:
        """A cache on the device with a copy of these blocks, in this variant's placement."""
        if self.placement == "apart":
            return apart(self.cache_kind.from_blocks(self.layout, blocks), device.torch_device)
        # Only the allocation's size counts, so the padding is never touched.
        padding = LARGE_POOL_BYTES if self.placement == "large_pool" else 0
        pool = torch.empty(padding + blocks.numel(), dtype=torch.uint8, device=device.torch_device)
        copy = pool[padding:].view(blocks.shape).copy_(blocks)
        return self.cache_kind.from_blocks(self.layout, copy)


@dataclass(frozen=True, kw_only=True)
class ReadVariant(Variant, ABC):
    """A kernel that runs queries over a cache."""

    prefill_keys: ClassVar[tuple[int, int]]
    """The context of the timed prefill, on a GPU and on a CPU."""
    heads: int

    @property
    def timed(self) -> "ReadVariant":
        return self

    @abstractmethod
    def sample(self, lens: Sequence[int], rng: Rng) -> Sample:
        """A cache on the host, with random sequences of these lengths."""
