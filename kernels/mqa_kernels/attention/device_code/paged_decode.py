"""Paged decode: a fixed grid of sequences by splits by KV heads, with no work items."""

import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.planning.device_code.lines import load_row


@kernel
def paged_decode_kernel(
    q: tl.tensor,  # [batch * next_n, heads, head_dim]
    cache: tl.tuple,
    scoring: tl.tuple,
    result: tl.tuple,
    partials: tl.tuple,
    lines: tl.tensor,  # int32 [batch * next_n, Row]
    next_n: tl.int32,
    splits: tl.int32,
    tables: tl.tensor,  # int32 [sequences, table_width]
    table_width: tl.int64,
    window: tl.int32,
    BODY: tl.constexpr,  # An `attend_split`, in the language of this launch.
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    wait_for_inputs(False)
    kv_head = tl.program_id(0) % LAYOUT.kv_heads
    number = tl.program_id(0) // LAYOUT.kv_heads % splits
    first_row = tl.program_id(0) // LAYOUT.kv_heads // splits * next_n
    last = load_row(lines, first_row + next_n - 1, first_row >= 0)
    first_new = last.end - next_n

    oldest = tl.maximum(first_new + 1 - window, 0) // CONFIG.tile
    tiles = tl.cdiv(last.end, CONFIG.tile) - oldest
    share, extra = tiles // splits, tiles % splits
    first_tile = oldest + number * share + tl.minimum(number, extra)
    stop_tile = first_tile + share + (number < extra)

    rows = (first_row, next_n, first_new + 1, first_new, window)
    table = tables + last.sequence * table_width
    split = (table, kv_head, first_tile, stop_tile, first_row * splits + number, splits)
    BODY(q, cache, scoring, result, partials, rows, split, LAYOUT, CONFIG)
