"""Cutting a long launch into runs of its work items, between which other work can have the device.

Items are independent, so where the cuts fall never shows in a result.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import torch

from mqa_kernels.checks import Indices

Pause: TypeAlias = Callable[[], None]

# A run is about 1 ms of an H100.
ATTENTION_CHUNK_FLOPS = 400 * 10**9
LOGITS_CHUNK_FLOPS = 1000 * 10**9
TORCH_CHUNK_FLOPS = 250 * 10**6

_ALIGNED_LINES = 4
"""Triton compiles anew for items that do not start on a multiple of 16 bytes."""


def cut_chunks(flops: Indices, wave: int, budget: int) -> tuple[int, ...]:
    """The item at which each run but the first starts, when `wave` items fill the device.

    A run is the whole waves nearest to `budget`, and one at the least. A short rest joins it.
    """
    done = np.append(0, flops.cumsum(dtype=np.float64))
    cuts: list[int] = []
    start = 0
    while True:
        fitting = int(np.searchsorted(done, done[start] + budget, side="right")) - 1 - start
        size = max(1, round(fitting / wave)) * wave
        stop = start + max(size, _ALIGNED_LINES)
        if stop >= len(flops) or done[-1] - done[stop] < budget / 2:
            return tuple(cuts)
        # Rounded down, because one item over would take a wave of its own.
        start = stop - stop % _ALIGNED_LINES
        cuts.append(start)


def in_chunks(items: torch.Tensor, cuts: Sequence[int], pause: Pause) -> Iterator[torch.Tensor]:
    """Each run's items. Pauses before all but the first."""
    for number, run in enumerate(items.tensor_split(list(cuts))):
        if number:
            pause()
        yield run


class Pacer:
    """Runs for the torch back end, which has loops in place of items."""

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
