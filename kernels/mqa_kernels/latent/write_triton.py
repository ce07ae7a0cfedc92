"""Launches the latent writers' kernels. Arguments arrive checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton

from mqa_kernels.device import Device
from mqa_kernels.formats.floats import FP8_BY_DTYPE, SmallFloat
from mqa_kernels.formats.index_layout import IndexLayout
from mqa_kernels.formats.latent_layout import ROPE_DIM
from mqa_kernels.indexer.triton_backend import WriteConfig
from mqa_kernels.indexer.write import key_floor
from mqa_kernels.latent.compressor import Compression, IndexTarget, Target
from mqa_kernels.latent.device_code.compress import pool_kernel, store_entry_kernel
from mqa_kernels.latent.device_code.indexer_inputs import indexer_inputs_kernel
from mqa_kernels.latent.device_code.write import move_kernel
from mqa_kernels.latent.indexer_inputs import QUERY_FLOOR, IndexerInputs
from mqa_kernels.latent.rotation import Rotation, Transform
from mqa_kernels.latent.vectors import Move, Vectors
from mqa_kernels.latent.write_args import (
    VectorArgs,
    VectorConfig,
    View,
    position_args,
    transform_args,
)
from mqa_kernels.launch import LaunchSettings, launch

_POOLED_AT_ONCE = 4096
"""Elements to a program. So an entry of 128 tokens is spread over many compute units."""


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
        tokens, slots, moves[0].target.num_slots, *position_args(transform.rotation),
        *transform_args(transform), *first, *second,
    )  # fmt: skip


class StepArgs(NamedTuple):
    kv: View
    gates: View
    ape: View | None
    kv_state: View
    gate_state: View
    pooled: torch.Tensor
    """float32 `[tokens, head_dim]`. Only the rows of tokens that complete an entry are used."""


@dataclass(frozen=True)
class CompressConfig:
    ratio: int
    span: int
    head_dim: int
    padded_nope_dim: int
    ring_length: int
    kept: int
    columns: int
    """Of an entry, to a pooling program."""
    tile: int
    """Tokens to a pooling program. With only one, most programs of a prefill would be idle."""


def compress(step: Compression, transform: Transform, target: Target, device: Device) -> None:
    tokens, head_dim, state = len(step.kv), step.head_dim, step.state
    config = CompressConfig(
        ratio=step.ratio,
        span=step.span,
        head_dim=head_dim,
        padded_nope_dim=triton.next_power_of_2(head_dim - ROPE_DIM),
        ring_length=state.kv.shape[1],
        kept=step.kept,
        columns=min(head_dim, _POOLED_AT_ONCE // step.span),
        tile=max(1, step.ratio // 8),
    )
    args = StepArgs(
        View.of(step.kv),
        View.of(step.gates),
        None if step.ape is None else View.of(step.ape),
        View.of(state.kv),
        View.of(state.gates),
        state.kv.new_empty((tokens, head_dim)),
    )
    batch = (
        tokens, len(state.kv), step.state_slots, step.state_slots.stride(0),
        *position_args(step.rotation), args, config,
    )  # fmt: skip
    programs = triton.cdiv(tokens, config.tile) * (head_dim // config.columns)
    launch(pool_kernel, programs, device, LaunchSettings(), *batch)
    launch(
        store_entry_kernel, tokens, device, LaunchSettings(num_warps=2),
        *batch, step.slots, target.num_slots, *transform_args(transform), *_target_args(target),
    )  # fmt: skip


def _target_args(target: Target) -> tuple[object, object, IndexLayout | None]:
    if isinstance(target, Vectors):
        return VectorArgs.of(target), VectorConfig.of(target), None
    cache, pow2 = target
    config = WriteConfig.of(cache, pow2=pow2, floor=key_floor(cache.layout))
    return (cache.values, cache.scales), config, cache.layout


class IndexerArgs(NamedTuple):
    keys: View
    norm_weight: torch.Tensor
    norm_bias: torch.Tensor
    eps: float
    q: View
    q_out: View
    weights: torch.Tensor
    weights_out: torch.Tensor
    weights_scale: float


@dataclass(frozen=True)
class IndexerConfig:
    heads: int
    query_fp8: SmallFloat
    every_query: bool
    query_floor: float = QUERY_FLOOR
    tile: int = 16


def write_indexer(
    inputs: IndexerInputs,
    slots: torch.Tensor,
    rotation: Rotation,
    target: IndexTarget,
    device: Device,
) -> None:
    tokens, heads, _ = inputs.q.shape
    config = IndexerConfig(heads, FP8_BY_DTYPE[inputs.q_out.dtype], inputs.every_query)
    args = IndexerArgs(
        View.of(inputs.keys),
        inputs.norm_weight,
        inputs.norm_bias,
        float(inputs.eps),
        View.of(inputs.q),
        View.of(inputs.q_out),
        inputs.weights,
        inputs.weights_out,
        float(inputs.weights_scale),
    )
    programs = triton.cdiv(tokens, config.tile) + triton.cdiv(tokens * heads, config.tile)
    launch(
        indexer_inputs_kernel, programs, device, LaunchSettings(),
        tokens, slots, target.num_slots, *position_args(rotation),
        *transform_args(Transform(rotation=rotation)), args,
        *inputs.weights.stride(), *inputs.weights_out.stride(), *_target_args(target), config,
    )  # fmt: skip
