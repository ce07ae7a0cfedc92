"""Getting a plan's arrays to the device."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import torch

from mqa_kernels.checks import Indices
from mqa_kernels.device import Device


class Uploadable:
    device: Device

    @property
    def arrays(self) -> list[Indices]:
        """What the kernels read. The first holds all the block ids, or slots."""
        raise NotImplementedError

    @cached_property
    def uploaded(self) -> list[torch.Tensor]:
        return self.device.upload(*self.arrays)

    def reading(self, tensors: Sequence[torch.Tensor]) -> Self:
        """A copy whose kernels read these in place of `arrays`."""
        other = copy.copy(self)
        vars(other)["uploaded"] = list(tensors)
        return other
