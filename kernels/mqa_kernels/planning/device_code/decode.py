"""Both planning kernels in one, for attention with one row to a sequence. Each row is a group.

A program takes one sequence. It works out the splits from all the lengths, so it waits for no other
program. A sequence with a bad block id keeps its splits, which are then empty.
"""

from functools import partial

import triton
import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.planning.columns import Counts, Item, Row
from mqa_kernels.planning.device_code.lines import ITEM, ROW, store_line
from mqa_kernels.planning.device_code.rows import BAD_BLOCK, copy_table
from mqa_kernels.planning.device_code.schedule import choose_split, count_splits, split_of


@partial(kernel, unaligned=["block_tables", "context_lens"])
def decode_plan_kernel(
    # As for `rows_kernel`.
    rows: tl.tensor,
    tables: tl.tensor,
    table_width: tl.int64,
    errors: tl.tensor,
    block_tables: tl.tensor,
    context_lens: tl.tensor,  # At most `CONFIG.tile`.
    table_stride: tl.int64,
    block_size: tl.int32,
    num_blocks: tl.int32,
    max_keys: tl.int32,
    window: tl.int32,
    # As for `schedule_kernel`.
    counts: tl.tensor,
    items: tl.tensor,
    merges: tl.tensor,
    spare_items: tl.int32,
    tile: tl.int32,
    split_kv: tl.int32,
    wave: tl.int32,
    overhead_tiles: tl.int32,
    CONFIG: tl.constexpr,
) -> None:
    wait_for_inputs(True)
    sequence, batch, index = tl.program_id(0), tl.num_programs(0), tl.arange(0, CONFIG.tile)
    lengths = (context_lens, max_keys, window, tile)
    tiles = _tiles_of(lengths, index, index < batch)
    start, end, is_sound = _keys_of(lengths, sequence, sequence < batch)

    if end > 0:
        table, pool = tables + sequence * table_width, (block_size, num_blocks)
        found = copy_table(table, block_tables, table_stride, sequence, start, end, pool, CONFIG)
        is_sound = found != BAD_BLOCK
    start, end = tl.where(is_sound, start, 0), tl.where(is_sound, end, 0)
    store_line(rows + sequence * ROW, Row(sequence, start, end, end - 1, end * 0), end >= 0)
    tl.store(errors + sequence, 1 - is_sound.to(tl.int32))
    tl.store(errors + batch, 0)

    sizes = (batch, tl.sum(tiles.to(tl.float32)), tl.max(tiles))
    orders = (split_kv, wave, overhead_tiles, spare_items)
    size, most = choose_split(_tiles_of, lengths, sizes, orders, CONFIG)
    splits = tl.where(index < batch, count_splits(tiles, size, most), 0)
    # One sum counts the items, and above them the sequences that are split.
    packed = (splits > 1).to(tl.int64) << 32 | splits
    before = _counted(tl.sum(tl.where(index < sequence, packed, 0)), sequence)
    total = _counted(tl.sum(packed), batch)
    own = tl.sum(tl.where(index == sequence, splits, 0))
    summary = Counts(total.items, total.merges, total.partials, count_splits(sizes[2], size, most))
    store_line(counts, summary, sequence == 0)

    first_tile, stop_tile, one = start // tile, tl.cdiv(end, tile), end * 0 + 1
    group = Item(sequence, one, sequence, first_tile, stop_tile, end, end - 1, before.partials, own)
    store_line(merges + before.merges * ITEM, group, own > 1)
    for base in range(0, own, CONFIG.tile):
        split = base + index
        place = total.items - 1 - before.items - split
        store_line(items + place * ITEM, split_of(group, split, own, CONFIG), split < own)
    stop = (batch + spare_items) * ITEM
    for base in range(total.items * ITEM + sequence * CONFIG.tile, stop, batch * CONFIG.tile):
        tl.store(items + base + index, 0, base + index < stop)


@triton.jit
def _keys_of(lengths: tl.tuple, sequence: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """A sequence's range, and whether its length is in bounds. If not, the range is empty."""
    context_lens, max_keys, window, _ = lengths
    length = tl.load(context_lens + sequence, exists, other=0)
    is_sound = (length >= 0) & (length <= max_keys)
    end = tl.where(is_sound, length, 0).to(tl.int32)
    return tl.maximum(end - window, 0), end, is_sound


@triton.jit
def _tiles_of(lengths: tl.tuple, sequence: tl.tensor, exists: tl.tensor) -> tl.tensor:
    start, end, _ = _keys_of(lengths, sequence, exists)
    return tl.cdiv(end, lengths[3]) - start // lengths[3]


@triton.jit
def _counted(packed: tl.tensor, sequences: tl.tensor) -> tl.tuple:
    """Each item leaves a partial result, unless it is its sequence's only one."""
    items, merges = packed.to(tl.int32), (packed >> 32).to(tl.int32)
    return Counts(items, merges, items - (sequences - merges), items * 0)
