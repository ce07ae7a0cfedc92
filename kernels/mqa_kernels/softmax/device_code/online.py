"""The online softmax, in base 2."""

import triton
import triton.language as tl

from mqa_kernels.device_code.factors import load_factor

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
NO_PEAK = tl.constexpr(-3.0e38)
"""Stands for the largest of no scores. Unlike -inf, it can be subtracted from itself."""


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near 0 the quotient cancels, and a large softcap would magnify what is left.
    square = x * x
    series = x * (1 - square * (1 / 3 - square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, series, 1 - 2 / (tl.exp2(x * 2 * LOG2_E) + 1))


@triton.jit
def normalize(
    weighted: tl.tensor, peak: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Turns running sums into outputs `[queries, head_dim]` and their base-2 log-sum-exp."""
    return weighted * tl.where(total == 0, 0.0, 1 / total)[:, None], peak + tl.log2(total)


@triton.jit
def store_result(
    result: tl.tuple,
    vector: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    dim: tl.tensor,
    output: tl.tensor,
    log_total: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    output, log_total = join_sinks(result, vector, head, live, output, log_total)
    pointers = result.output + vector[:, None] * DIM + dim
    tl.store(pointers, output * load_factor(result.v_descale), live[:, None] & (dim < DIM))
    tl.store(result.lse + vector, log_total * LN_2, live)


@triton.jit
def join_sinks(
    result: tl.tuple,
    vector: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    output: tl.tensor,
    log_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """For finished rows, so that a sink counts once. The keys' own log-sum-exp is stored first."""
    if result.key_lse is not None:
        key_lse = tl.where(log_total == -float("inf"), float("inf"), log_total * LN_2)
        tl.store(result.key_lse + vector, key_lse, live)
    if result.sinks is not None:
        sink = tl.load(result.sinks + head, live, other=0.0).to(tl.float32) * LOG2_E
        sink = tl.minimum(sink, -NO_PEAK, tl.PropagateNan.ALL)  # A sink of +inf takes all weight.
        peak = tl.maximum(tl.maximum(log_total, sink), NO_PEAK)
        share = tl.exp2(log_total - peak)
        output, log_total = normalize(output * share[:, None], peak, share + tl.exp2(sink - peak))
    return output, log_total
