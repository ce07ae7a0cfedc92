"""Where a write puts its tokens."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from mqa_kernels.checks import (
    IndexLike,
    Indices,
    check_range,
    check_same_device,
    check_tensor,
    check_unique,
    checks_wait,
    host_indices,
)
from mqa_kernels.device import Backend, Device
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.planning.device_rows import INDEX_DTYPES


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

    def repeated(self, places: Indices) -> Self:
        """A copy with the slots at these places, which may recur. Place -1 gives slot -1."""
        other = copy.copy(self)
        vars(other).pop("uploaded", None)
        other.host = np.append(self.host, -1)[places]
        return other

    def reading(self, tensors: Sequence[torch.Tensor]) -> Self:
        """A copy whose writes read these in place of `arrays`."""
        other = copy.copy(self)
        vars(other)["uploaded"] = list(tensors)
        return other


@dataclass(frozen=True)
class DeviceSlots:
    """The caller's int32 or int64 slots `[tokens]`, which a write reads on the device.

    A token whose slot is negative or past the cache is skipped. A slot that appears twice ends up
    undefined, and harms no other: engines send their padding to one slot.
    """

    slots: torch.Tensor

    def __len__(self) -> int:
        return self.slots.shape[0]

    def check(self, capacity: int) -> None:
        """Waits for the device, and raises if a slot lies past a cache of so many."""
        check_range("slots", host_indices("slots", self.slots).clip(-1), -1, capacity - 1)


def slots_tensor(slots: Slots | DeviceSlots | IndexLike, cache: Any) -> torch.Tensor:
    """Slots of any other kind are checked on the host first."""
    if isinstance(slots, DeviceSlots):
        return slots.slots
    return Slots.for_cache(slots, cache.num_slots, cache.device).uploaded[0]


def check_slots(slots: torch.Tensor, capacity: int, device: Device, backend: Backend) -> None:
    check_tensor("slots", slots, ("tokens",), INDEX_DTYPES)
    check_same_device(device.torch_device, slots=slots)
    if checks_wait() or backend == "torch":
        DeviceSlots(slots).check(capacity)
