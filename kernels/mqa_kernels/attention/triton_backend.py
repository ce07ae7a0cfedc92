"""Launches the attention kernels, Triton's or Gluon's. Arguments arrive checked and contiguous."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from mqa_kernels.attention.cache import KVCache
from mqa_kernels.attention.device_code import piece
from mqa_kernels.attention.device_code.merge import merge_kernel
from mqa_kernels.attention.device_code.paged_decode import paged_decode_kernel
from mqa_kernels.attention.device_code.unified import unified_kernel
from mqa_kernels.attention.device_code.write import write_kernel
from mqa_kernels.attention.plan import AttentionPlan
from mqa_kernels.attention.scoring import Scoring, softcap_of
from mqa_kernels.checks import Scalar
from mqa_kernels.device import Device
from mqa_kernels.device_code.factors import Factor
from mqa_kernels.device_code.jit import in_gluon
from mqa_kernels.formats.floats import FP8_BY_DTYPE, SmallFloat
from mqa_kernels.launch import LaunchSettings, launch
from mqa_kernels.planning.chunks import Pause, in_chunks


class CacheArgs(NamedTuple):
    k: torch.Tensor
    v: torch.Tensor  # Not `values`, which Triton's tuples use themselves.
    k_scales: torch.Tensor | None
    v_scales: torch.Tensor | None


class ScoringArgs(NamedTuple):
    scale: float
    q_descale: Factor
    k_descale: Factor
    softcap: Factor | None
    alibi_slopes: torch.Tensor | None


class ResultArgs(NamedTuple):
    output: torch.Tensor
    lse: torch.Tensor
    v_descale: Factor
    sinks: torch.Tensor | None


class PartialArgs(NamedTuple):
    outputs: torch.Tensor
    """float32 `[partials, heads, head_dim]`, each normalised over its own keys."""
    log_totals: torch.Tensor


@dataclass(frozen=True)
class Strides:
    """The distance between blocks, in elements."""

    key_stride: int
    value_stride: int
    key_scale_stride: int
    value_scale_stride: int


@dataclass(frozen=True)
class WriteConfig(Strides):
    tile: int = 4


@dataclass(frozen=True)
class AttentionConfig(Strides):
    """What an attention kernel is compiled for, beside the cache's layout."""

    group_size: int
    queries: int
    tile: int
    value_strip: int
    """Tokens of a tile whose values lie side by side, in the layouts that are not plain."""
    keys_on_m: bool
    operand: tl.dtype
    query_fp8: SmallFloat | None
    decode_fp8: bool
    """The cache holds an FP8 flavour that the device cannot convert."""
    layouts: object = None
    """Gluon's."""


@dataclass(frozen=True)
class MergeConfig:
    heads: int
    head_dim: int
    step: int = 64
    """Partial results read at once."""


def attend(
    q: torch.Tensor,
    cache: KVCache,
    plan: AttentionPlan,
    scoring: Scoring,
    pause: Pause | None,
    output: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    layout, device = cache.layout, plan.device
    decode_fp8 = layout.fp8 not in (None, device.native_fp8)
    query_fp8 = FP8_BY_DTYPE.get(q.dtype)
    tables, merges, *items_by_launch = plan.uploaded
    result = ResultArgs(output, lse, Factor.of(scoring.v_descale, lse), scoring.sinks)
    partials = PartialArgs(
        lse.new_empty((plan.partials, plan.heads, layout.head_dim)),
        lse.new_empty((plan.partials, plan.heads)),
    )
    tensors = (
        q.view(torch.uint8) if query_fp8 else q,
        _cache_args(cache, as_bytes=decode_fp8),
        ScoringArgs(
            float(Scoring(softmax_scale=scoring.softmax_scale).score_scale(layout.head_dim)),
            Factor.of(scoring.q_descale, lse),
            Factor.of(scoring.k_descale, lse),
            None if (softcap := softcap_of(scoring)) is None else Factor.of(softcap, lse),
            scoring.alibi_slopes,
        ),
        result,
        partials,
    )
    for share, items, cuts in zip(plan.launches, items_by_launch, plan.cuts, strict=True):
        settings = share.settings
        config = AttentionConfig(
            *_strides(cache),
            group_size=plan.heads // layout.kv_heads,
            queries=settings.queries,
            tile=settings.tile,
            value_strip=math.gcd(
                settings.tile, layout.pack if layout.order == "shuffled" else layout.block_size
            ),
            keys_on_m=settings.keys_on_m,
            operand=_operand(cache, device),
            query_fp8=query_fp8,
            decode_fp8=decode_fp8,
        )
        kernel, work = unified_kernel, [tables, tables.shape[1], plan.window]
        if plan.kernel == "paged_decode":
            batch = max(1, len(items))
            kernel, work = paged_decode_kernel, [*work, len(q) // batch, share.pieces // batch]
        body = piece.attend_piece
        if settings.gluon:
            # Imported late, so that the Triton kernels do not depend on Gluon's changing names.
            from mqa_kernels.attention.device_code.gluon_piece import attend_piece as body
            from mqa_kernels.attention.gluon_layouts import attention_layouts

            kernel = in_gluon(kernel)
            config = replace(config, layouts=attention_layouts(device.arch, layout, settings))
        for run in in_chunks(items, cuts, pause) if pause and cuts else (items,):
            grid = (share.pieces if run is items else len(run)) * layout.kv_heads
            launch(kernel, grid, device, settings, *tensors, run, *work, body, layout, config)
    merge_settings = LaunchSettings(num_warps=max(2, layout.head_dim // 64))
    launch(
        merge_kernel, len(merges) * plan.heads, device, merge_settings,
        result, partials, merges, MergeConfig(plan.heads, layout.head_dim),
    )  # fmt: skip


def write(
    cache: KVCache,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
    device: Device,
    k_descale: Scalar,
    v_descale: Scalar,
) -> None:
    layout = cache.layout
    vectors, config = len(keys) * layout.kv_heads, WriteConfig(*_strides(cache))
    stand_in = slots.view(torch.float32)
    launch(
        write_kernel, triton.cdiv(vectors, config.tile), device, LaunchSettings(num_warps=2),
        keys, values, slots, vectors, _cache_args(cache, as_bytes=bool(layout.fp8)),
        Factor.of(k_descale, stand_in), Factor.of(v_descale, stand_in), layout, config,
    )  # fmt: skip


def _cache_args(cache: KVCache, *, as_bytes: bool) -> CacheArgs:
    dtype = torch.uint8 if as_bytes else cache.layout.dtype
    return CacheArgs(
        cache.keys.view(dtype), cache.values.view(dtype), cache.key_scales, cache.value_scales
    )


def _strides(cache: KVCache) -> tuple[int, int, int, int]:
    parts = (cache.keys, cache.values, cache.key_scales, cache.value_scales)
    keys, values, key_scales, value_scales = (0 if p is None else p.stride(0) for p in parts)
    return keys, values, key_scales, value_scales


def _operand(cache: KVCache, device: Device) -> tl.dtype:
    """The type in which both products are computed."""
    if cache.layout.dtype != torch.bfloat16:
        return tl.float16
    # Triton's interpreter gets bfloat16 products wrong.
    return tl.float32 if device.arch == "cpu" else tl.bfloat16
