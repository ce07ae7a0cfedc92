"""AITER's schedule tensors, for callers that build them. The kernels here make their own plans."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import torch

from mqa_kernels.aiter.arguments import (
    INT32_MAX,
    check_count,
    check_output,
    device_with_units,
    leading,
)
from mqa_kernels.checks import (
    Indices,
    check_choice,
    check_int,
    check_range,
    check_shape,
    host_indices,
)
from mqa_kernels.planning.rows import MAX_CONTEXT, Rows

_IDLE_DECODE = (0, 0, 1, 0)
_IDLE_PREFILL = (0, 0, 0, 1, 0, 0)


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
    lens = _lengths("context_lens", context_lens, "max_model_len", max_model_len)
    check_shape("context_lens", lens.shape, (batch_size,))
    units = device_with_units(context_lens.device, TotalCuCount).compute_units
    pieces = units * check_count("WavePerEU", WavePerEU) // check_count("next_n", next_n)
    size = _piece_size(-(-lens // check_count("ChunkK", ChunkK)), pieces)
    return context_lens.new_tensor([size], dtype=torch.int32)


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
    lens = _lengths("context_lens", context_lens, "max_seq_len", max_seq_len)
    block_k, next_n = check_count("block_k", block_k), check_count("next_n", next_n)
    rows = len(lens) * next_n
    if parallel_unit_num is None:
        parallel_unit_num = rows * -(-max_seq_len // block_k)
    units = check_int("parallel_unit_num", parallel_unit_num, rows, INT32_MAX, multiple_of=next_n)
    size, pieces = _cut(-(-lens // block_k), units // next_n)
    sequence, first, count = pieces.repeat(next_n, axis=1)
    row = sequence * next_n + np.arange(len(sequence)) % next_n
    columns = (row, first, count, lens[sequence])
    return _schedule(size, columns, _IDLE_DECODE, units, context_lens.device, cta_info_out)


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
    ends = _lengths("local_ends", local_ends, "max_seq_len", max_seq_len)
    starts = host_indices("local_starts", local_starts, ends.shape)
    sequences = host_indices("row_to_batch", row_to_batch, ends.shape)
    units = check_int("parallel_unit_num", parallel_unit_num, len(ends), INT32_MAX)
    size, (row, first, count) = _cut(-(-ends // check_count("block_k", block_k)), units)
    columns = (row, sequences[row], first, count, starts[row], ends[row])
    return _schedule(size, columns, _IDLE_PREFILL, units, local_ends.device, cta_info_out)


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
    lens = host_indices("context_lens", context_lens, ("batch",))
    offsets = host_indices("cu_seq_q", cu_seq_q, (len(lens) + 1,))
    rows = Rows.prefill(np.empty((len(lens), 0), np.int64), lens, offsets, total_q)
    rows.sequences[offsets[-1] :] = len(lens) - 1
    given = [None] * 3 if out is None else out
    check_choice("the length of out", len(given), [3])
    buffers = [_buffer("out", buffer, (total_q,), cu_seq_q.device) for buffer in given]
    for buffer, column in zip(buffers, (rows.sequences, rows.starts, rows.ends), strict=True):
        buffer.copy_(torch.from_numpy(column))
    return tuple(buffers)


def _lengths(name: str, values: torch.Tensor, limit_name: str, limit: int) -> Indices:
    lens = host_indices(name, values, ("n",))
    check_range(name, lens, 0, check_int(limit_name, limit, 0, MAX_CONTEXT))
    return lens


def _piece_size(chunks: Indices, pieces: int) -> int:
    """The fewest chunks to a piece for which `pieces` suffice. If none does, nothing is cut."""
    sizes = range(1, int(chunks.max(initial=1)))
    return 1 + bisect_left(sizes, True, key=lambda size: (-(-chunks // size)).sum() <= pieces)


def _cut(chunks: Indices, pieces: int) -> tuple[int, Indices]:
    """The size of a full piece, and every piece's owner, first chunk and chunk count `[3, n]`."""
    size = _piece_size(chunks, pieces)
    splits = -(-chunks // size)
    owner = np.arange(len(chunks)).repeat(splits)
    first = (np.arange(len(owner)) - (splits.cumsum() - splits)[owner]) * size
    return size, np.stack([owner, first, np.minimum(size, chunks[owner] - first)])


def _schedule(
    size: int,
    columns: Sequence[Indices],
    idle: Sequence[int],
    units: int,
    device: torch.device,
    out: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor, int]:
    cta_info = _buffer("cta_info_out", out, (units, len(idle)), device)
    lines = np.tile(idle, (units, 1))
    lines[: len(columns[0])] = np.column_stack(columns)
    return cta_info.new_tensor([size]), cta_info.copy_(torch.from_numpy(lines)), units


def _buffer(
    name: str, given: torch.Tensor | None, shape: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    if given is None:
        return torch.empty(shape, dtype=torch.int32, device=device)
    used = leading(name, given, shape[0])
    check_output(name, used, shape, [torch.int32], device)
    return given if used.shape == given.shape else used
