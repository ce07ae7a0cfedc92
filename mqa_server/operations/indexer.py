"""Logits and Select."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import mqa_kernels
from mqa_client.wire import service_pb2 as pb
from mqa_kernels import MAX_K, IndexCache, InvalidArgument, LogitsPlan, SelectPlan
from mqa_kernels.checks import check_int
from mqa_kernels.conformance import IndexerVariant
from mqa_kernels.indexer.logits import check_index_queries
from mqa_kernels.indexer.select import least_scratch_bytes
from mqa_server.fields import optional_field, required
from mqa_server.operations.common import Host, KernelCall, execution_message
from mqa_server.operations.prepared import Prepared, Step, Tensors
from mqa_server.operations.writes import with_append


def logits(host: Host, request: pb.LogitsRequest, step: Step) -> Prepared:
    call, cache, variant = _checked(host, request, step)
    width = optional_field(request, "width", call.source.contiguous_keys)
    reply_bytes = host.check_reply(4 * len(call.rows) * (width or call.rows.longest))
    plan = call.plan("logits", partial(mqa_kernels.plan_logits, cache), variant, width=width)
    prepared = call.prepared(
        plan=plan,
        run=_run_logits,
        reply=pb.LogitsResponse(execution=execution_message(plan)),
        reply_bytes=reply_bytes,
    )
    return with_append(prepared, call) if request.HasField("append") else prepared


def select(host: Host, request: pb.SelectRequest, step: Step) -> Prepared:
    call, cache, variant = _checked(host, request, step)
    k = check_int("k", request.k, 1, MAX_K)
    wanted = ["indices"] + ["scores"] * request.return_scores + ["slots"] * request.return_slots
    reply_bytes = host.check_reply(4 * len(call.rows) * k * len(wanted))
    host.check_scratch(least_scratch_bytes(call.rows, k, host.device))
    plan = call.plan(
        "select",
        partial(mqa_kernels.plan_select, cache),
        variant,
        k=k,
        scratch_bytes=host.limits.max_scratch_bytes,
    )
    prepared = call.prepared(
        plan=plan,
        run=partial(_run_select, wanted),
        reply=pb.SelectResponse(execution=execution_message(plan)),
        reply_bytes=reply_bytes,
        scratch_bytes=plan.scratch_bytes * len(plan.groups),
    )
    return with_append(prepared, call) if request.HasField("append") else prepared


def _checked(
    host: Host, request: pb.LogitsRequest | pb.SelectRequest, step: Step
) -> tuple[KernelCall, IndexCache, IndexerVariant]:
    call = KernelCall(host, request, step)
    cache, tensors = call.source.cache, call.tensors
    if not isinstance(cache, IndexCache):
        raise InvalidArgument("cache is a KV cache; it must be an index cache")
    weights = required(tensors, "weights")
    check_index_queries(
        tensors["q"], tensors.get("q_scales"), weights, cache.layout, len(call.rows), call.heads
    )
    variant = IndexerVariant(
        layout=cache.layout,
        placement=call.source.placement,
        heads=call.heads,
        q=tensors["q"].dtype,
        weights=weights.dtype,
        q_scales="q_scales" in tensors,
    )
    return call, cache, variant


def _run_logits(
    cache: IndexCache, plan: LogitsPlan, _: Any, tensors: Tensors, pause: Callable[[], None]
) -> dict[str, torch.Tensor]:
    q, weights, q_scales = tensors["q"], tensors["weights"], tensors.get("q_scales")
    result = mqa_kernels.mqa_logits(q, weights, cache, plan, q_scales=q_scales, between_runs=pause)
    return {"logits": result}


def _run_select(
    wanted: list[str],
    cache: IndexCache,
    plan: SelectPlan,
    _: Any,
    tensors: Tensors,
    pause: Callable[[], None],
) -> dict[str, torch.Tensor]:
    selection = mqa_kernels.select(
        tensors["q"],
        tensors["weights"],
        cache,
        plan,
        q_scales=tensors.get("q_scales"),
        return_slots="slots" in wanted,
        between_groups=pause,
    )
    return {name: getattr(selection, name) for name in (*wanted, "nan_counts")}
