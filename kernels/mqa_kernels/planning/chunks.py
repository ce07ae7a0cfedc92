"""Cutting a long launch into chunks of work items, between which other work can have the device.

Items are independent, so where the cuts fall never shows in a result.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import torch

from mqa_kernels.checks import Indices
from mqa_kernels.planning.columns import Row

if TYPE_CHECKING:
    from mqa_kernels.planning.plan import Work

Pause: TypeAlias = Callable[[], None]

# A chunk takes about 1 ms of an H100.
ATTENTION_CHUNK_FLOPS = 400 * 10**9
LOGITS_CHUNK_FLOPS = 1000 * 10**9
TORCH_CHUNK_FLOPS = 250 * 10**6


def cut_chunks(flops: Indices, wave: int, budget: int) -> tuple[int, ...]:
    """The item at which each chunk but the first starts, when `wave` items fill the device.

    A chunk is the whole waves nearest to `budget`, and one at the least. A short rest joins it.
    """
    done = np.append(0, flops.cumsum(dtype=np.float64))
    cuts: list[int] = []
    start = 0
    while True:
        fitting = int(np.searchsorted(done, done[start] + budget, side="right")) - 1 - start
        start += max(1, round(fitting / wave)) * wave
        if start >= len(flops) or done[-1] - done[start] < budget / 2:
            return tuple(cuts)
        cuts.append(start)


def in_chunks(work: "Work", pause: Pause | None) -> Iterator[torch.Tensor]:
    """Each chunk's items. Pauses before all but the first."""
    for number, chunk in enumerate(work.items.tensor_split(work.cuts() if pause else ())):
        if number and pause:
            pause()
        yield chunk


def row_groups(rows: Row, most: int) -> Iterator[tuple[slice, int, range]]:
    """For the torch back end, which has loops in place of items: rows, their sequence and keys."""
    overlaps = (rows.start[1:] < rows.end[:-1]) & (rows.start[:-1] < rows.end[1:])
    breaks = np.flatnonzero(~overlaps | (np.diff(rows.sequence) != 0)) + 1
    for start, stop in pairwise([0, *breaks, len(rows.end)]):
        for first in range(start, stop, most):
            group = slice(first, min(first + most, stop))
            if (sequence := int(rows.sequence[first])) >= 0:
                yield group, sequence, range(rows.start[group].min(), rows.end[group].max())


class Pacer:
    """Chunks for the torch back end."""

    def __init__(self, pause: Pause | None, pair_flops: int) -> None:
        self._pause = pause
        self._pair_flops = pair_flops
        self._flops = 0

    def before(self, pairs: int) -> None:
        """Call before each step, with its rows times its keys."""
        if self._pause and self._flops >= TORCH_CHUNK_FLOPS:
            self._pause()
            self._flops = 0
        self._flops += pairs * self._pair_flops
