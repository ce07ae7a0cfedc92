"""The kernel that checks a batch, and copies it into a plan. A program takes one sequence.

A bad length or offset makes its own rows empty, and a bad block id all the rows of its sequence.
Later kernels read only the copy, so nothing in the caller's tensors can send them out of bounds.
"""

from functools import partial

import triton
import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.planning.columns import Row
from mqa_kernels.planning.device_code.lines import ROW, store_line
from mqa_kernels.planning.device_rows import TENSOR_FIELDS

BAD_BLOCK = tl.constexpr(-1)


@partial(kernel, unaligned=TENSOR_FIELDS)
def rows_kernel(
    rows: tl.tensor,  # int32 [num_rows, Row]
    tables: tl.tensor,  # int32 [sequences, table_width]
    table_width: tl.int64,
    errors: tl.tensor,  # int32 [sequences + 1]
    # The caller's, as in `DeviceRows`. Each may be None.
    block_tables: tl.tensor,
    context_lens: tl.tensor,
    cu_seqlens_q: tl.tensor,
    row_sequences: tl.tensor,
    row_starts: tl.tensor,
    row_ends: tl.tensor,
    first_new: tl.tensor,
    table_stride: tl.int64,
    num_rows: tl.int32,
    next_n: tl.int32,
    block_size: tl.int32,
    num_blocks: tl.int32,  # Negative if no cache is read.
    max_keys: tl.int32,
    max_span: tl.int32,
    window: tl.int32,
    CONFIG: tl.constexpr,
) -> None:
    wait_for_inputs(True)
    sequence, batch = tl.program_id(0), tl.num_programs(0) - 1
    is_real = sequence < batch  # The last program takes the rows of no sequence.
    is_sound = sequence >= 0
    if cu_seqlens_q is not None:
        first, stop, is_sound = _own_rows(cu_seqlens_q, sequence, batch, num_rows, CONFIG.tile)
    elif row_sequences is not None:
        first, stop = sequence * 0, num_rows
    else:
        first, stop = sequence * next_n, tl.minimum((sequence + 1) * next_n, num_rows)

    real_rows = tl.where(is_real, num_rows, 0)
    limits = (max_keys, max_span, window)
    if context_lens is not None:
        length = tl.load(context_lens + sequence, is_real & (first < stop), other=0).to(tl.int64)
        is_sound &= (length >= 0) & (length <= max_keys)
        high = tl.where(is_sound, length, 0).to(tl.int32)
        low = tl.maximum(high - (stop - first) + 1 - window, 0)
    else:
        lows, highs = (
            tl.full([CONFIG.tile], max_keys, tl.int32),
            tl.full([CONFIG.tile], 0, tl.int32),
        )
        for base in range(first, stop, CONFIG.tile):
            row = base + tl.arange(0, CONFIG.tile)
            is_own = _is_own(row_sequences, row, stop, sequence, batch)
            start, end, _ = _range(
                row_starts, row_ends, row, is_own & (row < real_rows), limits, CONFIG
            )
            lows, highs = tl.minimum(lows, tl.where(end > 0, start, lows)), tl.maximum(highs, end)
        high = tl.max(highs)
        low = high * 0
        if row_starts is not None or CONFIG.softmax:
            low = tl.minimum(tl.min(lows), high)

    agreeing = high * 0
    if num_blocks >= 0 and high > 0:
        table, pool = tables + sequence * table_width, (block_size, num_blocks)
        agreeing = copy_table(table, block_tables, table_stride, sequence, low, high, pool, CONFIG)
    has_keys = agreeing != BAD_BLOCK
    shared_keys = tl.where(has_keys & (low == 0), agreeing * block_size, 0)
    line_of_table = tl.where(is_real, sequence, -1 if CONFIG.skips_padding else 0)

    mistakes = tl.full([CONFIG.tile], 0, tl.int32)
    for base in range(first, stop, CONFIG.tile):
        row = base + tl.arange(0, CONFIG.tile)
        is_own = _is_own(row_sequences, row, stop, sequence, batch)
        if context_lens is not None:
            origin = tl.where(has_keys, high, 0) - (stop - first) + row * 0
            end = tl.maximum(origin + row - first + 1, 0)
            start = tl.maximum(end - window, 0)
        else:
            start, end, is_bad = _range(
                row_starts, row_ends, row, is_own & (row < real_rows), limits, CONFIG
            )
            mistakes |= (is_own & (is_bad | (row >= real_rows))).to(tl.int32)
            start, end = tl.where(has_keys, start, 0), tl.where(has_keys, end, 0)
            origin = end - 1
            if first_new is not None:
                origin = tl.load(first_new + row, is_own, other=0).to(tl.int32)
        if not CONFIG.softmax:
            origin = start if CONFIG.is_relative else row * 0
        line = Row(line_of_table + row * 0, start, end, origin, shared_keys + row * 0)
        store_line(rows + row.to(tl.int64) * ROW, line, is_own)
    is_sound &= has_keys
    if context_lens is None:
        is_sound &= tl.max(mistakes) == 0
    tl.store(errors + sequence, 1 - is_sound.to(tl.int32))


