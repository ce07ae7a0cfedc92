"""The columns of each row's k largest logits."""

import numpy as np
import torch

from mqa_kernels.aiter.arguments import check_count, check_output, leading
from mqa_kernels.checks import IndexLike, check_choice, check_int, check_shape, host_indices
from mqa_kernels.indexer.top_k import top_k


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
) -> None:
    """Fills `indices` `[numRows, k]` with columns in ascending order, then -1.

    A sequence has `next_n` causal rows, which its length counts. The result is always stable.
    """
    logits = _used_rows(logits, numRows, stride0, stride1)
    sequence, query = np.divmod(np.arange(numRows), check_count("next_n", next_n))
    lens = host_indices("seqLens", leading("seqLens", seqLens, -(-numRows // next_n)), ("batch",))
    ends = lens[sequence] - next_n + query + 1
    _select(logits, np.zeros_like(ends), ends, k, indices, None)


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
    logits = _used_rows(logits, numRows, stride0, stride1)
    starts, ends = leading("rowStarts", rowStarts, numRows), leading("rowEnds", rowEnds, numRows)
    _select(logits, starts, ends, k, indices, values)


def _used_rows(logits: torch.Tensor, rows: int, stride0: int, stride1: int) -> torch.Tensor:
    check_shape("logits", logits.shape, ("rows", "width"))
    logits = logits[: check_int("numRows", rows, 0, len(logits))]
    for dim, stride in enumerate((stride0, stride1)):
        if logits.shape[dim] > 1 and logits.numel():
            check_choice(f"stride{dim}", stride, [logits.stride(dim)])
    return logits


def _select(
    logits: torch.Tensor,
    starts: IndexLike,
    ends: IndexLike,
    k: int,
    indices: torch.Tensor,
    values: torch.Tensor | None,
) -> None:
    def used(name: str, buffer: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        check_output(name, buffer, ("rows", k), [dtype], logits.device)
        return leading(name, buffer, len(logits))

    indices = used("indices", indices, torch.int32)
    values = None if values is None else used("values", values, torch.float32)
    best = top_k(logits, starts, ends, k)
    indices.copy_(best.indices)
    if values is not None:
        values.copy_(best.scores.where(best.indices >= 0, 0.0))
