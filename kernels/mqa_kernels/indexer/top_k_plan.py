"""The host's share of top-k: cutting rows into segments, when they are few and long.

A row's best k are among the best k of its segments. So a first round keeps those, in column order,
and a second selects from them.
"""

from dataclasses import dataclass
from math import isqrt
from typing import NamedTuple

import numpy as np
import torch

from mqa_kernels.checks import Indices, check_int
from mqa_kernels.device import Backend, Device
from mqa_kernels.indexer.settings import TopKSettings
from mqa_kernels.planning.buffers import Buffers
from mqa_kernels.planning.rows import Rows

MAX_K = 4096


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
class TopKPlan(Buffers):
    rows: Rows
    k: int
    block_size: int
    device: Device
    backend: Backend
    settings: TopKSettings
    rounds: tuple[Indices, ...]
    """One or two, each with a line to a program: source row, sequence, start, end."""

    @property
    def programs(self) -> int:
        """In the first round. Each counts its own NaNs."""
        return len(self.rounds[0])

    @property
    def is_short(self) -> bool:
        _, _, starts, ends = self.rounds[0].T
        return bool((ends - starts).max(initial=0) <= self.settings.short_length)

    @property
    def piles(self) -> int:
        return -(-2 * self.k // self.settings.block) * self.settings.block

    @property
    def scratch_bytes(self) -> int:
        return 8 * self.programs * (self.piles + self.k * (len(self.rounds) - 1))

    @property
    def arrays(self) -> list[Indices]:
        return [self.rows.block_tables, *self.rounds]


def plan_top_k(
    rows: Rows, k: int, block_size: int, device: Device, backend: Backend, settings: TopKSettings
) -> TopKPlan:
    k = check_int("k", k, 1, MAX_K)
    lengths = rows.ends - rows.starts
    longest = int(lengths.max(initial=0))
    # The two rounds take equally long when a segment is as long as all that a row keeps.
    size = max(isqrt(longest * k), int(lengths.sum()) // device.compute_units, settings.block)
    if longest - size - k * longest // size < settings.round_cost:
        size = max(longest, 1)
    counts = np.maximum(-(-lengths // size), 1)
    firsts = counts.cumsum() - counts

    row = np.arange(len(rows)).repeat(counts)
    part = np.arange(len(row)) - firsts[row]
    edges = (rows.starts[row] + lengths[row] * cut // counts[row] for cut in (part, part + 1))
    rounds = [np.column_stack([row, rows.sequences[row], *edges])]
    if len(row) > len(rows):
        rounds.append(
            np.column_stack([0 * firsts, rows.sequences, firsts * k, (firsts + counts) * k])
        )
    return TopKPlan(rows, k, block_size, device, backend, settings, tuple(rounds))


def empty_selection(rows: int, k: int, counters: int, device: Device, *, slots: bool) -> Selection:
    indices = torch.empty((rows, k), dtype=torch.int32, device=device.torch_device)
    scores = torch.empty_like(indices, dtype=torch.float32)
    return Selection(
        indices, scores, torch.empty_like(indices) if slots else None, indices.new_empty(counters)
    )
