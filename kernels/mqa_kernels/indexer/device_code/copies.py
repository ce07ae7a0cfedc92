"""Kernels that only move bytes: masking the logits, and gathering keys from their blocks."""

from functools import partial

import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.indexer.device_code.operands import value_offset
from mqa_kernels.planning.device_code.lines import load_row


@partial(kernel, unaligned=["logits", "rows"])
def mask_kernel(
    logits: tl.tensor,  # float32 [num_rows, width]
    logits_stride: tl.int64,
    width: tl.int32,
    rows: tl.tensor,  # int32 [num_rows, Row]
    TILE: tl.constexpr,
) -> None:
    """Stores -inf outside each row's range."""
    wait_for_inputs(False)
    tiles = tl.cdiv(width, TILE)
    index, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * TILE
    row = load_row(rows, index, index >= 0)
    column = first + tl.arange(0, TILE)
    is_outside = (column < row.start - row.origin) | (column >= row.end - row.origin)
    tl.store(logits + index * logits_stride + column, -float("inf"), is_outside & (column < width))


@partial(kernel, unaligned=["tables", "offsets"])
def gather_kernel(
    keys: tl.tensor,  # uint8 [num_keys, key_bytes]
    key_scales: tl.tensor,  # [num_keys, 1], four bytes each
    num_keys: tl.int32,
    values: tl.tensor,  # uint8 [num_blocks, value_bytes]
    scales: tl.tensor,  # [num_blocks, block_size], four bytes each
    num_blocks: tl.int32,
    tables: tl.tensor,  # the caller's [batch, table_width]
    table_stride: tl.int64,
    table_width: tl.int32,
    offsets: tl.tensor,  # the caller's [batch + 1]: where each sequence's keys start
    batch: tl.int32,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """A key of no sequence, or with a bad block id, is skipped."""
    wait_for_inputs(False)
    key = tl.program_id(0) * CONFIG.tile + tl.arange(0, CONFIG.tile)
    sequence, span = key * 0, batch + 1
    while span > 1:
        middle = sequence + span // 2
        sequence = tl.where(tl.load(offsets + middle) <= key, middle, sequence)
        span -= span // 2
    position = key - tl.load(offsets + sequence).to(tl.int64)
    entry, token = position // LAYOUT.block_size, position % LAYOUT.block_size
    exists = (key < num_keys) & (sequence < batch) & (position >= 0) & (entry < table_width)
    block = tl.load(tables + sequence * table_stride + entry, exists, other=-1).to(tl.int64)
    exists = (block >= 0) & (block < num_blocks)

    scale = tl.load(scales + block * CONFIG.scale_stride + token, exists)
    tl.store(key_scales + key, scale, exists)
    byte = tl.arange(0, CONFIG.padded_bytes)[None, :]
    exists = exists[:, None] & (byte < LAYOUT.key_bytes)
    at = block[:, None] * CONFIG.value_stride + value_offset(LAYOUT, token[:, None], byte)
    tl.store(
        keys + key[:, None].to(tl.int64) * LAYOUT.key_bytes + byte,
        tl.load(values + at, exists),
        exists,
    )
