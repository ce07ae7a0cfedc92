"""The logits kernel. A program scores up to four rows against some tiles of keys.

Keys lie on the M axis of each product and heads on N, so the sum over heads stays in registers.
A row's terms are added in the same order whatever its neighbours and however the work was divided,
so its logits are always the same bit for bit.
"""

from functools import partial

import triton
import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.indexer.device_code.operands import load_keys, load_queries
from mqa_kernels.planning.device_code.lines import load_item, load_row


@partial(kernel, unaligned=["items", "rows"])
def logits_kernel(
    logits: tl.tensor,  # float32 [rows, width]
    logits_stride: tl.int64,
    q: tl.tensor,  # [rows, heads, key_bytes]
    q_scales: tl.tensor,  # [rows, heads, scales_per_key], or None
    weights: tl.tensor,  # float [rows, heads]
    values: tl.tensor,  # [blocks, value_bytes]
    scales: tl.tensor,  # four bytes to an element, [blocks, block_size]
    items: tl.tensor,  # int32 [programs, Item]
    tables: tl.tensor,  # int32 [sequences, table_width]
    table_width: tl.int64,
    rows: tl.tensor,  # int32 [rows, Row]
    BODY: tl.constexpr,  # A `score_group`, in the language of this launch.
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    wait_for_inputs(False)
    item = load_item(items, tl.program_id(0), tl.program_id(0) >= 0)
    if item.row_count == 0:
        return
    row_count, table = item.row_count, tables + item.sequence * table_width
    work = (item.first_row.to(tl.int64), row_count, table, item.first_tile, item.stop_tile)
    tensors = (logits, logits_stride, q, weights, values, scales, rows)

    # One loop for each size of group, in one binary: no batch causes a compile.
    if CONFIG.max_rows >= 4 and row_count > 2:
        BODY(work, tensors, q_scales, 4, LAYOUT, CONFIG)
    elif CONFIG.max_rows >= 2 and row_count > 1:
        BODY(work, tensors, q_scales, 2, LAYOUT, CONFIG)
    else:
        BODY(work, tensors, q_scales, 1, LAYOUT, CONFIG)


@triton.jit
def score_group(
    work: tl.tuple,
    tensors: tl.tuple,
    q_scales: tl.tensor,
    ROWS: tl.constexpr,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    first_row, row_count, table, first_tile, stop_tile = work
    logits, logits_stride, q, weights, values, scales, rows = tensors
    SHARING: tl.constexpr = min(ROWS, CONFIG.rows_per_product)

    queries: tl.tuple = ()
    for i in tl.static_range(0, ROWS, SHARING):
        queries += (
            load_queries(
                q, q_scales, weights, first_row + i, row_count - i, SHARING, LAYOUT, CONFIG
            ),
        )
    member = tl.arange(0, ROWS)[None, :]
    row = load_row(rows, first_row + member, member < row_count)
    out = logits + (first_row + member) * logits_stride - row.origin

    # Naming the stages here prefetches the scales too, not only what feeds the product.
    for tile in tl.range(first_tile, stop_tile, num_stages=CONFIG.stages):
        keys, key_scales = load_keys(values, scales, table, tile, LAYOUT, CONFIG)
        scores = _score(keys, key_scales, queries[0], CONFIG)
        if len(queries) == 2:
            more = _score(keys, key_scales, queries[1], CONFIG)
            scores = tl.join(scores, more).permute(0, 2, 1).reshape(keys.shape[0], ROWS)
        scores *= 0.5 if LAYOUT.fp4 else 0.5 * key_scales[:, None]
        columns = tile * CONFIG.tile + tl.arange(0, CONFIG.tile)[:, None]
        tl.store(out + columns, scores, (columns >= row.start) & (columns < row.end))


@triton.jit
def _score(
    keys: tl.tensor, key_scales: tl.tensor, queries: tl.tuple, CONFIG: tl.constexpr
) -> tl.tensor:
    """Twice the logits `[tile, rows]`, before any FP8 key scale."""
    HEADS: tl.constexpr = CONFIG.padded_heads
    operand, exponents, head_weights = queries
    if CONFIG.path == "fp4":
        dots = tl.dot_scaled(keys, key_scales, "e2m1", operand, exponents, "e2m1")
    else:
        dots = tl.dot(keys, operand)
    terms = weigh_heads(dots, head_weights)
    return tl.sum(terms.reshape(terms.shape[0], terms.shape[1] // HEADS, HEADS), axis=2)


@triton.jit
def weigh_heads(dots: tl.tensor, head_weights: tl.tensor) -> tl.tensor:
    # x + |x| is 2·relu(x). It issues faster than max, and unlike max it keeps a NaN.
    return (dots + tl.abs(dots)) * head_weights[None, :]
