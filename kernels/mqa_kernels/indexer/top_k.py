"""Exact top-k of logits that already exist."""

import torch

from mqa_kernels.checks import IndexLike, check_shape, check_tensor
from mqa_kernels.device import Backend, Device
from mqa_kernels.indexer import backends
from mqa_kernels.indexer.settings import indexer_settings
from mqa_kernels.indexer.top_k_plan import Selection, empty_selection, plan_top_k
from mqa_kernels.planning.rows import CONTIGUOUS_BLOCK, Rows


def top_k(
    logits: torch.Tensor,
    row_starts: IndexLike,
    row_ends: IndexLike,
    k: int,
    *,
    backend: Backend | None = None,
) -> Selection:
    """The k largest of `logits[r, row_starts[r]:row_ends[r]]`, for each row of a float32 matrix.

    Ties go to the lower column, and -0 ties with 0. A NaN is never selected; -inf can be.
    """
    check_tensor("logits", logits, ("rows", "width"), [torch.float32])
    rows = Rows.contiguous(row_starts, row_ends, logits.shape[1])
    check_shape("row_ends", rows.ends.shape, (len(logits),))
    device = Device.of(logits.device)
    plan = plan_top_k(
        rows, k, CONTIGUOUS_BLOCK, device, device.backend(backend), indexer_settings(device).top_k
    )
    if not logits[:1].is_contiguous():
        logits = logits.contiguous()
    result = empty_selection(len(rows), k, plan.programs, device, slots=False)
    backends.load(plan.backend).top_k(logits, plan, result)
    return result
