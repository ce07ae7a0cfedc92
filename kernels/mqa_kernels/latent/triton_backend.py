"""Launches the latent attention kernels, Triton's or Gluon's. Arguments arrive checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import triton.language as tl

from mqa_kernels.backends import default_builds
from mqa_kernels.checks import row_stride, with_contiguous_rows
from mqa_kernels.device import Device
from mqa_kernels.device_code.factors import Factor
from mqa_kernels.device_code.jit import in_gluon
from mqa_kernels.formats.floats import FP8_BY_DTYPE, SmallFloat
from mqa_kernels.latent.cache import LatentCache
from mqa_kernels.latent.cache_args import CacheArgs, CacheConfig
from mqa_kernels.latent.call import PackedTables, Results
from mqa_kernels.latent.device_code import split
from mqa_kernels.latent.device_code.dense import dense_kernel
from mqa_kernels.latent.device_code.sparse import sparse_kernel
from mqa_kernels.latent.key_list import KeyList
from mqa_kernels.latent.plan import (
    LatentPlan,
    SparseLaunch,
    head_groups,
    pair_flops,
    rows_per_chunk,
)
from mqa_kernels.latent.scoring import LatentScoring
from mqa_kernels.latent.settings import LatentTile
from mqa_kernels.launch import launch
from mqa_kernels.planning.chunks import Pause, in_chunks
from mqa_kernels.softmax.merging import PartialArgs, ResultArgs, merge_all, merge_planned


class CallArgs(NamedTuple):
    q: torch.Tensor
    softmax_scale: Factor
    q_descale: Factor
    result: ResultArgs
    partials: PartialArgs
    peaks: torch.Tensor | None


class ListArgs(NamedTuple):
    """A `KeyList`. A tensor that it lacks is None."""

    cache: CacheArgs
    indices: torch.Tensor | None
    offsets: torch.Tensor | None
    rows: torch.Tensor | None
    tables: torch.Tensor | None


@dataclass(frozen=True)
class Source(CacheConfig):
    """A cache, and how a program's nth key is found in it."""

    is_listed: bool = False
    """The nth entry of a list names the key. Otherwise n itself does."""
    is_paged: bool = True
    """That name is a position, to look up in a block table. Otherwise it is a slot."""
    is_aligned: bool = False
    """Every tile lies within one block."""


