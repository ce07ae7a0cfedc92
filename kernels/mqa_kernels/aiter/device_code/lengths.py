"""From AITER's page offsets to the lengths that a plan takes."""

from functools import partial

import triton
import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs


@partial(kernel, unaligned=["qo_indptr", "kv_indptr", "last_page_lens", "global_indptr"])
def lengths_kernel(
    lens: tl.tensor,  # int32 [count]: of each sequence, or of each row
    offsets: tl.tensor,  # int64 [count]: where its pages start
    count: tl.int32,
    # The caller's, as in `PackedBatch`. The last two may be None.
    qo_indptr: tl.tensor,
    kv_indptr: tl.tensor,
    last_page_lens: tl.tensor,
    global_indptr: tl.tensor,
    sequences: tl.int32,
    entries: tl.int64,
    page_size: tl.int32,
    max_keys: tl.int32,
    world_size: tl.int32,
    rank: tl.int32,
    CONFIG: tl.constexpr,
) -> None:
    """A bad offset or last-page length gives a length of 0."""
    wait_for_inputs(True)
    index = tl.program_id(0) * CONFIG.tile + tl.arange(0, CONFIG.tile)
    sequence = _owner(qo_indptr, sequences, index) if CONFIG.by_row else index
    exists = sequence < sequences

    first, stop = _span(kv_indptr, sequence, exists)
    is_sound = (first >= 0) & (first < stop) & (stop <= entries)
    length = (stop - first) * page_size
    if last_page_lens is not None:
        last = tl.load(last_page_lens + sequence, exists, other=0)
        is_sound &= (last >= 0) & (last <= page_size)
        length += last - page_size
    length = tl.where(is_sound & (length <= max_keys), length, 0)

    if CONFIG.by_row:
        first_row, stop_row = _span(qo_indptr, sequence, exists)
        if CONFIG.is_causal:
            total = length
            if global_indptr is not None:
                global_first, global_stop = _span(global_indptr, sequence, exists)
                total = global_stop - global_first
            seen = total - (stop_row - 1 - index)
            length = tl.minimum(tl.maximum(seen - rank + world_size - 1, 0) // world_size, length)
        length = tl.where((first_row <= index) & (index < stop_row), length, 0)
    tl.store(lens + index, length.to(tl.int32), index < count)
    tl.store(offsets + index, first, index < count)


@triton.jit
def _owner(qo_indptr: tl.tensor, sequences: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The last sequence that starts by each row."""
    owner, span = row * 0, sequences
    while span > 1:
        middle = owner + span // 2
        owner = tl.where(tl.load(qo_indptr + middle) <= row, middle, owner)
        span -= span // 2
    return owner


@triton.jit
def _span(indptr: tl.tensor, sequence: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = tl.load(indptr + sequence, exists, other=0)
    return first.to(tl.int64), tl.load(indptr + sequence + 1, exists, other=0).to(tl.int64)
