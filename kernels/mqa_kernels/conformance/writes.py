"""The self-check of a write: it stores the bytes that PyTorch stores on the host, and no others."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from mqa_kernels import Backend, Device
from mqa_kernels.conformance.compare import EXACT, Accuracy, expect_equal, expect_within
from mqa_kernels.conformance.placement import apart, parts_of
from mqa_kernels.conformance.results import Check
from mqa_kernels.conformance.samples import Rng, is_interpreted
from mqa_kernels.conformance.variants import Variant

_TOKENS = 23
_SKIPPED = [0, 9]


@dataclass(frozen=True, kw_only=True)
class WriteVariant(Variant, ABC):
    """Writes are not timed: every back end stores the same bytes, in next to no time."""

    label = "write"
    keys: torch.dtype = torch.bfloat16

    @abstractmethod
    def tokens(self, count: int, rng: Rng) -> list[torch.Tensor]:
        """Random keys, and any other tensors that a write takes."""

    @abstractmethod
    def write(self, cache: Any, slots: torch.Tensor, backend: Backend, *new: torch.Tensor) -> None:
        """Stores what `tokens` made."""

    @abstractmethod
    def read(self, cache: Any, slots: torch.Tensor) -> list[torch.Tensor]:
        """What `write` stored, decoded."""

    @abstractmethod
    def rounding_error(self) -> float:
        """The most that rounding to the format costs, as a share of a vector's largest element."""


def blocks_and_slots(variant: Variant, rng: Rng) -> tuple[torch.Tensor, torch.Tensor]:
    """Blocks full of NaN, and scattered slots in them, of which some are -1."""
    layout = variant.layout
    blocks = variant.cache_kind.nan_blocks(layout, _TOKENS // layout.block_size + 2)
    slots = rng.permutation(len(blocks) * layout.block_size)[:_TOKENS]
    slots[_SKIPPED] = -1
    return blocks, slots


def expect_same_bytes(actual: Any, right: Any) -> None:
    for name, part in parts_of(actual).items():
        expected = getattr(right, name).view(torch.uint8)
        expect_equal(f"bytes of the {name}", part.view(torch.uint8), expected)


def write_check(variant: WriteVariant, device: Device) -> Check:
    layout, rng, cpu = variant.layout, Rng(), torch.device("cpu")
    blocks, slots = blocks_and_slots(variant, rng)
    unrounded = variant.tokens(_TOKENS, rng)

    def check(backend: Backend) -> Accuracy:
        tokens = unrounded
        if is_interpreted(device, backend):  # It truncates to bfloat16, where every device rounds.
            tokens = [part.bfloat16().to(part.dtype) for part in unrounded]
        right = apart(variant.cache_kind.from_blocks(layout, blocks), cpu)
        variant.write(right, slots, "torch", *tokens)
        written = variant.place(blocks, device)
        variant.write(written, slots, backend, *(part.to(device.torch_device) for part in tokens))
        actual = apart(written, cpu)
        expect_same_bytes(actual, right)

        # The torch back end was compared with itself, so the tokens must also read back.
        for stored, given in zip(variant.read(actual, slots[slots >= 0]), tokens, strict=True):
            kept = given[slots >= 0].double()
            errors = (stored - kept).abs() / kept.abs().amax(dim=-1, keepdim=True)
            expect_within("tokens read back", errors, variant.rounding_error())
        return EXACT

    return check
