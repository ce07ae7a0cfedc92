"""The top-k kernel. A program selects from one segment of a row, of any length."""

from functools import partial

import triton
import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.indexer.device_code.segments import find_segment
from mqa_kernels.planning.device_code.lines import load_row


@partial(
    kernel,
    unaligned=[
        "source",
        "rows",
        "kept_indices",
        "kept_scores",
        "indices",
        "scores",
        "slots",
        "nan_counts",
    ],
)
def top_k_kernel(
    source: tl.tensor,  # float32: the logits, or in the second round `kept_scores`
    stride: tl.int64,
    rows: tl.tensor,  # int32 [num_rows, Row]
    num_rows: tl.int32,
    may_cut: tl.int32,
    second_round: tl.int32,
    shortlists: tl.tensor,  # int64 [programs, piles], or empty for radix select
    piles: tl.int32,
    kept_indices: tl.tensor,  # int32 [programs, k]: the best of each segment of a row that was cut
    kept_scores: tl.tensor,
    indices: tl.tensor,  # int32 [num_rows, k]
    indices_stride: tl.int64,
    scores: tl.tensor,  # float32 [num_rows, k]
    padding: tl.float32,
    slots: tl.tensor,  # int32 [num_rows, k]
    with_slots: tl.int32,
    nan_counts: tl.tensor,  # int32 [programs], filled in the first round
    tables: tl.tensor,  # int32 [sequences, table_width]
    table_width: tl.int64,
    k: tl.int32,
    BODY: tl.constexpr,  # The `select` of `select_by_radix` or `select_by_piles`.
    CONFIG: tl.constexpr,
) -> None:
    wait_for_inputs(False)
    program, is_second = tl.program_id(0), second_round == 1
    index, first, segments = program, program, program * 0 + 1
    if may_cut == 1:
        index, first, segments = find_segment(rows, num_rows, k, is_second, CONFIG)
    if segments <= second_round:
        tl.store(nan_counts + program, 0, ~is_second)
        return

    row = load_row(rows, index, index >= 0)
    share, extra = (row.end - row.start) // segments, (row.end - row.start) % segments
    segment = program - first
    start = tl.where(is_second, first * k, row.start + segment * share + tl.minimum(segment, extra))
    length = tl.where(is_second, segments * k, share + (segment < extra))
    source += tl.where(is_second, 0, index) * stride + start
    is_final, at = is_second | (segments == 1), index.to(tl.int64) * k
    result = (
        _either(is_final, indices + index * indices_stride, kept_indices + program * k),
        _either(is_final, scores + at, kept_scores + program * k),
        slots + at,
        is_final & (with_slots == 1),
        k,
    )
    lookup = (kept_indices, is_second, tables + row.sequence * table_width)
    kept, nans = BODY(result, lookup, (source, start, length), (shortlists, piles), CONFIG)
    _pad(result, kept, tl.where(is_final, padding, float("nan")), CONFIG)
    tl.store(nan_counts + program, nans, ~is_second)


@triton.jit
def _pad(result: tl.tuple, kept: tl.tensor, padding: tl.tensor, CONFIG: tl.constexpr) -> None:
    indices, scores, slots, with_slots, k = result
    for first in range(kept, k, CONFIG.threads):
        unused = first + tl.arange(0, CONFIG.threads)
        tl.store(indices + unused, -1, unused < k)
        tl.store(scores + unused, padding, unused < k)
        if with_slots:
            tl.store(slots + unused, -1, unused < k)


@triton.jit
def _either(condition: tl.tensor, pointer: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Triton 3.6's AMD back end aborts on a `where` of two pointers."""
    return tl.where(condition, pointer.to(tl.int64), other.to(tl.int64)).to(pointer.dtype)
