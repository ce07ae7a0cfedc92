"""The columns of each row's k largest logits."""

from dataclasses import replace

import torch

from mqa_kernels.aiter.arguments import check_count, check_output, indices_on, leading
from mqa_kernels.checks import check_choice, check_int, check_tensor, with_contiguous_rows
from mqa_kernels.device import Device
from mqa_kernels.indexer.segments import Segments, Selection
from mqa_kernels.indexer.settings import indexer_settings
from mqa_kernels.indexer.top_k import top_k_into
from mqa_kernels.operators import operator
from mqa_kernels.planning.device_rows import DeviceRows
from mqa_kernels.planning.rows import MAX_CONTEXT


def top_k_per_row_decode(
    logits: torch.Tensor,
    next_n: int,
    seqLens: torch.Tensor,
    indices: torch.Tensor,
    numRows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
    stable: bool = False,
    *,
    values: torch.Tensor | None = None,
) -> None:
    """Fills `indices` `[numRows, k]` with columns in ascending order, then -1.

    A sequence has `next_n` causal rows, which its length counts; or `seqLens` `[batch, next_n]`
    has each row's end. `values` gets the logits, then -inf. The result is always stable.
    """
    _check_strides(logits, numRows, stride0, stride1)
    _top_k_per_row_decode(indices, values, logits, next_n, seqLens, numRows, k)


@operator("indices", "values")
def _top_k_per_row_decode(
    indices: torch.Tensor,
    values: torch.Tensor | None,
    logits: torch.Tensor,
    next_n: int,
    lens: torch.Tensor,
    count: int,
    k: int,
) -> None:
    logits = _used_rows(logits, count)
    batch = -(-count // check_count("next_n", next_n))
    lens = leading("seqLens", indices_on(logits.device, "seqLens", lens), batch)
    rows = DeviceRows(num_rows=count, max_query_len=next_n, num_keys=logits.shape[1])
    if lens.ndim == 1 and count == batch * next_n:
        rows = replace(rows, context_lens=lens)
    else:
        if lens.ndim == 1:
            lens = lens[:, None] + torch.arange(1 - next_n, 1, device=lens.device)
        ends = indices_on(logits.device, "seqLens", lens, (batch, next_n)).flatten()
        rows = replace(rows, row_ends=ends[:count])
    _select(logits, rows, k, indices, values, -torch.inf)


def top_k_per_row_prefill(
    logits: torch.Tensor,
    rowStarts: torch.Tensor,
    rowEnds: torch.Tensor,
    indices: torch.Tensor,
    values: torch.Tensor | None,
    numRows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
    stable: bool = False,
) -> None:
    """As `top_k_per_row_decode`, among the columns `[rowStarts[r], rowEnds[r])`.

    Indices count from column 0, not from the start. `values` gets their logits, then 0.
    """
    _check_strides(logits, numRows, stride0, stride1)
    _top_k_per_row_prefill(indices, values, logits, rowStarts, rowEnds, numRows, k)


@operator("indices", "values")
def _top_k_per_row_prefill(
    indices: torch.Tensor,
    values: torch.Tensor | None,
    logits: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    count: int,
    k: int,
) -> None:
    logits = _used_rows(logits, count)
    starts, ends = (
        leading(name, indices_on(logits.device, name, bound), count)
        for name, bound in (("rowStarts", starts), ("rowEnds", ends))
    )
    _select(logits, DeviceRows.contiguous(starts, ends, logits.shape[1]), k, indices, values, 0.0)


def _check_strides(logits: torch.Tensor, rows: int, stride0: int, stride1: int) -> None:
    if logits.ndim == 2 and rows and logits.stride() != (stride0, stride1):
        for dim, (size, stride) in enumerate(((rows, stride0), (logits.shape[1], stride1))):
            if size > 1 and logits.numel():
                check_choice(f"stride{dim}", stride, [logits.stride(dim)])


def _used_rows(logits: torch.Tensor, rows: int) -> torch.Tensor:
    check_tensor("logits", logits, ("rows", "width"), [torch.float32])
    check_int("the width of logits", logits.shape[1], 0, MAX_CONTEXT)
    return logits[: check_int("numRows", rows, 0, len(logits))]


def _select(
    logits: torch.Tensor,
    rows: DeviceRows,
    k: int,
    indices: torch.Tensor,
    values: torch.Tensor | None,
    padding: float,
) -> None:
    def used(name: str, buffer: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        check_output(name, buffer, ("rows", k), [dtype], logits.device)
        return leading(name, buffer, len(logits))

    device = Device.of(logits.device)
    segments = Segments.of(len(logits), logits.shape[1], k, device, indexer_settings(device).top_k)
    indices = used("indices", indices, torch.int32)
    values = (
        logits.new_empty(indices.shape) if values is None else used("values", values, torch.float32)
    )
    nan_counts = indices.new_empty(segments.programs)
    best = Selection(with_contiguous_rows(indices), values.contiguous(), None, nan_counts)
    top_k_into(best, logits, rows, replace(segments, padding=padding))
    for wanted, filled in ((indices, best.indices), (values, best.scores)):
        if filled is not wanted:
            wanted.copy_(filled)
