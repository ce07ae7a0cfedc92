"""Launches the indexer's kernels, Triton's or Gluon's. Arguments arrive checked and contiguous."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from mqa_kernels.backends import default_builds
from mqa_kernels.checks import row_stride, with_contiguous_rows
from mqa_kernels.device import Device
from mqa_kernels.device_code.jit import in_gluon
from mqa_kernels.formats.floats import FP8_BY_DTYPE, SmallFloat
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.device_code.copies import gather_kernel, mask_kernel
from mqa_kernels.indexer.device_code.decode_logits import decode_logits_kernel, indices
from mqa_kernels.indexer.device_code.logits import logits_kernel, score_group
from mqa_kernels.indexer.device_code.write import write_kernel
from mqa_kernels.indexer.settings import LogitsSettings, Path
from mqa_kernels.indexer.triton_top_k import top_k as top_k
from mqa_kernels.launch import LaunchSettings, launch
from mqa_kernels.planning.chunks import Pause, in_chunks
from mqa_kernels.planning.device_rows import DeviceRows
from mqa_kernels.planning.plan import Work


@dataclass(frozen=True)
class LogitsConfig:
    """What the logits kernel is compiled for, beside the cache's layout."""

    path: Path
    heads: int
    padded_heads: int
    column_bytes: int
    """Keys are loaded as bytes, or as words of eight FP4 codes."""
    width: int
    padded_width: int
    query_element: SmallFloat
    fp4_operand: tl.dtype
    value_stride: int
    scale_stride: int
    tile: int
    max_rows: int
    rows_per_product: int
    stages: int
    overlaps: bool
    layouts: object = None
    """Gluon's."""


@dataclass(frozen=True)
class WriteConfig:
    padded_dim: int
    pow2: bool
    floor: float
    key_stride: int
    value_stride: int
    scale_stride: int
    tile: int = 4

    @classmethod
    def of(
        cls, cache: IndexCache, *, pow2: bool, floor: float, key_stride: int = 0
    ) -> "WriteConfig":
        padded_dim = 128 if cache.layout.fp4 else triton.next_power_of_2(cache.layout.head_dim)
        strides = cache.values.stride(0), cache.scales.stride(0)
        return cls(padded_dim, pow2, floor, key_stride, *strides)


@dataclass(frozen=True)
class GatherConfig:
    padded_bytes: int
    value_stride: int
    scale_stride: int
    tile: int = 32


def logits(
    q: torch.Tensor,
    q_scales: torch.Tensor | None,
    weights: torch.Tensor,
    cache: IndexCache,
    work: Work,
    pause: Pause | None,
    out: torch.Tensor,
) -> None:
    layout, spec, device = cache.layout, work.spec, work.spec.batch.device
    query_element = FP8_BY_DTYPE.get(q.dtype, layout.element)
    path: Path
    if layout.fp4:
        path = "fp4" if device.has_scaled_dot else "fp4_float"
        operand = torch.uint8 if device.has_scaled_dot or work.backend == "gluon" else torch.int32
    elif query_element == layout.element == device.native_fp8:
        path, operand = "fp8", q.dtype
    else:
        path, operand = "fp8_half", torch.uint8
    values = cache.values.view(operand)
    scales = cache.scales
    padded_bytes = 64 if layout.fp4 else triton.next_power_of_2(layout.key_bytes)
    if work.backend == "gluon" and path == "fp8" and device.has_scaled_dot:
        padded_bytes = 128  # The scaled instructions take no less.

    def score(settings: LogitsSettings, chosen: bool) -> None:
        """Only compiles the kernel, unless it is the one `chosen` for this batch."""
        config = LogitsConfig(
            path=path,
            heads=spec.heads,
            padded_heads=max(16, triton.next_power_of_2(spec.heads)),
            column_bytes=operand.itemsize,
            width=layout.key_bytes // operand.itemsize,
            padded_width=padded_bytes // operand.itemsize,
            query_element=query_element,
            # Triton's interpreter gets bfloat16 products wrong.
            fp4_operand=tl.float32 if device.arch == "cpu" else tl.bfloat16,
            value_stride=values.stride(0),
            scale_stride=scales.stride(0),
            tile=settings.tile,
            max_rows=settings.max_rows(spec.heads),
            rows_per_product=settings.rows_per_product(spec.heads),
            stages=settings.num_stages,
            overlaps=settings.overlaps,
        )
        tensors = out, out.stride(0), q.view(operand), q_scales, weights, values, scales
        if work.unplanned is not None:
            _score_unplanned(tensors, work, work.unplanned, settings, config, chosen)
            return
        kernel, body, config = _in_language(settings, device, config)
        for items in in_chunks(work, pause) if chosen else [work.items[:0]]:
            launch(
                kernel, len(items), device, settings,
                *tensors, items, work.tables, work.tables.shape[1], work.rows, body, layout, config,
            )  # fmt: skip

    both = spec.settings.narrow, spec.settings.wide
    for wide, settings in enumerate(both if work.unplanned is None else both[:1]):
        chosen = wide == spec.batch.shape.is_prefill
        if path == "fp8_half" or (settings.body == "gluon_hopper" and not _is_aligned(cache)):
            settings = settings.uncapped()
        if settings.body == "gluon_hopper" and spec.batch.backend_is_default:
            if not default_builds(device, settings.body, partial(score, settings, chosen=False)):
                settings = settings.uncapped()
            elif not chosen:
                continue
        score(settings, chosen)


