"""The kernel that divides checked rows into work items.

Each program writes its own share of the items. All work out the same groups and splits first,
and store the same values, which spares them any waiting for each other.
"""

from functools import partial

import triton
import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.planning.columns import Counts, Item
from mqa_kernels.planning.device_code.lines import ITEM, load_item, load_row, store_line

FIRST_PARTIAL = tl.constexpr(Item._fields.index("first_partial"))
CANDIDATES = tl.constexpr(32)
"""Item sizes that balancing tries. Each is 9% below the one before."""


@partial(kernel, unaligned=["rows"])
def schedule_kernel(
    counts: tl.tensor,  # int32 [Counts]
    groups: tl.tensor,  # int32 [max_groups, Item]: each group as one item
    first_items: tl.tensor,  # int32 [max_groups]
    items: tl.tensor,  # int32 [capacity, Item]
    merges: tl.tensor,  # int32 [at most max_groups, Item]: the first item of each split group
    rows: tl.tensor,  # int32 [num_rows, Row]
    # The rest is a `Division`.
    num_rows: tl.int32,
    group_rows: tl.int32,
    least_rows: tl.int32,
    most_rows: tl.int32,
    max_groups: tl.int32,
    spare_items: tl.int32,
    tile: tl.int32,
    split_kv: tl.int32,
    wave: tl.int32,
    overhead_tiles: tl.int32,
    CONFIG: tl.constexpr,
) -> None:
    wait_for_inputs(True)
    wanted = (group_rows, least_rows, most_rows, max_groups)
    count, tiles, longest = _find_groups(groups, rows, num_rows, wanted, tile, CONFIG)
    tl.debug_barrier()
    orders = (split_kv, wave, overhead_tiles, spare_items)
    size, most = choose_split(_tiles_of, (groups,), (count, tiles, longest), orders, CONFIG)
    totals = _split_groups(groups, first_items, merges, count, size, most, CONFIG)
    tl.debug_barrier()
    _write_items(
        items,
        max_groups + spare_items,
        groups,
        first_items,
        count,
        totals.items,
        size,
        most,
        CONFIG,
    )
    store_line(
        counts,
        Counts(totals.items, totals.merges, totals.partials, count_splits(longest, size, most)),
        count >= 0,
    )


