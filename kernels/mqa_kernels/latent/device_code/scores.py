"""A split's arithmetic, for Triton and Gluon alike: it makes no tensor of its own shape."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mqa_kernels.device_code.factors import load_factor
from mqa_kernels.device_code.floats import fp8_to_half
from mqa_kernels.softmax.device_code.online import LN_2, LOG2_E, join_sinks, normalize


class Share(NamedTuple):
    """One program's queries, and where their results go."""

    first_row: Any
    row_count: Any
    first_head: Any
    first_end: Any
    """If the rows are causal, row i sees the `window` keys before `first_end + i`."""
    window: Any
    first_partial: Any
    """Unless `splits` is 1, row i leaves a partial result at `first_partial + i * splits`."""
    splits: Any


@triton.jit
def place_queries(query: tl.tensor, share: tl.tuple, CONFIG: tl.constexpr) -> tl.tuple:
    """Each query's row among the program's, its head, and whether it exists."""
    HEADS: tl.constexpr = min(CONFIG.heads, CONFIG.queries)
    row, head = query // HEADS, share.first_head + query % HEADS
    return row, head, (row < share.row_count) & (head < CONFIG.heads)


@triton.jit
def load_queries(
    call: tl.tuple, share: tl.tuple, query: tl.tensor, dim: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    row, head, exists = place_queries(query, share, CONFIG)
    first = (share.first_row + row).to(tl.int64) * CONFIG.q_stride + head * CONFIG.head_dim
    queries = tl.load(call.q + first + dim, exists, other=0.0)
    if CONFIG.query_fp8 is not None:
        FORMAT: tl.constexpr = CONFIG.query_fp8
        queries = fp8_to_half(queries, FORMAT)
    return queries.to(CONFIG.operand)


@triton.jit
def score_scale(call: tl.tuple) -> tl.tensor:
    """From products to scores in base 2."""
    descale = load_factor(call.q_descale) * load_factor(call.result.v_descale)
    return load_factor(call.softmax_scale) * descale * LOG2_E


@triton.jit
def bias_of(block: tl.tensor) -> tl.tensor:
    """Added to the scores, it hides the keys that do not exist. Those were loaded as zeros."""
    return tl.where(block >= 0, 0.0, -float("inf"))


@triton.jit
def hide_unseen(
    scores: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    member: tl.tensor,
    share: tl.tuple,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Of keys `first + member`, those that a causal row does not see score -inf."""
    if CONFIG.is_causal and CONFIG.heads < CONFIG.queries:
        before_end = share.first_end - first
        if (before_end < CONFIG.tile) | (before_end + share.row_count - 1 > share.window):
            distance = (before_end + row)[:, None] - member[None, :]
            scores = tl.where((distance > 0) & (distance <= share.window), scores, -float("inf"))
    return scores


@triton.jit
def weigh(scores: tl.tensor, peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys' weights, and the peak of each query that they are under."""
    peak = tl.maximum(peak, tl.max(scores, axis=1))
    return tl.exp2(scores - peak[:, None]), peak


@triton.jit
def finish(
    call: tl.tuple,
    share: tl.tuple,
    sums: tl.tuple,
    query: tl.tensor,
    dim: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """A row that is not split is finished here. The others leave a partial result to be merged."""
    if share.splits == 1:
        output, starts, exists = finish_whole(call, share, sums, query, CONFIG)
        tl.store(starts[:, None] + dim, output, exists[:, None])
    else:
        store_partial(call, share, sums, query, dim, CONFIG)


@triton.jit
def finish_whole(
    call: tl.tuple, share: tl.tuple, sums: tl.tuple, query: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """Stores all but the outputs. Returns those, where each goes, and whether it exists."""
    weighted, peak, total = sums
    row, head, exists = place_queries(query, share, CONFIG)
    vector = (share.first_row + row).to(tl.int64) * CONFIG.heads + head
    output, log_total = normalize(weighted, peak, total)
    output, log_total = join_sinks(call.result, vector, head, exists, output, log_total)
    tl.store(call.result.lse + vector, log_total * LN_2, exists)
    output *= load_factor(call.result.v_descale)
    if call.peaks is not None:
        tl.store(call.peaks + vector, tl.where(total == 0, -float("inf"), peak * LN_2), exists)
    return output, call.result.output + vector * 512, exists


@triton.jit
def store_partial(
    call: tl.tuple,
    share: tl.tuple,
    sums: tl.tuple,
    query: tl.tensor,
    dim: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    weighted, peak, total = sums
    row, head, exists = place_queries(query, share, CONFIG)
    output, log_total = normalize(weighted, peak, total)
    partial = (share.first_partial + row * share.splits).to(tl.int64) * CONFIG.heads + head
    tl.store(call.partials.outputs + partial[:, None] * 512 + dim, output, exists[:, None])
    tl.store(call.partials.log_totals + partial, log_total, exists)
