"""The logits of a decode that has no plan. Each program plans its own item, and then scores it.

The planning kernels take about 10 µs, which a call that cannot share them among layers would pay
each time. This takes under one, but does not find sequences whose tables are equal.
"""

from functools import partial

import triton
import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.planning.columns import Row
from mqa_kernels.planning.device_code.lines import ROW, store_line
from mqa_kernels.planning.device_rows import MAX_UNPLANNED_SEQUENCES

SEQUENCES = tl.constexpr(MAX_UNPLANNED_SEQUENCES)
ENTRIES = tl.constexpr(128)
"""Block ids in one loop step."""


@partial(kernel, unaligned=["rows", "block_tables", "lengths"])
def decode_logits_kernel(
    # As for `logits_kernel`, but `tables` and `rows` start out undefined.
    logits: tl.tensor,
    logits_stride: tl.int64,
    q: tl.tensor,
    q_scales: tl.tensor,
    weights: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    tables: tl.tensor,
    table_width: tl.int64,
    rows: tl.tensor,
    block_tables: tl.tensor,  # the caller's [batch, max_blocks]
    table_stride: tl.int64,
    lengths: tl.tensor,  # the caller's [batch, next_n] if `by_row`, else [batch]
    by_row: tl.int32,
    batch: tl.int32,
    next_n: tl.int32,  # 1 or 2
    max_keys: tl.int32,
    num_blocks: tl.int32,
    shares: tl.int32,  # An item has at most this share of all tiles.
    INDICES: tl.constexpr,  # `indices`, in the language of this launch.
    BODY: tl.constexpr,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    wait_for_inputs(False)
    program, index = tl.program_id(0), INDICES(SEQUENCES)
    given = (lengths, by_row, batch, next_n, max_keys)
    tiles = tl.cdiv(tl.maximum(_end(given, index, 0), _end(given, index, next_n - 1)), CONFIG.tile)
    counts = tl.cdiv(tiles, tl.maximum(tl.cdiv(tl.sum(tiles, 0), shares), 1))
    firsts = tl.cumsum(counts) - counts
    is_own = (firsts <= program) & (program < firsts + counts)
    # One sum brings all three.
    found = tl.sum(tl.where(is_own, index.to(tl.int64) << 32 | firsts << 16 | counts, 0), 0)
    sequence, split, splits = (
        found >> 32,
        program - (found.to(tl.int32) >> 16),
        found.to(tl.int32) & 0xFFFF,
    )
    if splits == 0:
        return

    longest = tl.maximum(_end(given, sequence, 0), _end(given, sequence, next_n - 1))
    share, extra = tl.cdiv(longest, CONFIG.tile) // splits, tl.cdiv(longest, CONFIG.tile) % splits
    first_tile = split * share + tl.minimum(split, extra)
    stop_tile = first_tile + share + (split < extra)

    # Programs that share a row or a block store the same values.
    member = INDICES(2)
    line = Row(
        member * 0,
        member * 0,
        _end(given, sequence + member * 0, member % next_n),
        member * 0,
        member * 0,
    )
    store_line(rows + (sequence * next_n + member) * ROW, line, member < next_n)
    table, stop = (
        tables + sequence * table_width,
        tl.cdiv(stop_tile * CONFIG.tile, LAYOUT.block_size),
    )
    bad_blocks = INDICES(ENTRIES) * 0
    for base in range(first_tile * CONFIG.tile // LAYOUT.block_size, stop, ENTRIES):
        entry = base + INDICES(ENTRIES)
        is_needed = (entry < stop) & (entry * LAYOUT.block_size < longest)
        block = tl.load(block_tables + sequence * table_stride + entry, is_needed, other=0)
        is_bad = (block < 0) | (block >= num_blocks)
        tl.store(table + entry, tl.where(is_bad, 0, block), entry < stop)
        bad_blocks |= is_bad.to(tl.int32)
    stop_tile = tl.where(tl.max(bad_blocks, 0) == 0, stop_tile, first_tile)
    tl.debug_barrier()

    work = (sequence * next_n, next_n, table, first_tile, stop_tile)
    tensors = (logits, logits_stride, q, weights, values, scales, rows)
    if CONFIG.max_rows >= 2 and next_n > 1:
        BODY(work, tensors, q_scales, 2, LAYOUT, CONFIG)
    else:
        BODY(work, tensors, q_scales, 1, LAYOUT, CONFIG)


@triton.jit
def indices(COUNT: tl.constexpr) -> tl.tensor:
    return tl.arange(0, COUNT)


@triton.jit
def _end(given: tl.tuple, sequence: tl.tensor, member: tl.tensor) -> tl.tensor:
    """Where a row ends. One that is out of range is empty."""
    lengths, by_row, batch, next_n, max_keys = given
    at = sequence + by_row * (sequence * (next_n - 1) + member)
    length = tl.load(lengths + at, sequence < batch, other=0)
    length = tl.where((length < 0) | (length > max_keys), 0, length).to(tl.int32)
    return tl.maximum(length - (1 - by_row) * (next_n - 1 - member), 0)
