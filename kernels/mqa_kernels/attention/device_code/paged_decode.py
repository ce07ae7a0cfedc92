"""Paged decode: a fixed grid of sequences by parts by KV heads, with no list of pieces."""

import triton.language as tl

from mqa_kernels.device_code.jit import kernel


@kernel
def paged_decode_kernel(
    q: tl.tensor,  # [batch * next_n, heads, head_dim]
    cache: tl.tuple,
    scoring: tl.tuple,
    result: tl.tuple,
    partials: tl.tuple,
    sequences: tl.tensor,  # int32 [batch, 2]: table row, position of the first new token
    tables: tl.tensor,  # int32 [table rows, table_width]
    table_width: tl.int64,
    window: tl.int32,
    next_n: tl.int32,
    parts: tl.int32,
    BODY: tl.constexpr,  # An `attend_piece`, in the language of this launch.
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % LAYOUT.kv_heads
    part = tl.program_id(0) // LAYOUT.kv_heads % parts
    sequence = tl.program_id(0) // LAYOUT.kv_heads // parts
    table = tables + tl.load(sequences + 2 * sequence) * table_width
    first_new = tl.load(sequences + 2 * sequence + 1)

    oldest = tl.maximum(first_new + 1 - window, 0) // CONFIG.tile
    tiles = tl.cdiv(first_new + next_n, CONFIG.tile) - oldest
    share, extra = tiles // parts, tiles % parts
    first_tile = oldest + part * share + tl.minimum(part, extra)
    stop_tile = first_tile + share + (part < extra)

    first_row = sequence * next_n
    rows = (first_row, next_n, first_new + 1, first_new, window)
    piece = (table, kv_head, first_tile, stop_tile, first_row * parts + part, parts)
    BODY(q, cache, scoring, result, partials, rows, piece, LAYOUT, CONFIG)
