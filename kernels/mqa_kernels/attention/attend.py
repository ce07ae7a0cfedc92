"""Causal attention over a paged KV cache."""

from dataclasses import replace

import torch

from mqa_kernels.attention import backends
from mqa_kernels.attention.cache import KVCache, from_operands, operands
from mqa_kernels.attention.plan import AttentionPlan
from mqa_kernels.attention.scoring import Scoring
from mqa_kernels.checks import (
    FLOAT_DTYPES,
    check_planned_for,
    check_same_device,
    check_tensor,
    with_contiguous_rows,
)
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.floats import FP8_BY_DTYPE
from mqa_kernels.operators import join_scalar, operator, split_scalar
from mqa_kernels.planning.chunks import Pause
from mqa_kernels.softmax.results import Attention, output_dtype


def check_attention_queries(q: torch.Tensor, plan: AttentionPlan, scoring: Scoring) -> None:
    shape = (plan.num_rows, plan.heads, plan.layout.head_dim)
    check_tensor("q", q, shape, (*FLOAT_DTYPES, *FP8_BY_DTYPE))
    scoring.check(plan.heads)


def attend(
    q: torch.Tensor,
    cache: KVCache,
    plan: AttentionPlan,
    scoring: Scoring | None = None,
    *,
    out: torch.Tensor | None = None,
    between_runs: Pause | None = None,
) -> Attention:
    """Attends each row of `q` `[rows, heads, head_dim]` to the keys in its range.

    Head h reads KV head `h // (heads / kv_heads)`. The output has the dtype of `out` if that is
    given, else of `q`, or bfloat16 for FP8 queries. Unlike logits, it rounds differently under
    different plans.

    With `between_runs`, a long call is launched in chunks, and that is called before each but the
    first. The result is the same bit for bit.
    """
    scoring = scoring or Scoring()
    check_planned_for(cache, plan)
    if out is None:
        out = q.new_empty((*q.shape[:2], cache.layout.value_dim), dtype=output_dtype(q))
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    if between_runs is not None:
        attend_into(out, lse, q, cache, plan, scoring, between_runs)
        return Attention(out, lse)
    _attend(
        out, lse, q, *operands(cache), *plan.operands,
        scoring.softmax_scale, scoring.sinks, scoring.alibi_slopes,
        *split_scalar(scoring.softcap), *split_scalar(scoring.q_descale),
        *split_scalar(scoring.k_descale), *split_scalar(scoring.v_descale),
    )  # fmt: skip
    return Attention(out, lse)


@operator("out", "lse")
def _attend(
    out: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor | None,
    key_scales: torch.Tensor | None,
    value_scales: torch.Tensor | None,
    plan_name: str,
    buffer: torch.Tensor,
    layer_tables: torch.Tensor | None,
    softmax_scale: float | None,
    sinks: torch.Tensor | None,
    alibi_slopes: torch.Tensor | None,
    softcap: float,
    softcap_tensor: torch.Tensor | None,
    q_descale: float,
    q_tensor: torch.Tensor | None,
    k_descale: float,
    k_tensor: torch.Tensor | None,
    v_descale: float,
    v_tensor: torch.Tensor | None,
) -> None:
    plan = AttentionPlan.named(plan_name, buffer, layer_tables)
    scoring = Scoring(
        softmax_scale=softmax_scale,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        softcap=join_scalar(softcap, softcap_tensor),
        q_descale=join_scalar(q_descale, q_tensor),
        k_descale=join_scalar(k_descale, k_tensor),
        v_descale=join_scalar(v_descale, v_tensor),
    )
    cache = from_operands(plan.layout, keys, values, key_scales, value_scales)
    attend_into(out, lse, q, cache, plan, scoring)


def attend_into(
    out: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    cache: KVCache,
    plan: AttentionPlan,
    scoring: Scoring,
    pause: Pause | None = None,
) -> None:
    check_attention_queries(q, plan, scoring)
    check_same_device(plan.device.torch_device, q=q, cache=cache.keys, out=out, **vars(scoring))
    check_tensor("out", out, (*q.shape[:2], cache.layout.value_dim), FLOAT_DTYPES)
    if not out.is_contiguous():
        raise InvalidArgument(f"out has strides {out.stride()}; it must be contiguous")
    per_head = scoring.sinks, scoring.alibi_slopes
    sinks, slopes = (None if x is None else x.contiguous() for x in per_head)
    scoring = replace(scoring, sinks=sinks, alibi_slopes=slopes)
    backends.load(plan.backend).attend(
        with_contiguous_rows(q), cache, plan, scoring, pause, out, lse
    )
