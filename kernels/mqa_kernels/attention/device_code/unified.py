"""Unified attention: any mix of decode and prefill, from a plan's work items."""

from functools import partial

import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.planning.device_code.lines import load_item


@partial(kernel, unaligned=["items"])
def unified_kernel(
    q: tl.tensor,  # [rows, heads, head_dim]
    cache: tl.tuple,
    scoring: tl.tuple,
    result: tl.tuple,
    partials: tl.tuple,
    items: tl.tensor,  # int32 [items, Item]
    tables: tl.tensor,  # int32 [sequences, table_width]
    table_width: tl.int64,
    window: tl.int32,
    BODY: tl.constexpr,  # An `attend_split`, in the language of this launch.
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    wait_for_inputs(False)
    # The KV head varies fastest, so programs that run together read the same blocks.
    kv_head = tl.program_id(0) % LAYOUT.kv_heads
    item = load_item(items, tl.program_id(0) // LAYOUT.kv_heads, kv_head >= 0)
    if item.row_count == 0:
        return
    rows = (item.first_row, item.row_count, item.first_end, item.first_new, window)
    table = tables + item.sequence * table_width
    split = (table, kv_head, item.first_tile, item.stop_tile, item.first_partial, item.splits)
    BODY(q, cache, scoring, result, partials, rows, split, LAYOUT, CONFIG)
