"""Dense latent attention: any mix of decode and prefill, from a plan's work items."""

from functools import partial

import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.latent.device_code.keys import Keys
from mqa_kernels.latent.device_code.scores import Share
from mqa_kernels.planning.device_code.lines import load_item


@partial(kernel, unaligned=["items", "tables", "offsets"])
def dense_kernel(
    call: tl.tuple,
    cache: tl.tuple,
    num_blocks: tl.int32,
    items: tl.tensor,  # int32 [items, Item]
    tables: tl.tensor,  # [sequences, table_width], or with offsets [table_width]
    offsets: tl.tensor,  # None, or the caller's [sequences]
    table_width: tl.int64,
    window: tl.int32,
    BODY: tl.constexpr,  # An `attend_split`, in the language of this launch.
    SOURCE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    wait_for_inputs(True)
    # The heads vary fastest, so programs that run together read the same keys.
    first_head = tl.program_id(0) % CONFIG.head_groups * CONFIG.queries
    item = load_item(items, tl.program_id(0) // CONFIG.head_groups, first_head >= 0)
    if item.row_count == 0:
        return
    start, stop = tl.maximum(item.first_end - window, 0), item.first_end + item.row_count - 1
    if offsets is None:
        table = tables + item.sequence * table_width
    else:
        offset = tl.load(offsets + item.sequence).to(tl.int64)
        entries = tl.where((offset >= 0) & (offset < table_width), table_width - offset, 0)
        stop = tl.minimum(stop, entries * SOURCE.block_size).to(tl.int32)
        table = tables + offset
    first, tiles = item.first_tile * CONFIG.tile, item.stop_tile - item.first_tile
    keys = Keys(cache, num_blocks, table, table, first, tiles, start, stop, start, stop)
    share = Share(
        item.first_row, item.row_count, first_head, item.first_end, window,
        item.first_partial, item.splits,
    )  # fmt: skip
    BODY(call, share, keys, keys, SOURCE, None, CONFIG)
