"""Launches the latent writers' kernels. Arguments arrive checked."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton

from mqa_kernels.device import Device
from mqa_kernels.latent.device_code.write import move_kernel
from mqa_kernels.latent.rotation import Transform
from mqa_kernels.latent.vectors import Move
from mqa_kernels.latent.write_args import VectorArgs, VectorConfig, transform_args
from mqa_kernels.launch import LaunchSettings, launch


@dataclass(frozen=True)
class MoveConfig:
    source: VectorConfig
    target: VectorConfig
    placing: str
    tile: int
    """Vectors to a program."""

    @classmethod
    def of(cls, move: Move) -> "MoveConfig":
        source, target = VectorConfig.of(move.source), VectorConfig.of(move.target)
        return cls(source, target, move.placing, 4 if source.nope_dim > 64 else 16)


def move(
    moves: Sequence[Move], slots: torch.Tensor | None, transform: Transform, device: Device
) -> None:
    tokens, configs = len(moves[0].source.rope), [MoveConfig.of(each) for each in moves]
    programs = sum(triton.cdiv(tokens * each.source.inner, each.tile) for each in configs)
    first, second, *_ = *(
        (VectorArgs.of(each.source), VectorArgs.of(each.target), config)
        for each, config in zip(moves, configs, strict=True)
    ), (None, None, None)  # fmt: skip
    launch(
        move_kernel, programs, device, LaunchSettings(),
        tokens, slots, moves[0].target.num_slots, *transform_args(transform), *first, *second,
    )  # fmt: skip
