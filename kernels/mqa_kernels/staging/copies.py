"""Launches the copy kernels. Every tensor is flat int32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton

from mqa_kernels.device import Device
from mqa_kernels.launch import LaunchSettings, launch
from mqa_kernels.staging.device_code.copies import copy_in_kernel, copy_out_kernel

MAX_RESULTS = 3

_TILE = 1024


class Signals(NamedTuple):
    """Single words, as `copy_out_kernel` describes them."""

    shared_nans: torch.Tensor
    control_nans: torch.Tensor
    done: torch.Tensor
    sequence: torch.Tensor
    finished: torch.Tensor


def copy_in(
    device: Device,
    inputs: torch.Tensor,
    control: torch.Tensor,
    shared: torch.Tensor,
    tables: torch.Tensor,
    slots: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Fills `inputs` from `control`, and past its end from `shared`. Both sizes are multiples of 4.

    Returns the tables and the slots of the layer that `control` names.
    """
    layer_tables, layer_slots = torch.empty_like(tables), torch.empty_like(slots)
    launch(
        copy_in_kernel, triton.cdiv(max(len(inputs), len(tables), len(slots)), _TILE), device,
        LaunchSettings(), inputs, control, len(control) // 4, shared, len(inputs) // 4,
        layer_tables, tables, len(tables), layer_slots, slots, len(slots), _TILE,
    )  # fmt: skip
    return layer_tables, layer_slots


def copy_out(
    device: Device,
    shared: torch.Tensor,
    results: Sequence[tuple[torch.Tensor, int]],
    nan_counts: torch.Tensor,
    signals: Signals,
) -> None:
    """Each result comes with its offset in `shared`."""
    parts = [(result, offset, len(result)) for result, offset in results]
    parts += [(results[0][0], 0, 0)] * (MAX_RESULTS - len(parts))
    launch(
        copy_out_kernel, triton.cdiv(max(words for *_, words in parts), _TILE), device,
        LaunchSettings(), shared, *(argument for part in parts for argument in part),
        nan_counts, len(nan_counts), *signals, _TILE,
    )  # fmt: skip
