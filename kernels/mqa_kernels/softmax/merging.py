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
    """While programs are to spare, so many share a vector's columns, and take longer steps."""


def merge_planned(result: ResultArgs, partials: PartialArgs, work: Work, fixed_splits: int) -> None:
    """Joins the rows that the plan split, or all rows if each has `fixed_splits`."""
    most_rows = work.division.group_sizes[-1]
    listed = (work.device_counts, work.merges, most_rows)
    rows = work.counts.merges * most_rows
    _merge(result, partials, work.spec.batch.device, rows, listed, fixed_splits)


def merge_all(result: ResultArgs, partials: PartialArgs, device: Device, splits: int) -> None:
    """Joins the partial results of every row, unless it is in one piece."""
    unread = result.lse.view(torch.int32)
    _merge(result, partials, device, len(result.lse) * (splits > 1), (unread, unread, 1), splits)


def _merge(
    result: ResultArgs,
    partials: PartialArgs,
    device: Device,
    most_rows: int,
    listed: tuple[torch.Tensor, torch.Tensor, int],
    fixed_splits: int,
) -> None:
    rows, heads, value_dim = result.output.shape
    padded = triton.next_power_of_2(value_dim)
    if padded <= 256:
        config, warps, resident = MergeConfig(heads, value_dim, padded, 64), max(2, padded // 64), 8
    else:
        config, warps, resident = MergeConfig(heads, value_dim, padded, step=4, parts=8), 1, 32
    # A plan for any lengths may have many more merges than a batch needs, so programs loop.
    programs = min(most_rows * heads * config.parts, resident * device.compute_units)
    arguments = (result, partials, *listed, rows, fixed_splits, config)
    launch(merge_kernel, programs, device, LaunchSettings(num_warps=warps), *arguments)
