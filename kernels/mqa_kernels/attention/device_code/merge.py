"""Joining the partial results of a row that was cut into pieces."""

import triton.language as tl

from mqa_kernels.attention.device_code.softmax import NO_PEAK, normalize, store_result
from mqa_kernels.device_code.jit import kernel


@kernel
def merge_kernel(
    result: tl.tuple,
    partials: tl.tuple,
    merges: tl.tensor,  # int32 [cut rows, 3]
    CONFIG: tl.constexpr,
) -> None:
    """One program to a row and head."""
    HEADS: tl.constexpr = CONFIG.heads
    HEAD_DIM: tl.constexpr = CONFIG.head_dim
    head = tl.program_id(0) % HEADS + tl.arange(0, 1)
    merge = merges + tl.program_id(0) // HEADS * 3
    row, first, parts = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
    dim = tl.arange(0, HEAD_DIM)[None, :]

    weighted = tl.zeros([1, HEAD_DIM], tl.float32)
    peak, total = tl.full([1], NO_PEAK, tl.float32), tl.zeros([1], tl.float32)
    for done in range(0, parts, CONFIG.step):
        part = done + tl.arange(0, CONFIG.step)
        partial, live = (first + part).to(tl.int64) * HEADS + head, part < parts
        log_totals = tl.load(partials.log_totals + partial, live, other=-float("inf"))
        outputs = tl.load(
            partials.outputs + partial[:, None] * HEAD_DIM + dim, live[:, None], other=0.0
        )
        new_peak = tl.maximum(peak, tl.max(log_totals))
        decay, shares = tl.exp2(peak - new_peak), tl.exp2(log_totals - new_peak)
        weighted = weighted * decay[:, None] + tl.sum(outputs * shares[:, None], 0, keep_dims=True)
        peak, total = new_peak, total * decay + tl.sum(shares)

    output, log_total = normalize(weighted, peak, total)
    vector = row.to(tl.int64) * HEADS + head
    store_result(result, vector, head, head < HEADS, dim, output, log_total)
