"""Exact top-k of logits that already exist."""

import torch

from mqa_kernels.checks import IndexLike, check_shape, check_tensor, with_contiguous_rows
from mqa_kernels.device import Backend, Device
from mqa_kernels.indexer import backends
from mqa_kernels.indexer.segments import Ranges, Segments, Selection, empty_selection
from mqa_kernels.indexer.settings import indexer_settings
from mqa_kernels.planning.batch import NO_CACHE, Batch, BatchShape
from mqa_kernels.planning.device_rows import DeviceRows
from mqa_kernels.planning.plan import Plan, Spec
from mqa_kernels.planning.rows import Rows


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
    The ranges are checked on the host. `aiter.top_k_per_row_prefill` leaves them on the device.
    """
    check_tensor("logits", logits, ("rows", "width"), [torch.float32])
    rows = Rows.contiguous(row_starts, row_ends, logits.shape[1])
    check_shape("row_ends", rows.ends.shape, (len(logits),))
    device = Device.of(logits.device)
    starts, ends = device.upload(rows.starts, rows.ends)
    segments = Segments.of(len(rows), rows.longest, k, device, indexer_settings(device).top_k)
    result = empty_selection(len(rows), k, segments.programs, device, slots=False)
    top_k_into(result, logits, DeviceRows.contiguous(starts, ends, rows.longest), segments, backend)
    return result


def top_k_into(
    result: Selection,
    logits: torch.Tensor,
    rows: DeviceRows,
    segments: Segments,
    backend: Backend | None = None,
) -> None:
    """A row that is out of range is empty."""
    device, shape = segments.device, BatchShape.of(rows, 1, None)
    batch = Batch(
        device=device,
        backend=device.backend(backend),
        shape=shape,
        block_size=1,
        num_blocks=NO_CACHE,
        keys_name="the width of logits",
    )
    plan = Plan.of(Spec(batch=batch, layout=None, heads=0, split_kv=0, counts=()), rows)
    arrays = batch.arrays(plan.buffer)
    ranges = Ranges(segments, arrays.rows, arrays.tables, block_size=1, backend=batch.backend)
    backends.load(batch.backend).top_k(with_contiguous_rows(logits), ranges, result)
