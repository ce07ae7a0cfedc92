"""Unified attention: any mix of decode and prefill, from a list of pieces that the host made."""

import triton.language as tl

from mqa_kernels.device_code.jit import kernel


@kernel
def unified_kernel(
    q: tl.tensor,  # [rows, heads, head_dim]
    cache: tl.tuple,
    scoring: tl.tuple,
    result: tl.tuple,
    partials: tl.tuple,
    items: tl.tensor,  # int32 [pieces, 9]
    tables: tl.tensor,  # int32 [sequences, table_width]
    table_width: tl.int64,
    window: tl.int32,
    BODY: tl.constexpr,  # An `attend_piece`, in the language of this launch.
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    # The KV head varies fastest, so programs that run together read the same blocks.
    kv_head = tl.program_id(0) % LAYOUT.kv_heads
    item = items + tl.program_id(0) // LAYOUT.kv_heads * 9
    first_row, row_count, sequence = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    first_end, first_new = tl.load(item + 3), tl.load(item + 4)
    first_tile, stop_tile = tl.load(item + 5), tl.load(item + 6)
    first_partial, parts = tl.load(item + 7), tl.load(item + 8)

    rows = (first_row, row_count, first_end, first_new, window)
    piece = (tables + sequence * table_width, kv_head, first_tile, stop_tile, first_partial, parts)
    BODY(q, cache, scoring, result, partials, rows, piece, LAYOUT, CONFIG)
