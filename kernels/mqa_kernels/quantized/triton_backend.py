"""Launches the scatter kernel. Arguments arrive checked."""

from dataclasses import dataclass

import torch
import triton

from mqa_kernels.device import Device
from mqa_kernels.launch import LaunchSettings, launch
from mqa_kernels.quantized.device_code.scatter import scatter_kernel


@dataclass(frozen=True)
class ScatterConfig:
    tokens: int = 8
    elements: int = 128
    """To a program."""


def scatter(
    source: torch.Tensor,
    slots: torch.Tensor,
    target: torch.Tensor,
    token_offsets: torch.Tensor,
    element_offsets: torch.Tensor,
    device: Device,
) -> None:
    (tokens, width), config, block_size = source.shape, ScatterConfig(), len(token_offsets)
    programs = triton.cdiv(tokens, config.tokens) * triton.cdiv(width, config.elements)
    launch(
        scatter_kernel, programs, device, LaunchSettings(),
        source, slots, tokens, width, target, target.stride(0), len(target), block_size,
        token_offsets, element_offsets, config,
    )  # fmt: skip
