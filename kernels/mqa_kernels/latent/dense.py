"""Causal attention over all of a sequence's latent keys."""

from typing import Any

import torch

from mqa_kernels.checks import (
    check_planned_for,
    check_same_device,
    check_type,
    with_contiguous_rows,
)
from mqa_kernels.latent import backends
from mqa_kernels.latent.cache import LatentCache, from_operands, operands
from mqa_kernels.latent.call import (
    PackedTables,
    Results,
    check_latent_queries,
    checked_scoring,
    scoring_from,
    scoring_operands,
)
from mqa_kernels.latent.plan import LatentPlan
from mqa_kernels.latent.scoring import LatentScoring
from mqa_kernels.operators import operator
from mqa_kernels.planning.chunks import Pause
from mqa_kernels.softmax.results import Attention


def attend_latent(
    q: torch.Tensor,
    cache: LatentCache,
    plan: LatentPlan,
    scoring: LatentScoring,
    *,
    out: torch.Tensor | None = None,
    between_runs: Pause | None = None,
) -> Attention:
    """Attends each row of absorbed queries `[rows, heads, head_dim]` to the keys in its range.

    The output is `[rows, heads, 512]`. Its dtype, and `between_runs`, are as for `attend`.
    """
    check_type("cache", cache, LatentCache)
    check_type("plan", plan, LatentPlan)
    check_type("scoring", scoring, LatentScoring)
    check_planned_for(cache, plan)
    results = Results.for_queries(q, out)
    if between_runs is None:
        inputs: tuple[Any, ...] = (*operands(cache), *plan.operands, *scoring_operands(scoring))
        _attend_latent(results.output, results.lse, q, *inputs)
    else:
        dense_into(results, q, cache, plan, scoring, between_runs)
    return Attention(results.output, results.lse)


@operator("out", "lse")
def _attend_latent(
    out: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    format: str,
    block_size: int,
    data: torch.Tensor,
    scales: torch.Tensor | None,
    plan_name: str,
    buffer: torch.Tensor,
    layer_tables: torch.Tensor | None,
    sinks: torch.Tensor | None,
    softmax_scale: float,
    scale_tensor: torch.Tensor | None,
    q_descale: float,
    q_tensor: torch.Tensor | None,
    kv_descale: float,
    kv_tensor: torch.Tensor | None,
) -> None:
    dense_into(
        Results(out, lse),
        q,
        from_operands(format, block_size, data, scales),
        LatentPlan.named(plan_name, buffer, layer_tables),
        scoring_from(
            sinks, softmax_scale, scale_tensor, q_descale, q_tensor, kv_descale, kv_tensor
        ),
    )


def dense_into(
    results: Results,
    q: torch.Tensor,
    cache: LatentCache,
    plan: LatentPlan,
    scoring: LatentScoring,
    pause: Pause | None = None,
    tables: PackedTables | None = None,
) -> None:
    """A block id in `tables` that is outside the cache hides its keys."""
    device = plan.device.torch_device
    check_latent_queries(q, plan.num_rows, plan.heads, plan.layout)
    check_same_device(device, cache=cache.data)
    scoring = checked_scoring(q, scoring, results, device)
    backends.load(plan.backend).dense(
        results, with_contiguous_rows(q), cache, plan, scoring, pause, tables
    )