@dataclass(frozen=True)
class LatentConfig:
    """What a latent attention kernel is compiled for."""

    heads: int
    head_dim: int
    q_stride: int
    query_fp8: SmallFloat | None
    queries: int
    tile: int
    strip: int
    loader_warps: int
    operand: tl.dtype
    is_causal: bool
    layouts: object
    """Gluon's."""

    @property
    def head_groups(self) -> int:
        return -(-self.heads // self.queries)


def dense(
    results: Results,
    q: torch.Tensor,
    cache: LatentCache,
    plan: LatentPlan,
    scoring: LatentScoring,
    pause: Pause | None,
    tables: PackedTables | None,
) -> None:
    device = plan.device
    for work, settings in zip(plan.work(), plan.spec.settings, strict=True):
        is_aligned = cache.layout.block_size % settings.tile == 0
        source = Source(**vars(CacheConfig.of(cache, device)), is_aligned=is_aligned)
        program = _Program(dense_kernel, q, (source,), device, plan.spec.batch.backend_is_default)
        call = _call_args(results, q, scoring, work.counts.partials)
        entries, offsets = (work.tables, None) if tables is None else tables
        for items in in_chunks(work, pause):
            program.launch(
                len(items) * head_groups(plan.heads, settings), settings,
                call, CacheArgs.of(cache, source), cache.num_blocks, items,
                entries, offsets, entries.shape[-1], plan.spec.batch.window,
            )  # fmt: skip
        merge_planned(call.result, call.partials, work)


def sparse(
    results: Results,
    q: torch.Tensor,
    lists: Sequence[KeyList],
    scoring: LatentScoring,
    how: SparseLaunch,
    pause: Pause | None,
) -> None:
    device, _, is_default, settings, splits, keys_per_row = how
    (rows, heads, _), layout = q.shape, lists[0].cache.layout
    sources = [
        Source(
            **vars(CacheConfig.of(keys.cache, device)),
            is_listed=keys.indices is not None,
            is_paged=keys.plan is not None,
        )
        for keys in lists
    ]
    call = _call_args(results, q, scoring, rows * splits * (splits > 1))
    keys = _list_args(lists[0], sources[0], results.lse)
    extra_keys, extra_source = (None, *[0] * 7), None
    if len(lists) > 1:
        extra_keys, extra_source = _list_args(lists[1], sources[1], results.lse), sources[1]
    program = _Program(sparse_kernel, q, (sources[0], extra_source), device, is_default)
    step = rows_per_chunk(keys_per_row * pair_flops(heads, layout), device) if pause else rows
    for first in range(0, max(1, rows), max(1, step)):
        if first and pause:
            pause()
        programs = min(step, rows - first) * splits * head_groups(heads, settings)
        program.launch(programs, settings, call, first, splits, *keys, *extra_keys)
    merge_all(call.result, call.partials, device, splits)


class _Program(NamedTuple):
    """An entry point, and what decides its constants."""

    entry: Any
    q: torch.Tensor
    sources: tuple[Source] | tuple[Source, Source | None]
    device: Device
    backend_is_default: bool

    def launch(self, grid: int, settings: LatentTile, *args: object) -> None:
        if settings.backend != "triton" and self.backend_is_default:
            build = partial(self._launch, 0, settings, args)
            if not default_builds(self.device, settings.backend, build):
                settings = settings.in_triton()
        self._launch(grid, settings, args)

    def _launch(self, grid: int, settings: LatentTile, args: tuple[object, ...]) -> None:
        kernel, body, layouts = self.entry, split.attend_split, None
        if settings.backend != "triton":
            # Imported late, so that the Triton kernels do not depend on Gluon's changing names.
            from mqa_kernels.latent.gluon_layouts import latent_layouts

            if settings.backend == "gluon":
                from mqa_kernels.latent.device_code.gluon_split import attend_split as body
            elif settings.queries == 16:
                from mqa_kernels.latent.device_code.hopper_narrow import attend_split as body
            else:
                from mqa_kernels.latent.device_code.hopper_wide import attend_split as body
            kernel, layouts = in_gluon(kernel), latent_layouts(self.device.arch, settings)
        config = self._config(settings, layouts)
        launch(kernel, grid, self.device, settings, *args, body, *self.sources, config)

    def _config(self, settings: LatentTile, layouts: object) -> LatentConfig:
        q, sources = self.q, [source for source in self.sources if source]
        groups = [source.group for source in sources if source.group]
        # Triton's interpreter gets bfloat16 products wrong.
        operand = tl.float32 if self.device.arch == "cpu" else tl.bfloat16
        # Hopper turns FP8 into float16 in one step, and into bfloat16 in three.
        all_fp8 = q.dtype in FP8_BY_DTYPE and all(x.fp8 for x in sources) and not groups
        is_half = sources[0].is_half or (all_fp8 and settings.backend == "gluon_hopper")
        return LatentConfig(
            heads=q.shape[1],
            head_dim=q.shape[2],
            q_stride=row_stride(q),
            query_fp8=FP8_BY_DTYPE.get(q.dtype),
            queries=settings.queries,
            tile=settings.tile,
            strip=min([settings.strip, *groups]),
            loader_warps=settings.loader_warps,
            operand=tl.float16 if is_half else operand,
            is_causal=self.entry is dense_kernel,
            layouts=layouts,
        )


def _call_args(
    results: Results, q: torch.Tensor, scoring: LatentScoring, partials: int
) -> CallArgs:
    output, lse, key_lse, peaks = results
    result = ResultArgs(output, lse, Factor.of(scoring.kv_descale, lse), scoring.sinks, key_lse)
    return CallArgs(
        q.view(torch.uint8) if q.dtype in FP8_BY_DTYPE else q,
        Factor.of(scoring.softmax_scale, lse),
        Factor.of(scoring.q_descale, lse),
        result,
        PartialArgs.empty(partials, result),
        peaks,
    )


def _list_args(keys: KeyList, source: Source, lse: torch.Tensor) -> tuple[Any, ...]:
    """Integers stay outside the tuple, within which Triton would compile anew for some values."""
    indices, lengths, offsets = keys.indices, keys.lengths, keys.offsets
    work = keys.plan and next(keys.plan.work())
    if indices is not None:
        indices = with_contiguous_rows(indices) if offsets is None else indices.contiguous()
    limits = lse.view(torch.int32), 0, 0  # With a stand-in, one binary serves with and without.
    if lengths is not None:
        limits = lengths, len(lse) // max(1, len(lengths)), lengths.stride(0)
    tensors = ListArgs(
        CacheArgs.of(keys.cache, source),
        indices,
        None if offsets is None else offsets.contiguous(),
        work.rows if work else None,
        work.tables if work else None,
    )
    return (
        tensors,
        keys.cache.num_blocks,
        *((0, 0) if indices is None else (indices.shape[-1], indices.stride(0))),
        *limits,
        work.tables.shape[1] if work else 0,
    )
