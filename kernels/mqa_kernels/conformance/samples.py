"""Scratch caches. They are made on the host, and are the same on every machine."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mqa_kernels import Backend, Device, Rows


class Rng:
    """Seeded random numbers that leave torch's global state alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator)

    def uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self._generator)

    def below(self, limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, shape, generator=self._generator)

    def permutation(self, size: int) -> torch.Tensor:
        return torch.randperm(size, generator=self._generator)


def is_interpreted(device: Device, backend: Backend) -> bool:
    return device.arch == "cpu" and backend != "torch"


class Sample(NamedTuple):
    """Sequences in scattered blocks, with NaN in every slot that they leave unused."""

    cache: Any
    blocks: torch.Tensor
    tables: torch.Tensor
    lens: Sequence[int]
    used_slots: torch.Tensor

    def rows(self, counts: Sequence[int]) -> Rows:
        """So many causal rows at the end of each sequence."""
        return Rows.prefill(self.tables, self.lens, np.cumsum([0, *counts]))


class CacheKind(NamedTuple):
    """A family's kind of cache. Each function takes a layout first."""

    from_blocks: Callable[[Any, torch.Tensor], Any]
    element_dtype: Callable[[Any], torch.dtype]
    describe: Callable[[Any], str]

    def nan_blocks(self, layout: Any, count: int) -> torch.Tensor:
        """Blocks in which every vector and scale holds NaN."""
        is_fnuz = self.element_dtype(layout) == torch.float8_e4m3fnuz
        word = [0x80, 0x80, 0xFF, 0xFF] if is_fnuz else [0xFF] * 4
        return torch.tensor(word, dtype=torch.uint8).repeat(count, layout.block_bytes // 4)

    def unwritten_sample(self, layout: Any, lens: Sequence[int], rng: Rng) -> Sample:
        size = layout.block_size
        counts = [-(-length // size) for length in lens]
        tables = torch.full((len(lens), max(counts) + 1), -1)
        # Block 0 keeps its NaNs, because plans point unused table entries at it.
        block_ids = rng.permutation(sum(counts)) + 1
        for table, own in zip(tables, block_ids.split(counts), strict=True):
            table[: len(own)] = own
        slots = (tables[:, :, None] * size + torch.arange(size)).flatten(1)
        used = torch.arange(slots.shape[1]) < torch.tensor(lens)[:, None]
        blocks = self.nan_blocks(layout, sum(counts) + 1)
        return Sample(self.from_blocks(layout, blocks), blocks, tables, lens, slots[used])