@triton.jit
def _find_groups(
    groups: tl.tensor,
    rows: tl.tensor,
    num_rows: tl.tensor,
    wanted: tl.tuple,
    tile: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Lists the groups. Returns their number, and the sum and the maximum of their tiles."""
    group_rows, least_rows, most_rows, max_groups = wanted
    count, run_start = num_rows * 0, num_rows * 0
    sums, maxima = tl.full([CONFIG.tile], 0, tl.float32), tl.full([CONFIG.tile], 0, tl.int32)
    for base in range(0, num_rows, CONFIG.tile):
        index = base + tl.arange(0, CONFIG.tile)
        exists, has_next = index < num_rows, index + 1 < num_rows
        row = load_row(rows, index, exists)
        continues = _joins(load_row(rows, index - 1, exists & (index > 0)), row, CONFIG)
        is_followed = has_next & _joins(row, load_row(rows, index + 1, has_next), CONFIG)
        run_starts = tl.associative_scan(tl.where(continues, run_start, index), 0, _larger)

        # A group is written by its last row, which has the longest table.
        row_count = (index - run_starts) % group_rows + 1
        first_row = index - row_count + 1
        is_group = exists & (row.sequence >= 0) & ((row_count == group_rows) | ~is_followed)
        is_group &= (row_count >= least_rows) & (row_count <= most_rows)
        if not CONFIG.softmax:
            is_group &= row.end > 0
        first_tile, stop_tile = (
            load_row(rows, first_row, is_group).start // tile,
            tl.cdiv(row.end, tile),
        )
        number = count + tl.cumsum(is_group.to(tl.int32)) - 1
        is_group &= number < max_groups
        first_end = row.end - row_count + 1
        group = (first_row, row_count, row.sequence, first_tile, stop_tile, first_end, row.origin)
        store_line(groups + number * ITEM, group, is_group)

        tiles = tl.where(is_group, stop_tile - first_tile, 0)
        sums, maxima = sums + tiles, tl.maximum(maxima, tiles)
        count += tl.sum(is_group.to(tl.int32))
        if base + CONFIG.tile < num_rows:
            run_start = tl.max(run_starts)
    return count, tl.sum(sums), tl.max(maxima)


@triton.jit
def _joins(above: tl.tuple, row: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """Whether a row can be in a group with the row above it."""
    same_sequence = row.sequence == above.sequence
    if CONFIG.softmax:
        is_causal = (row.end == above.end + 1) & (row.origin == above.origin)
        joins = same_sequence & tl.where(above.end == 0, row.end == 0, is_causal)
    else:
        is_copy = (row.sequence == above.sequence + 1) & (above.end <= row.shared_keys)
        moves_on = (above.start <= row.start) & (row.start < above.end) & (above.end <= row.end)
        joins = (same_sequence | is_copy) & moves_on
    return joins


@triton.jit
def choose_split(
    TILES_OF: tl.constexpr,
    groups: tl.tuple,
    totals: tl.tuple,
    orders: tl.tuple,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """The most tiles to an item, and the most items to a group.

    `TILES_OF(groups, index, exists)` gives the groups' tiles. `totals` are the number of groups,
    and the sum and the maximum of their tiles.
    """
    count, longest, split_kv, spare_items = totals[0], totals[2], orders[0], orders[3]
    if split_kv > 0:
        size, most = count * 0 + 1, tl.minimum(split_kv, 1 + spare_items // tl.maximum(count, 1))
    else:
        size, most = _item_size(TILES_OF, groups, totals, orders, CONFIG), longest
    return size, most


@triton.jit
def _tiles_of(groups: tl.tuple, index: tl.tensor, exists: tl.tensor) -> tl.tensor:
    group = load_item(groups[0], index, exists)
    return group.stop_tile - group.first_tile


@triton.jit
def _item_size(
    TILES_OF: tl.constexpr,
    groups: tl.tuple,
    totals: tl.tuple,
    orders: tl.tuple,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """The most tiles to an item with which the launch should end soonest."""
    count, tiles, longest = totals
    _, wave, overhead_tiles, spare_items = orders
    size, share = tl.maximum(longest, 1), tiles / wave
    # Splitting cannot pay if the groups are short beside a share, or already make one even wave.
    if (spare_items > 0) & (longest > share / 8) & ((count > wave) | (longest > 1.1 * share)):
        # The first candidate splits nothing. The ninth is an even share of one wave.
        candidate = tl.arange(0, CANDIDATES)
        sizes = tl.maximum(tl.ceil(share * tl.exp2(1 - candidate / 8)).to(tl.int32), 1)
        sizes = tl.where(candidate == 0, size, tl.minimum(sizes, size))
        item_counts = tl.full([CONFIG.tile // 8, CANDIDATES], 0, tl.int32)
        item_tiles = tl.zeros(item_counts.shape, tl.float32)
        for base in range(0, count, CONFIG.tile // 8):
            index = base + tl.arange(0, CONFIG.tile // 8)[:, None]
            own = TILES_OF(groups, index, index < count)
            splits = tl.maximum(tl.cdiv(own, sizes[None, :]), 1)
            item_counts += tl.where(index < count, splits, 0)
            item_tiles = tl.maximum(item_tiles, own / splits)
        items, slowest = tl.sum(item_counts, 0), tl.max(item_tiles, 0) + overhead_tiles
        # Equal items run in whole waves. Unequal ones fill the gaps, but for about half of one.
        in_waves = tl.cdiv(items, wave) * slowest
        in_gaps = tl.maximum(share + items * overhead_tiles / wave + slowest / 2, slowest)
        time = tl.where(items <= count + spare_items, tl.minimum(in_waves, in_gaps), float("inf"))
        size = tl.max(tl.where(time == tl.min(time), sizes, 0))
    return size


@triton.jit
def _split_groups(
    groups: tl.tensor,
    first_items: tl.tensor,
    merges: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    most: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Numbers each group's items and partial results, and lists the groups to merge."""
    items, merged, partials = count * 0, count * 0, count * 0
    for base in range(0, count, CONFIG.tile):
        index = base + tl.arange(0, CONFIG.tile)
        group = load_item(groups, index, index < count)
        splits = count_splits(group.stop_tile - group.first_tile, size, most)
        splits = tl.where(index < count, splits, 0)
        tl.store(first_items + index, items + tl.cumsum(splits) - splits, index < count)
        items += tl.sum(splits)
        if CONFIG.softmax:
            # One scan numbers both the merges and the partial results.
            own = tl.where(splits > 1, (splits * group.row_count).to(tl.int64) << 32 | 1, 0)
            before, total = tl.cumsum(own) - own, tl.sum(own)
            first_partial = partials + (before >> 32).to(tl.int32)
            tl.store(groups + index * ITEM + FIRST_PARTIAL, first_partial, index < count)
            merge = merges + (merged + before.to(tl.int32)) * ITEM
            store_line(
                merge,
                _item(group, group.first_tile, group.stop_tile, first_partial, splits),
                splits > 1,
            )
            merged, partials = merged + total.to(tl.int32), partials + (total >> 32).to(tl.int32)
    return Counts(items, merged, partials, most)


@triton.jit
def _write_items(
    items: tl.tensor,
    capacity: tl.tensor,
    groups: tl.tensor,
    first_items: tl.tensor,
    group_count: tl.tensor,
    item_count: tl.tensor,
    size: tl.tensor,
    most: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    for base in range(tl.program_id(0) * CONFIG.tile, capacity, tl.num_programs(0) * CONFIG.tile):
        index = base + tl.arange(0, CONFIG.tile)
        # Last rows first: a prefill's are its longest, and short items should fill the last wave.
        number = item_count - 1 - index
        # Each step of the search waits for memory. If nothing was split, there is none to make.
        exists, span = number >= 0, tl.where(item_count == group_count, 1, group_count)
        owner = tl.where(item_count == group_count, tl.maximum(number, 0), 0)
        while span > 1:
            middle = owner + span // 2
            owner = tl.where(tl.load(first_items + middle) <= number, middle, owner)
            span -= span // 2
        group = load_item(groups, owner, exists)
        split = tl.where(exists, number - tl.load(first_items + owner, exists, other=0), 0)
        splits = count_splits(group.stop_tile - group.first_tile, size, most)
        store_line(items + index * ITEM, split_of(group, split, splits, CONFIG), index < capacity)


@triton.jit
def split_of(
    group: tl.tuple, split: tl.tensor, splits: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """The item with an even share of the group's tiles."""
    tiles = group.stop_tile - group.first_tile
    first_tile = group.first_tile + split * (tiles // splits) + tl.minimum(split, tiles % splits)
    stop_tile = first_tile + tiles // splits + (split < tiles % splits)
    first_partial = group.first_partial + split if CONFIG.softmax else split
    return _item(group, first_tile, stop_tile, first_partial, splits)


@triton.jit
def count_splits(tiles: tl.tensor, size: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(tl.cdiv(tiles, size), most), 1)


@triton.jit
def _item(
    group: tl.tuple,
    first_tile: tl.tensor,
    stop_tile: tl.tensor,
    first_partial: tl.tensor,
    splits: tl.tensor,
) -> tl.tuple:
    return Item(
        group.first_row, group.row_count, group.sequence, first_tile, stop_tile,
        group.first_end, group.first_new, first_partial, splits,
    )  # fmt: skip


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)
