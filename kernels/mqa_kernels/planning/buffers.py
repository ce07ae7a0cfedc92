"""A plan's arrays on the device, which a new step can update in place."""

import copy
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import torch

from mqa_kernels.checks import Indices
from mqa_kernels.device import Backend, Device
from mqa_kernels.planning.schedule import Schedule


class Plan(Protocol):
    """What lets one captured graph serve many steps and layers."""

    @property
    def device(self) -> Device: ...
    @property
    def backend(self) -> Backend: ...
    @property
    def schedule(self) -> Schedule: ...
    @property
    def split_kv(self) -> int: ...
    @property
    def signature(self) -> Hashable:
        """Two padded plans with the same options and signature make the same launches."""

    @property
    def graph_bytes(self) -> int:
        """The device memory that a graph of this plan keeps."""

    @property
    def is_chunked(self) -> bool:
        """Whether a call is long enough to pause for other work."""

    def padded(self) -> Self:
        """The same work, and empty work up to the next bucket. Logits may gain columns."""

    def upload(self) -> None: ...
    def update(self, other: Self) -> None:
        """Copies in the arrays of a plan with the same signature."""

    def shifted(self, first_block: torch.Tensor) -> Self:
        """For one layer of a pool that holds several."""


class Buffers:
    device: Device

    @property
    def arrays(self) -> list[Indices]:
        """What the kernels read. The first holds all the block ids, or slots."""
        raise NotImplementedError

    @cached_property
    def uploaded(self) -> list[torch.Tensor]:
        return self.device.upload(*self.arrays)

    def upload(self) -> None:
        _ = self.uploaded

    def update(self, other: Self) -> None:
        for buffer, new in zip(self.uploaded, other.uploaded, strict=True):
            buffer.copy_(new)

    def shifted(self, first: torch.Tensor) -> Self:
        ids, *others = self.uploaded
        return self.reading([ids + first, *others])

    def reading(self, tensors: Sequence[torch.Tensor]) -> Self:
        """A copy whose kernels read these in place of `arrays`."""
        other = copy.copy(self)
        vars(other)["uploaded"] = list(tensors)
        return other


def bucket(size: int) -> int:
    """Rounds up to the next of four sizes between two powers of two."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


def padded_lines(lines: Indices, filler: Indices | list[list[int]]) -> Indices:
    return np.vstack([lines, np.repeat(filler, bucket(len(lines)) - len(lines), axis=0)])


def padded_tables(tables: Indices) -> Indices:
    return np.pad(tables, [(0, bucket(size) - size) for size in tables.shape])
