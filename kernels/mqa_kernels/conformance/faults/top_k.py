"""Faults of top-k. They need no cache."""

from collections.abc import Sequence

import torch

from mqa_kernels.conformance.compare import expect_equal
from mqa_kernels.conformance.samples import Dice, is_interpreted
from mqa_kernels.device import Backend, Device
from mqa_kernels.indexer.top_k import top_k
from mqa_kernels.indexer.top_k_plan import Selection


def radix_bin_overflows(_: object, device: Device, backend: Backend) -> None:
    rising, order = 1 + torch.arange(16_385) * 2.0**-20, Dice().permutation(16_385)
    best, rows = torch.arange(14_337, 16_385), 1 if is_interpreted(device, backend) else 33
    chosen = _select(rising, [16_385] * rows, 2048, device, backend).indices
    expect_equal("indices", chosen, best)
    chosen = _select(rising[order], [16_385] * rows, 2048, device, backend).indices
    expect_equal("indices, permuted", chosen, order.argsort()[best].sort().values)
    chosen = _select(rising, [2047, 2048, 2049], 2048, device, backend).indices
    expect_equal("lengths near k", chosen, [[*range(2047), -1], [*range(2048)], [*range(1, 2049)]])


def ties_follow_thread_order(_: object, device: Device, backend: Backend) -> None:
    logits = torch.zeros(4096)
    logits[::2], logits[4000] = -0.0, 1
    for rows in (1, 5):
        chosen = _select(logits, [4096] * rows, 4, device, backend).indices
        expect_equal(f"indices of {rows} rows", chosen, [0, 1, 2, 4000])


def nan_becomes_an_index(_: object, device: Device, backend: Backend) -> None:
    nan = torch.nan
    selection = _select(torch.tensor([nan, 1, nan, -2, nan, nan]), [6], 4, device, backend)
    expect_equal("indices", selection.indices, [1, 3, -1, -1])
    expect_equal("NaN count", selection.nan_counts.sum(), 4)


def _select(
    row: torch.Tensor, ends: Sequence[int], k: int, device: Device, backend: Backend
) -> Selection:
    """From a copy of `row` for each end."""
    logits = row.repeat(len(ends), 1).to(device.torch_device)
    return top_k(logits, [0] * len(ends), ends, k, backend=backend)
