"""AITER's batch for latent attention: page lists laid end to end, which are read in place."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from mqa_kernels.backends import choose_backend
from mqa_kernels.checks import (
    Indices,
    check_prefix_sums,
    check_range,
    check_rising,
    checks_wait,
    host_indices,
)
from mqa_kernels.device import Device
from mqa_kernels.latent.cache import LatentCache
from mqa_kernels.latent.call import PackedTables
from mqa_kernels.latent.plan import LatentPlan, batch_of, latent_spec
from mqa_kernels.launch import LaunchSettings, launch
from mqa_kernels.planning.batch import NO_CACHE
from mqa_kernels.planning.device_rows import DeviceRows
from mqa_kernels.planning.rows import MAX_CONTEXT


@dataclass(frozen=True)
class LengthsConfig:
    by_row: bool
    is_causal: bool
    tile: int = 256


@dataclass(frozen=True, kw_only=True)
class PackedBatch:
    """The tensors are contiguous, and of the right sizes for `sequences`."""

    num_rows: int
    max_seqlen_q: int
    qo_indptr: torch.Tensor
    kv_indptr: torch.Tensor
    kv_indices: torch.Tensor
    last_page_lens: torch.Tensor | None
    """None if a page is one key."""
    is_causal: bool = True
    global_indptr: torch.Tensor | None = None
    """If set, key j here is key `j * world_size + rank` of a sequence with this length."""
    world_size: int = 1
    rank: int = 0

    @property
    def sequences(self) -> int:
        return len(self.qo_indptr) - 1

    @property
    def by_row(self) -> bool:
        """Whether each row is planned as a sequence. Only plainly causal rows can share keys."""
        shares = self.is_causal and self.global_indptr is None and self.max_seqlen_q > 1
        return not (shares and self.sequences)


def plan_packed(
    batch: PackedBatch, cache: LatentCache, heads: int
) -> tuple[LatentPlan, PackedTables]:
    device, page_size = cache.device, cache.layout.block_size
    has_kernels = choose_backend(device, cache.layout, None) != "torch"
    if checks_wait() or not has_kernels:
        lens, offsets = _checked_lengths(batch, cache)
    if has_kernels:
        lens, offsets = launch_lengths(batch, page_size, device)
    rows = DeviceRows(
        num_rows=batch.num_rows,
        max_query_len=1 if batch.by_row else min(batch.max_seqlen_q, batch.num_rows),
        context_lens=lens,
        cu_seqlens_q=None if batch.by_row else batch.qo_indptr,
        num_keys=min(len(batch.kv_indices) * page_size, MAX_CONTEXT),
    )
    spec = latent_spec(cache.layout, replace(batch_of(cache, rows), num_blocks=NO_CACHE), heads)
    return LatentPlan.of(spec, rows), PackedTables(batch.kv_indices, offsets)


def launch_lengths(
    batch: PackedBatch, page_size: int, device: Device
) -> tuple[torch.Tensor, torch.Tensor]:
    """The length of each sequence or row, and where its pages start."""
    # Imported late: Triton exists only on Linux, and a CPU needs none.
    from mqa_kernels.aiter.device_code.lengths import lengths_kernel

    count = batch.num_rows if batch.by_row else batch.sequences
    lens, offsets = (batch.kv_indptr.new_empty(count, dtype=x) for x in (torch.int32, torch.int64))
    config = LengthsConfig(batch.by_row, batch.is_causal)
    launch(
        lengths_kernel, -(-count // config.tile), device,
        LaunchSettings(num_warps=config.tile // device.lanes),
        lens, offsets, count, batch.qo_indptr, batch.kv_indptr, batch.last_page_lens,
        batch.global_indptr, batch.sequences, len(batch.kv_indices), page_size, MAX_CONTEXT,
        batch.world_size, batch.rank, config,
    )  # fmt: skip
    return lens, offsets


def _checked_lengths(batch: PackedBatch, cache: LatentCache) -> tuple[torch.Tensor, torch.Tensor]:
    """What `launch_lengths` gives, from the host. It waits, and raises for a bad value."""
    page_size, qo_indptr = cache.layout.block_size, host_indices("qo_indptr", batch.qo_indptr)
    check_prefix_sums("qo_indptr", qo_indptr, batch.num_rows)
    kv_indptr = _rising("kv_indptr", batch.kv_indptr, len(batch.kv_indices))
    pages = host_indices("kv_indices", batch.kv_indices[: kv_indptr[-1]])
    pages[: kv_indptr[0]] = 0
    check_range("kv_indices", pages, -1, cache.num_blocks - 1)
    lens, offsets = np.diff(kv_indptr) * page_size, kv_indptr[:-1]
    if batch.last_page_lens is not None:
        last = host_indices("kv_last_page_lens", batch.last_page_lens) * (lens > 0)
        check_range("kv_last_page_lens", last, 0, page_size)
        lens = (lens + last - page_size).clip(0)
    check_range("the length of sequence ", lens, 0, MAX_CONTEXT)

    if batch.by_row:
        totals = lens
        if batch.global_indptr is not None:
            totals = np.diff(_rising("g_kv_indptr", batch.global_indptr, 2**62))
        owners = np.arange(batch.sequences).repeat(np.diff(qo_indptr))
        lens, offsets = lens[owners], offsets[owners]
        if batch.is_causal:
            seen = totals[owners] - (qo_indptr[owners + 1] - 1 - np.arange(len(owners)))
            lens = (-((batch.rank - seen) // batch.world_size)).clip(0, lens)
        lens, offsets = (np.pad(x, (0, batch.num_rows - len(x))) for x in (lens, offsets))
    return torch.from_numpy(lens).to(cache.data.device), torch.from_numpy(offsets)


def _rising(name: str, indptr: torch.Tensor, limit: int) -> Indices:
    """Unlike `qo_indptr`, these offsets need not start at 0."""
    offsets = host_indices(name, indptr)
    check_range(name, offsets, 0, limit)
    check_rising(name, offsets)
    return offsets