@triton.jit
def _own_rows(
    offsets: tl.tensor,
    sequence: tl.tensor,
    batch: tl.tensor,
    num_rows: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The running maximum of the offsets gives every row one owner, whatever they hold."""
    offset = tl.load(offsets + sequence).to(tl.int64)
    following = tl.load(offsets + sequence + 1, sequence < batch, other=0).to(tl.int64)
    following = tl.where(sequence < batch, following, num_rows)
    earlier = tl.zeros([TILE], tl.int64)
    for base in range(1, sequence + 1, TILE):
        index = base + tl.arange(0, TILE)
        earlier = tl.maximum(earlier, tl.load(offsets + index, index <= sequence, other=0))
    first = tl.minimum(tl.max(earlier), num_rows)
    stop = tl.minimum(tl.maximum(first, following), num_rows)
    return first.to(tl.int32), stop.to(tl.int32), (first == offset) & (stop == following)


@triton.jit
def _is_own(
    row_sequences: tl.tensor, row: tl.tensor, stop: tl.tensor, sequence: tl.tensor, batch: tl.tensor
) -> tl.tensor:
    is_own = row < stop
    if row_sequences is not None:
        named = tl.load(row_sequences + row, is_own, other=0)
        is_own &= tl.where((named < 0) | (named > batch), batch, named) == sequence
    return is_own


@triton.jit
def _range(
    row_starts: tl.tensor,
    row_ends: tl.tensor,
    row: tl.tensor,
    is_own: tl.tensor,
    limits: tl.tuple,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Each row's keys, and whether they were out of range. Then, or if not our own, it has none."""
    max_keys, max_span, window = limits
    end = tl.load(row_ends + row, is_own, other=0)
    start = end * 0 if row_starts is None else tl.load(row_starts + row, is_own, other=0)
    if CONFIG.clamps_ranges:
        start, end = tl.maximum(start, 0), tl.minimum(end, max_keys)
    is_bad = (start < end) & ((start < 0) | (end > max_keys) | (end - start > max_span))
    has_keys = (start < end) & ~is_bad
    start, end = tl.where(has_keys, start, 0).to(tl.int32), tl.where(has_keys, end, 0).to(tl.int32)
    return tl.maximum(start, end - window), end, is_bad


@triton.jit
def copy_table(
    table: tl.tensor,
    block_tables: tl.tensor,
    stride: tl.tensor,
    sequence: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    pool: tl.tuple,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Copies the ids of keys `[low, high)`, with block 0 around them up to whole tiles.

    Returns `BAD_BLOCK`, or the first entry that differs from that of the sequence before.
    """
    block_size, num_blocks = pool
    PADDING: tl.constexpr = CONFIG.table_padding
    first, stop = low // block_size, tl.cdiv(high, block_size)
    padded_stop = tl.cdiv(tl.cdiv(high, PADDING) * PADDING, block_size)
    found = tl.full([CONFIG.entries], stop, tl.int32)
    for base in range(low // PADDING * PADDING // block_size, padded_stop, CONFIG.entries):
        entry = base + tl.arange(0, CONFIG.entries)
        is_needed = (entry >= first) & (entry < stop)
        if block_tables is None:
            block = tl.where(is_needed, entry, 0)
        else:
            source = block_tables + sequence * stride + entry
            block = tl.load(source, is_needed, other=0)
            if not CONFIG.softmax:
                before = tl.load(source - tl.minimum(sequence, 1) * stride, is_needed, other=0)
                found = tl.where(block != before, tl.minimum(found, entry), found)
        is_bad = (block < 0) | (block >= num_blocks)
        found = tl.where(is_bad, BAD_BLOCK, found)
        tl.store(table + entry, tl.where(is_bad, 0, block), entry < padded_stop)
    return tl.min(found)
