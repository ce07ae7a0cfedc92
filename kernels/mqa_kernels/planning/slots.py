"""Where a write puts its tokens."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import torch

from mqa_kernels.checks import IndexLike, Indices, check_range, check_unique, host_indices
from mqa_kernels.device import Device
from mqa_kernels.errors import InvalidArgument


class Slots:
    """Checked slots, `block * block_size + position`, that every layer of a step can reuse.

    A token whose slot is -1 is skipped. No other slot may appear twice.
    """

    def __init__(self, slots: IndexLike, capacity: int, device: Device) -> None:
        self.host = host_indices("slots", slots, ("tokens",))
        self.capacity = capacity
        self.device = device
        check_range("slots", self.host, -1, min(capacity, 2**31) - 1)
        check_unique("slots", self.host[self.host >= 0])

    @classmethod
    def for_cache(cls, slots: "Slots | IndexLike", capacity: int, device: Device) -> "Slots":
        if not isinstance(slots, Slots):
            return cls(slots, capacity, device)
        if slots.capacity > capacity or slots.device != device:
            raise InvalidArgument(
                f"slots were checked for {slots.capacity} slots on {slots.device.torch_device}; "
                f"the cache has {capacity} on {device.torch_device}"
            )
        return slots

    def __len__(self) -> int:
        return len(self.host)

    @property
    def arrays(self) -> list[Indices]:
        return [self.host]

    @cached_property
    def uploaded(self) -> list[torch.Tensor]:
        return self.device.upload(self.host)

    def reading(self, tensors: Sequence[torch.Tensor]) -> Self:
        """A copy whose writes read these in place of `arrays`."""
        other = copy.copy(self)
        vars(other)["uploaded"] = list(tensors)
        return other