def _score_unplanned(
    tensors: tuple[object, ...],
    work: Work,
    rows: DeviceRows,
    settings: LogitsSettings,
    config: LogitsConfig,
    chosen: bool,
) -> None:
    lengths = rows.row_ends if rows.context_lens is None else rows.context_lens
    assert rows.block_tables is not None
    assert lengths is not None
    batch, tables = work.spec.batch, with_contiguous_rows(rows.block_tables)
    sequences, wave = len(tables), work.division.wave
    # Rounding up gives each sequence at most one item more than its share.
    shares = max(1, wave - sequences, wave // 2)
    kernel, functions = decode_logits_kernel, (indices, score_group)
    if settings.body == "gluon_hopper":
        from mqa_kernels.indexer.device_code import hopper_logits as hopper

        kernel, functions = in_gluon(kernel), (hopper.indices, hopper.score_group)
    launch(
        kernel, sequences + shares if chosen else 0, batch.device, settings,
        *tensors, work.tables, work.tables.shape[1], work.rows, tables, tables.stride(0),
        lengths.contiguous(), int(rows.context_lens is None), sequences, rows.max_query_len,
        batch.shape.max_keys, batch.num_blocks, shares, *functions, work.spec.layout, config,
    )  # fmt: skip


def _in_language(
    settings: LogitsSettings, device: Device, config: LogitsConfig
) -> tuple[Any, Any, LogitsConfig]:
    """The entry point, its body and its configuration."""
    # Gluon is imported late, so that the Triton kernels do not depend on its changing names.
    if settings.body == "gluon":
        from mqa_kernels.indexer.device_code import gluon_logits
        from mqa_kernels.indexer.gluon_layouts import logits_layouts

        shape = (config.path, config.padded_heads, config.padded_width)
        config = replace(config, layouts=logits_layouts(device.arch, *shape, settings))
        return in_gluon(logits_kernel), gluon_logits.score_group, config
    if settings.body == "gluon_hopper":
        from mqa_kernels.indexer.device_code import hopper_logits

        return in_gluon(logits_kernel), hopper_logits.score_group, config
    return logits_kernel, score_group, config


def _is_aligned(cache: IndexCache) -> bool:
    """As Hopper's copies need. Otherwise Triton's kernel stands in."""
    parts = (cache.values, cache.scales) if cache.layout.fp4 else (cache.values,)
    return all(part.stride(0) % 16 == 0 and part.data_ptr() % 16 == 0 for part in parts)


def write(
    cache: IndexCache,
    keys: torch.Tensor,
    slots: torch.Tensor | None,
    device: Device,
    *,
    pow2: bool,
    floor: float,
) -> None:
    config = WriteConfig.of(cache, pow2=pow2, floor=floor, key_stride=row_stride(keys))
    launch(
        write_kernel, triton.cdiv(len(keys), config.tile), device, LaunchSettings(num_warps=2),
        keys, slots, len(keys), cache.num_slots, cache.values, cache.scales, cache.layout, config,
    )  # fmt: skip


def mask(work: Work, out: torch.Tensor) -> None:
    device, (rows, width) = work.spec.batch.device, out.shape
    tile = 2**16 if device.arch == "cpu" else 4096  # The interpreter pays for each program.
    launch(
        mask_kernel, rows * triton.cdiv(width, tile), device, LaunchSettings(),
        out, out.stride(0), width, work.rows, tile,
    )  # fmt: skip


def gather(
    cache: IndexCache,
    tables: torch.Tensor,
    offsets: torch.Tensor,
    keys: torch.Tensor,
    scales: torch.Tensor,
) -> None:
    padded_bytes = triton.next_power_of_2(cache.layout.key_bytes)
    config = GatherConfig(padded_bytes, cache.values.stride(0), cache.scales.stride(0))
    launch(
        gather_kernel, triton.cdiv(len(keys), config.tile), cache.device, LaunchSettings(),
        keys, scales, len(keys), cache.values, cache.scales, cache.num_blocks,
        tables, tables.stride(0), tables.shape[1], offsets, len(tables), cache.layout, config,
    )  # fmt: skip
