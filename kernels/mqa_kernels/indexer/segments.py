"""The launches of a top-k. Rows that are few and long are cut into segments.

A row's best k are among the best k of its segments. So a first round keeps those, in column order,
and a second selects from them. The kernel does the cutting, once it knows the lengths.
"""

from dataclasses import dataclass
from math import isqrt
from typing import NamedTuple

import torch

from mqa_kernels.checks import check_int
from mqa_kernels.device import Backend, Device
from mqa_kernels.indexer.top_k_settings import TopKSettings

MAX_K = 4096
MAX_CUT_ROWS = 512
"""More rows than this fill any GPU as they are."""


class Selection(NamedTuple):
    indices: torch.Tensor
    """int32 `[rows, k]`: columns in ascending order, then -1."""
    scores: torch.Tensor
    """float32 `[rows, k]`: their logits, then -inf."""
    slots: torch.Tensor | None
    """int32 `[rows, k]`: their places in the cache, then -1. Only on request."""
    nan_counts: torch.Tensor
    """Its sum is the number of NaN logits in the rows' ranges. None of them was selected."""


@dataclass(frozen=True)
class Segments:
    k: int
    programs: int
    """In the first round. Each counts its own NaNs."""
    rounds: int
    device: Device
    settings: TopKSettings
    padding: float = -torch.inf
    """The score that goes with an index of -1."""

    @classmethod
    def of(
        cls, rows: int, width: int, k: int, device: Device, settings: TopKSettings
    ) -> "Segments":
        k = check_int("k", k, 1, MAX_K)
        # The two rounds take equally long when a segment is as long as all that a row keeps.
        size = max(isqrt(width * k), settings.block)
        if rows > MAX_CUT_ROWS or width - size - k * width // size < settings.round_cost:
            return cls(k, rows, 1, device, settings)
        most = min(isqrt(width // k) + 1, -(-width // settings.block))
        programs = min(rows + device.compute_units, rows * most)
        return cls(k, programs, 2, device, settings)

    @property
    def piles(self) -> int:
        return -(-2 * self.k // self.settings.block) * self.settings.block

    @property
    def scratch_bytes(self) -> int:
        return 8 * self.programs * (self.piles + self.k * (self.rounds - 1))


class Ranges(NamedTuple):
    """What a back end's `top_k` selects among."""

    segments: Segments
    rows: torch.Tensor
    tables: torch.Tensor
    block_size: int
    backend: Backend


def empty_selection(rows: int, k: int, counters: int, device: Device, *, slots: bool) -> Selection:
    indices = torch.empty((rows, k), dtype=torch.int32, device=device.torch_device)
    scores = torch.empty_like(indices, dtype=torch.float32)
    return Selection(
        indices, scores, torch.empty_like(indices) if slots else None, indices.new_empty(counters)
    )
