"""Sparse latent attention: a fixed grid of rows, splits and groups of heads."""

from functools import partial

import triton
import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.latent.device_code.keys import Keys
from mqa_kernels.latent.device_code.scores import Share
from mqa_kernels.planning.device_code.lines import load_row

MAX_ENTRIES = tl.constexpr(2**30)
"""In one row's list, so that the numbers of its last tile fit in int32."""


@partial(kernel, unaligned=["lengths", "extra_lengths"])
def sparse_kernel(
    call: tl.tuple,
    first_row: tl.int32,
    splits: tl.int32,
    listed: tl.tuple,
    num_blocks: tl.int32,
    width: tl.int64,  # The last dimension of the indices.
    index_stride: tl.int64,
    lengths: tl.tensor,
    rows_per_length: tl.int32,  # 0 if there are no lengths.
    length_stride: tl.int64,
    table_width: tl.int64,
    # The same again, if there is a second list.
    extra_listed: tl.tuple,
    extra_num_blocks: tl.int32,
    extra_width: tl.int64,
    extra_index_stride: tl.int64,
    extra_lengths: tl.tensor,
    extra_rows_per_length: tl.int32,
    extra_length_stride: tl.int64,
    extra_table_width: tl.int64,
    BODY: tl.constexpr,  # An `attend_split`, in the language of this launch.
    SOURCE: tl.constexpr,
    EXTRA_SOURCE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    wait_for_inputs(True)
    task, group = tl.program_id(0) // CONFIG.head_groups, tl.program_id(0) % CONFIG.head_groups
    row, split = first_row + task // splits, task % splits
    share = Share(row, row * 0 + 1, group * CONFIG.queries, row, row, row * splits + split, splits)

    sizes = (num_blocks, width, index_stride, lengths, rows_per_length, length_stride, table_width)
    keys = _keys_of(listed, sizes, row, SOURCE, CONFIG.tile)
    extra_keys, tiles = keys, keys.tiles
    if EXTRA_SOURCE is not None:
        extra_sizes = (
            extra_num_blocks, extra_width, extra_index_stride,
            extra_lengths, extra_rows_per_length, extra_length_stride, extra_table_width,
        )  # fmt: skip
        extra_keys = _keys_of(extra_listed, extra_sizes, row, EXTRA_SOURCE, CONFIG.tile)
        tiles += extra_keys.tiles

    # The splits share out the tiles of both lists as one run.
    first_tile = split * (tiles // splits) + tl.minimum(split, tiles % splits)
    stop_tile = first_tile + tiles // splits + (split < tiles % splits)
    extra_keys = _some_of(extra_keys, first_tile - keys.tiles, stop_tile - keys.tiles, CONFIG.tile)
    keys = _some_of(keys, first_tile, stop_tile, CONFIG.tile)
    BODY(call, share, keys, extra_keys, SOURCE, EXTRA_SOURCE, CONFIG)


@triton.jit
def _keys_of(
    listed: tl.tuple, sizes: tl.tuple, row: tl.tensor, SOURCE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """All of a row's keys. No value in the caller's tensors can lead outside the list."""
    num_blocks, width, index_stride, lengths, rows_per_length, length_stride, table_width = sizes
    if SOURCE.is_paged:
        line = load_row(listed.rows, row, row >= 0)
        table, low, high = listed.tables + line.sequence * table_width, line.start, line.end
    else:
        slots = num_blocks.to(tl.int64) * SOURCE.block_size
        table, low, high = listed.indices, row * 0, tl.minimum(slots, 2**31 - 1).to(tl.int32)

    if not SOURCE.is_listed:
        entries, start, stop = table, low, high
    else:
        if listed.offsets is None:
            offset, count = row * index_stride, width
        else:
            offset = _clamp(tl.load(listed.offsets + row), width)
            count = _clamp(tl.load(listed.offsets + row + 1), width) - offset
        own = row // tl.maximum(rows_per_length, 1) * length_stride
        count = tl.minimum(count, tl.load(lengths + own, rows_per_length > 0, other=MAX_ENTRIES))
        entries, start = listed.indices + offset, row * 0
        stop = _clamp(count, MAX_ENTRIES).to(tl.int32)
    tiles = (stop - start + TILE - 1) // TILE
    return Keys(listed.cache, num_blocks, entries, table, start, tiles, start, stop, low, high)


@triton.jit
def _some_of(
    keys: tl.tuple, first_tile: tl.tensor, stop_tile: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    first_tile, stop_tile = _clamp(first_tile, keys.tiles), _clamp(stop_tile, keys.tiles)
    return Keys(
        keys.cache, keys.num_blocks, keys.entries, keys.table,
        keys.first + first_tile * TILE, stop_tile - first_tile,
        keys.start, keys.stop, keys.low, keys.high,
    )  # fmt: skip


@triton.jit
def _clamp(number: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(number, 0), most)
