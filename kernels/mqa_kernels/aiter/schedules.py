"""AITER's schedule tensors, for callers that build them. The kernels here make their own plans."""

from collections.abc import Sequence

import numpy as np
import torch

from mqa_kernels.aiter.arguments import (
    INT32_MAX,
    check_count,
    check_output,
    current_units,
    indices_on,
    leading,
    may_read,
)
from mqa_kernels.checks import check_choice, check_int, check_range, host_indices
from mqa_kernels.device import Device
from mqa_kernels.operators import operator
from mqa_kernels.planning.rows import MAX_CONTEXT, Rows

_IDLE_DECODE = (0, 0, 1, 0)
_IDLE_PREFILL = (0, 0, 0, 1, 0, 0)
_SIZES_AT_ONCE = 64


def get_recommended_splits(num_sequences: int, num_kv_heads: int, split_kv_blocks: int = 1) -> int:
    """AITER's partitions for `pa_decode_gluon`, by which callers size its scratch buffers."""
    programs = max(1, num_sequences * num_kv_heads * split_kv_blocks)
    return min(8, -(-2 * current_units() // programs) * split_kv_blocks)


def deepgemm_fp8_paged_mqa_logits_schedule(
    batch_size: int,
    next_n: int,
    context_lens: torch.Tensor,
    max_model_len: int,
    ChunkK: int = 256,
    TotalCuCount: int | None = None,
    WavePerEU: int = 2,
) -> torch.Tensor:
    """The `VarCtxSchedule` argument: int32 `[1]`, the most chunks that a workgroup takes."""
    size = context_lens.new_empty(1, dtype=torch.int32)
    _logits_schedule(
        size, batch_size, next_n, context_lens, max_model_len, ChunkK, TotalCuCount, WavePerEU
    )
    return size


def deepgemm_fp8_paged_mqa_logits_persistent_schedule(
    batch_size: int, next_n: int, context_lens: torch.Tensor, max_model_len: int
) -> torch.Tensor:
    """A `PersistentSchedule` argument. Callers do not read it, and neither do the logits."""
    return context_lens.new_empty(1, dtype=torch.int32)


@operator("size")
def _logits_schedule(
    size: torch.Tensor,
    batch: int,
    next_n: int,
    context_lens: torch.Tensor,
    limit: int,
    chunk: int,
    units: int | None,
    waves: int,
) -> None:
    lens = indices_on(size.device, "context_lens", context_lens, (batch,))
    lens = _lengths("context_lens", lens, "max_model_len", limit)
    units = (
        Device.of(size.device).compute_units
        if units is None
        else check_count("TotalCuCount", units)
    )
    splits = units * check_count("WavePerEU", waves) // check_count("next_n", next_n)
    size.copy_(_split_size(lens, check_count("ChunkK", chunk), limit, splits))


def compute_varctx_schedule(
    context_lens: torch.Tensor,
    block_k: int,
    parallel_unit_num: int | None,
    max_seq_len: int,
    next_n: int = 1,
    cta_info_out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Returns the most chunks to a workgroup as int32 `[1]`, `cta_info`, and its length.

    `cta_info` has a line for each workgroup: row, first chunk, chunk count, context length.
    """
    block_k, next_n = check_count("block_k", block_k), check_count("next_n", next_n)
    rows = context_lens.numel() * next_n
    if parallel_unit_num is None:
        parallel_unit_num = rows * -(-max_seq_len // block_k)
    units = check_int("parallel_unit_num", parallel_unit_num, rows, INT32_MAX, multiple_of=next_n)
    cta_info = _buffer("cta_info_out", cta_info_out, (units, len(_IDLE_DECODE)), context_lens)
    size = cta_info.new_empty(1)
    _compute_varctx_schedule(size, cta_info, context_lens, block_k, max_seq_len, next_n)
    return size, cta_info, units


@operator("size", "cta_info")
def _compute_varctx_schedule(
    size: torch.Tensor,
    cta_info: torch.Tensor,
    context_lens: torch.Tensor,
    block_k: int,
    limit: int,
    next_n: int,
) -> None:
    lens = _lengths("context_lens", context_lens, "max_seq_len", limit)
    size.copy_(_split_size(lens, block_k, limit, len(cta_info) // next_n))
    line = torch.arange(len(cta_info), device=lens.device)
    sequence, first, count = _splits(lens, block_k, size, line // next_n)
    columns = (sequence * next_n + line % next_n, first, count, _at(lens, sequence))
    _fill(cta_info, sequence < len(lens), columns, _IDLE_DECODE)


def compute_prefill_schedule(
    row_to_batch: torch.Tensor,
    local_starts: torch.Tensor,
    local_ends: torch.Tensor,
    block_k: int,
    parallel_unit_num: int,
    max_seq_len: int,
    cta_info_out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """As `compute_varctx_schedule`. A line is row, sequence, first chunk, chunk count, start, end.

    Chunks are counted from column 0, wherever a row starts.
    """
    units = check_int("parallel_unit_num", parallel_unit_num, local_ends.numel(), INT32_MAX)
    cta_info = _buffer("cta_info_out", cta_info_out, (units, len(_IDLE_PREFILL)), local_ends)
    size = cta_info.new_empty(1)
    _compute_prefill_schedule(
        size, cta_info, row_to_batch, local_starts, local_ends, block_k, max_seq_len
    )
    return size, cta_info, units


@operator("size", "cta_info")
def _compute_prefill_schedule(
    size: torch.Tensor,
    cta_info: torch.Tensor,
    row_to_batch: torch.Tensor,
    local_starts: torch.Tensor,
    local_ends: torch.Tensor,
    block_k: int,
    limit: int,
) -> None:
    ends = _lengths("local_ends", local_ends, "max_seq_len", limit)
    starts = indices_on(ends.device, "local_starts", local_starts, ends.shape)
    sequences = indices_on(ends.device, "row_to_batch", row_to_batch, ends.shape)
    size.copy_(_split_size(ends, check_count("block_k", block_k), limit, len(cta_info)))
    row, first, count = _splits(
        ends, block_k, size, torch.arange(len(cta_info), device=ends.device)
    )
    columns = (row, _at(sequences, row), first, count, _at(starts, row), _at(ends, row))
    _fill(cta_info, row < len(ends), columns, _IDLE_PREFILL)


def compute_varqlen_windows(
    cu_seq_q: torch.Tensor,
    context_lens: torch.Tensor,
    total_q: int,
    *,
    out: Sequence[torch.Tensor] | None = None,
) -> tuple[torch.Tensor, ...]:
    """The causal `row_to_batch`, `local_starts` and `local_ends`, each int32 `[total_q]`.

    Rows past the last sequence are empty. `out` holds three buffers to fill.
    """
    total_q = check_int("total_q", total_q, 0, INT32_MAX)
    given = [None] * 3 if out is None else out
    check_choice("the length of out", len(given), [3])
    sequences, starts, ends = [_buffer("out", buffer, (total_q,), cu_seq_q) for buffer in given]
    _compute_varqlen_windows(sequences, starts, ends, cu_seq_q, context_lens)
    return sequences, starts, ends


@operator("sequences", "starts", "ends")
def _compute_varqlen_windows(
    sequences: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    cu_seq_q: torch.Tensor,
    context_lens: torch.Tensor,
) -> None:
    lens = indices_on(ends.device, "context_lens", context_lens, ("batch",))
    offsets = indices_on(ends.device, "cu_seq_q", cu_seq_q, (len(lens) + 1,))
    if may_read(lens):
        Rows.prefill(np.empty((len(lens), 0), np.int64), lens, offsets, len(ends))
    row = torch.arange(len(ends), device=ends.device)
    owner = torch.searchsorted(offsets[1:].long(), row, right=True)
    last = (_at(lens, owner) - _at(offsets[1:], owner) + row + 1).clamp(min=0)
    sequences.copy_(owner.clamp(max=len(lens) - 1))
    starts.zero_()
    ends.copy_(last * (owner < len(lens)))


def _lengths(name: str, values: torch.Tensor, limit_name: str, limit: int) -> torch.Tensor:
    lens = indices_on(values.device, name, values, ("n",))
    check_int(limit_name, limit, 0, MAX_CONTEXT)
    if may_read(lens):
        check_range(name, host_indices(name, lens), 0, limit)
    return lens.long().clamp(0, limit)


def _split_size(lens: torch.Tensor, chunk: int, limit: int, splits: int) -> torch.Tensor:
    """The fewest chunks to a split for which `splits` suffice. If none does, nothing is split.

    It finds the largest size that does not suffice, one digit in base 64 at a time.
    """
    chunks = torch.nn.functional.pad(-(-lens // chunk), (0, 1))
    digits, longest = torch.arange(1, _SIZES_AT_ONCE, device=lens.device), chunks.max()
    too_small, step = lens.new_zeros(1), 1
    while step * _SIZES_AT_ONCE * chunk < limit:
        step *= _SIZES_AT_ONCE
    while step:
        sizes = too_small + step * digits
        needed = -(-chunks // sizes[:, None]).sum(dim=1)
        too_small += step * ((needed > splits) & (sizes < longest)).sum()
        step //= _SIZES_AT_ONCE
    return too_small + 1


def _splits(
    lens: torch.Tensor, chunk: int, size: torch.Tensor, numbers: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each numbered split's owner, first chunk and chunk count. Spare ones have `len(lens)`."""
    chunks = -(-lens // chunk)
    counts = -(-chunks // size)
    stops = counts.cumsum(0)
    owner = torch.searchsorted(stops, numbers, right=True)
    first = (numbers - _at(stops - counts, owner)) * size
    return owner, first, torch.minimum(size, _at(chunks, owner) - first)


def _at(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """An index of `len(values)` gives 0."""
    return torch.nn.functional.pad(values, (0, 1))[index]


def _fill(
    cta_info: torch.Tensor,
    is_busy: torch.Tensor,
    columns: Sequence[torch.Tensor],
    idle: Sequence[int],
) -> None:
    filled = [
        column.long().where(is_busy, rest) for column, rest in zip(columns, idle, strict=True)
    ]
    cta_info.copy_(torch.stack(filled, dim=1))


def _buffer(
    name: str, given: torch.Tensor | None, shape: tuple[int, ...], like: torch.Tensor
) -> torch.Tensor:
    if given is None:
        return like.new_empty(shape, dtype=torch.int32)
    used = leading(name, given, shape[0])
    check_output(name, used, shape, [torch.int32], like.device)
    return given if used.shape == given.shape else used
