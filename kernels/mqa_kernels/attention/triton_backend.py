"""Launches the attention kernels, Triton's or Gluon's. Arguments arrive checked."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from mqa_kernels.attention.cache import KVCache
from mqa_kernels.attention.device_code import split
from mqa_kernels.attention.device_code.unified import unified_kernel
from mqa_kernels.attention.device_code.write import write_kernel
from mqa_kernels.attention.plan import AttentionPlan
from mqa_kernels.attention.scoring import Scoring, softcap_of
from mqa_kernels.attention.settings import TileSettings
from mqa_kernels.backends import default_builds
from mqa_kernels.checks import Scalar, row_stride
from mqa_kernels.device import Device
from mqa_kernels.device_code.factors import Factor
from mqa_kernels.device_code.jit import in_gluon
from mqa_kernels.formats.floats import FP8_BY_DTYPE, SmallFloat
from mqa_kernels.launch import LaunchSettings, launch
from mqa_kernels.planning.chunks import Pause, in_chunks
from mqa_kernels.planning.plan import Work
from mqa_kernels.softmax.merging import PartialArgs, ResultArgs, merge_planned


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


@dataclass(frozen=True)
class CacheConfig:
    """The distance between blocks, in elements, and the head sizes as powers of two."""

    key_stride: int
    value_stride: int
    key_scale_stride: int
    value_scale_stride: int
    padded_dim: int
    padded_value_dim: int


@dataclass(frozen=True)
class WriteConfig(CacheConfig):
    new_key_stride: int
    new_value_stride: int
    tile: int = 4


@dataclass(frozen=True)
class AttentionConfig(CacheConfig):
    """What an attention kernel is compiled for, beside the cache's layout."""

    q_stride: int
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


def attend(
    q: torch.Tensor,
    cache: KVCache,
    plan: AttentionPlan,
    scoring: Scoring,
    pause: Pause | None,
    output: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    layout, device, spec = cache.layout, plan.device, plan.spec
    decode_fp8 = layout.fp8 not in (None, device.native_fp8)
    query_fp8 = FP8_BY_DTYPE.get(q.dtype)
    result = ResultArgs(output, lse, Factor.of(scoring.v_descale, lse), scoring.sinks)
    inputs = (
        q.view(torch.uint8) if query_fp8 else q,
        _cache_args(cache, as_bytes=decode_fp8),
        ScoringArgs(
            float(Scoring(softmax_scale=scoring.softmax_scale).score_scale(layout.head_dim)),
            Factor.of(scoring.q_descale, lse),
            Factor.of(scoring.k_descale, lse),
            None if (softcap := softcap_of(scoring)) is None else Factor.of(softcap, lse),
            scoring.alibi_slopes,
        ),
    )

    def run(work: Work, settings: TileSettings, partials: PartialArgs, items: torch.Tensor) -> None:
        config = AttentionConfig(
            *_cache_config(cache),
            q_stride=row_stride(q),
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
        tables = work.tables, work.tables.shape[1]
        arguments = (*inputs, result, partials, items, *tables, spec.batch.window)
        start = _launch_hopper if settings.hopper else _launch_unified
        start(len(items) * layout.kv_heads, plan, settings, arguments, config)

    for work, settings in zip(plan.work(), spec.settings, strict=True):
        partials = PartialArgs.empty(work.counts.partials, result)
        if settings.hopper and spec.batch.backend_is_default:
            build = partial(run, work, settings, partials, work.items[:0])
            if not default_builds(device, plan.backend, build):
                settings = settings.in_triton()
        for items in in_chunks(work, pause):
            run(work, settings, partials, items)
        merge_planned(result, partials, work, few_splits=settings.hopper)


def _launch_unified(
    tasks: int,
    plan: AttentionPlan,
    settings: TileSettings,
    arguments: tuple[object, ...],
    config: AttentionConfig,
) -> None:
    """A task is one work item and one KV head, and each has a program."""
    kernel, body = unified_kernel, split.attend_split
    if settings.gluon:
        # Imported late, so that the Triton kernels do not depend on Gluon's changing names.
        from mqa_kernels.attention.device_code.gluon_split import attend_split as body
        from mqa_kernels.attention.gluon_layouts import attention_layouts

        kernel = in_gluon(kernel)
        config = replace(config, layouts=attention_layouts(plan.device.arch, plan.layout, settings))
    launch(kernel, tasks, plan.device, settings, *arguments, body, plan.layout, config)


def _launch_hopper(
    tasks: int,
    plan: AttentionPlan,
    settings: TileSettings,
    arguments: tuple[object, ...],
    config: AttentionConfig,
) -> None:
    """With more tasks than programs, the programs claim the rest through a counter."""
    from mqa_kernels.attention.device_code.hopper_prefill import prefill_kernel, reset_claims_kernel
    from mqa_kernels.attention.hopper_layouts import hopper_layouts

    device, layout = plan.device, plan.layout
    programs = min(tasks, device.compute_units)
    claims = plan.buffer.new_empty(int(tasks > programs))
    launch(reset_claims_kernel, len(claims), device, LaunchSettings(num_warps=1), claims)
    config = replace(config, layouts=hopper_layouts(layout, settings))
    kernel = in_gluon(prefill_kernel)
    launch(kernel, programs, device, settings, *arguments, tasks, claims, layout, config)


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
    config = WriteConfig(*_cache_config(cache), row_stride(keys), row_stride(values))
    vectors, stand_in = len(keys) * layout.kv_heads, cache.keys.view(torch.float32)
    launch(
        write_kernel, triton.cdiv(vectors, config.tile), device, LaunchSettings(num_warps=2),
        keys, values, slots, vectors, cache.num_slots,
        _cache_args(cache, as_bytes=bool(layout.fp8)),
        Factor.of(k_descale, stand_in), Factor.of(v_descale, stand_in), layout, config,
    )  # fmt: skip


def _cache_args(cache: KVCache, *, as_bytes: bool) -> CacheArgs:
    dtype = torch.uint8 if as_bytes else cache.layout.dtype
    return CacheArgs(
        cache.keys.view(dtype), cache.values.view(dtype), cache.key_scales, cache.value_scales
    )


def _cache_config(cache: KVCache) -> tuple[int, int, int, int, int, int]:
    parts = (cache.keys, cache.values, cache.key_scales, cache.value_scales)
    keys, values, key_scales, value_scales = (0 if p is None else p.stride(0) for p in parts)
    dim, value_dim = map(triton.next_power_of_2, (cache.layout.head_dim, cache.layout.value_dim))
    return keys, values, key_scales, value_scales, dim, value_dim


def _operand(cache: KVCache, device: Device) -> tl.dtype:
    """The type in which both products are computed."""
    if cache.layout.dtype != torch.bfloat16:
        return tl.float16
    # Triton's interpreter gets bfloat16 products wrong.
    return tl.float32 if device.arch == "cpu" else tl.bfloat16
