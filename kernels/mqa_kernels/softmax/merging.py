"""Where a kernel leaves its results, and the launch that joins those of split rows."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton

from mqa_kernels.device import Device
from mqa_kernels.device_code.factors import Factor
from mqa_kernels.launch import LaunchSettings, launch
from mqa_kernels.planning.plan import Work
from mqa_kernels.softmax.device_code.merge import merge_kernel


class ResultArgs(NamedTuple):
    output: torch.Tensor
    lse: torch.Tensor
    v_descale: Factor
    sinks: torch.Tensor | None
    key_lse: torch.Tensor | None = None
    """Like `lse`, but without the sink, and +inf for a row with no key."""


class PartialArgs(NamedTuple):
    outputs: torch.Tensor
    """float32 `[partials, heads, value_dim]`, each normalised over its own keys."""
    log_totals: torch.Tensor

    @classmethod
    def empty(cls, count: int, result: ResultArgs) -> "PartialArgs":
        shape = (count, *result.output.shape[1:])
        return cls(result.lse.new_empty(shape), result.lse.new_empty(shape[:2]))


@dataclass(frozen=True)
class MergeConfig:
    heads: int
    value_dim: int
    padded_value_dim: int
    step: int
    """Partial results read at once."""
    parts: int = 1
    """So many programs may share a vector's columns. Each then takes longer steps."""


def merge_planned(
    result: ResultArgs, partials: PartialArgs, work: Work, *, few_splits: bool = False
) -> None:
    """Joins the rows that the plan split. `few_splits` suits many rows in a few pieces each."""
    most_rows = work.division.group_sizes[-1]
    listed = (work.device_counts, work.merges, most_rows)
    rows = work.counts.merges * most_rows
    device, forced = work.spec.batch.device, work.division.split_kv
    _merge(result, partials, device, rows, listed, 0, forced, few_splits)


def merge_all(result: ResultArgs, partials: PartialArgs, device: Device, splits: int) -> None:
    """Joins the partial results of every row, unless it is in one piece."""
    unread = result.lse.view(torch.int32)
    rows = len(result.lse) * (splits > 1)
    _merge(result, partials, device, rows, (unread, unread, 1), splits, splits)


def _merge(
    result: ResultArgs,
    partials: PartialArgs,
    device: Device,
    most_rows: int,
    listed: tuple[torch.Tensor, torch.Tensor, int],
    fixed_splits: int,
    most_splits: int,
    few_splits: bool = False,
) -> None:
    """`most_splits` is 0 if only the device knows."""
    rows, heads, value_dim = result.output.shape
    padded = triton.next_power_of_2(value_dim)
    if padded <= 256 and not few_splits:
        config, warps, resident = MergeConfig(heads, value_dim, padded, 64), max(2, padded // 64), 8
    else:
        config, warps, resident = MergeConfig(heads, value_dim, padded, step=4, parts=8), 1, 32
    # A plan for any lengths may have many more merges than a batch needs, so programs loop.
    wave, vectors = resident * device.compute_units, most_rows * heads
    shared_up_to = 2 * wave // config.parts
    if most_splits:  # Sharing changes the order of the sum, so it must not depend on the batch.
        shared_up_to = vectors * (most_splits > 2 * config.step)
    programs = min(vectors * (config.parts if shared_up_to else 1), wave)
    arguments = (result, partials, *listed, rows, fixed_splits, shared_up_to, config)
    launch(merge_kernel, programs, device, LaunchSettings(num_warps=warps), *arguments)
