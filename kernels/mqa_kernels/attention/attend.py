"""Causal attention over a paged KV cache."""

from dataclasses import replace
from typing import NamedTuple

import torch

from mqa_kernels.attention import backends
from mqa_kernels.attention.cache import KVCache
from mqa_kernels.attention.plan import AttentionPlan
from mqa_kernels.attention.scoring import Scoring
from mqa_kernels.checks import FLOAT_DTYPES, check_planned_for, check_same_device, check_tensor
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.floats import FP8_BY_DTYPE
from mqa_kernels.planning.chunks import Pause


class Attention(NamedTuple):
    output: torch.Tensor
    """`[rows, heads, head_dim]`. A row that sees no key is 0."""
    lse: torch.Tensor
    """float32 `[rows, heads]`: the natural log of the softmax's denominator, sink included."""


def output_dtype(q: torch.Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype in FP8_BY_DTYPE else q.dtype


def check_attention_queries(q: torch.Tensor, plan: AttentionPlan, scoring: Scoring) -> None:
    shape = (len(plan.rows), plan.heads, plan.layout.head_dim)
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

    With `between_runs`, a long call is launched in runs, and that is called before each but the
    first. The result is the same bit for bit.
    """
    scoring = scoring or Scoring()
    check_planned_for(cache, plan)
    check_attention_queries(q, plan, scoring)
    check_same_device(plan.device.torch_device, q=q, cache=cache.keys, out=out, **vars(scoring))
    if out is None:
        out = q.new_empty(q.shape, dtype=output_dtype(q))
    check_tensor("out", out, q.shape, FLOAT_DTYPES)
    if not out.is_contiguous():
        raise InvalidArgument(f"out has strides {out.stride()}; it must be contiguous")

    sinks, slopes = (
        None if x is None else x.contiguous() for x in (scoring.sinks, scoring.alibi_slopes)
    )
    scoring = replace(scoring, sinks=sinks, alibi_slopes=slopes)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    backends.load(plan.backend).attend(q.contiguous(), cache, plan, scoring, between_runs, out, lse)
    return Attention(out, lse)
