"""Logits and Select."""

from collections.abc import Callable
from typing import Any

import torch

import mqa_kernels
from mqa_client.wire import service_pb2 as pb
from mqa_kernels import MAX_K, Backend, IndexCache, InvalidArgument
from mqa_kernels.checks import check_int
from mqa_kernels.indexer.logits import check_index_queries
from mqa_kernels.indexer.select import least_scratch_bytes
from mqa_server.fields import optional_field, optional_tensor_field, tensor_field
from mqa_server.operations.common import (
    Host,
    execution_message,
    parse_execution,
    parse_rows,
    parse_source,
)
from mqa_server.operations.writes import after_append, parse_tokens
from mqa_server.worker import Job, Plan


class _Scoring:
    """What the two requests share, checked."""

    def __init__(self, host: Host, request: pb.LogitsRequest | pb.SelectRequest) -> None:
        execution = parse_execution(request.execution)
        self.source = source = parse_source(host, request.cache)
        if not isinstance(source.cache, IndexCache):
            raise InvalidArgument("cache is a KV cache; it must be an index cache")
        self.cache = source.cache
        q, weights = tensor_field(request.queries, "q"), tensor_field(request.queries, "weights")
        q_scales = optional_tensor_field(request.queries, "q_scales")
        self.rows = parse_rows(host, request.batch, q, source)
        check_index_queries(q, q_scales, weights, self.cache.layout, len(self.rows), q.shape[1])
        self.plan_options: dict[str, Any] = {
            "heads": q.shape[1],
            "device": host.device,
            **execution,
        }
        self._inputs = [self.cache, q, weights, q_scales]
        self._append = (
            parse_tokens(host, request.append, source) if request.HasField("append") else None
        )

    def job(
        self, run: Callable[..., dict[str, torch.Tensor]], plans: list[Plan], backend: Backend
    ) -> Job:
        job = Job(run, self._inputs, plans, self.source.handle)
        return after_append(job, self._append, backend) if self._append else job


def logits(host: Host, request: pb.LogitsRequest) -> tuple[Job, pb.LogitsResponse]:
    scoring = _Scoring(host, request)
    width = optional_field(request, "width", scoring.source.contiguous_keys)
    host.check_reply(4 * len(scoring.rows) * (width or scoring.rows.longest))
    plan = mqa_kernels.plan_logits(scoring.cache, scoring.rows, width=width, **scoring.plan_options)

    def run(
        cache: IndexCache, q: torch.Tensor, weights: torch.Tensor, q_scales: torch.Tensor | None
    ) -> dict[str, torch.Tensor]:
        return {"logits": mqa_kernels.mqa_logits(q, weights, cache, plan, q_scales=q_scales)}

    execution = execution_message(plan.split_kv, plan.schedule, plan.backend)
    return scoring.job(run, [plan], plan.backend), pb.LogitsResponse(execution=execution)


def select(host: Host, request: pb.SelectRequest) -> tuple[Job, pb.SelectResponse]:
    scoring = _Scoring(host, request)
    k = check_int("k", request.k, 1, MAX_K)
    wanted = ["indices"] + ["scores"] * request.return_scores + ["slots"] * request.return_slots
    host.check_reply(4 * len(scoring.rows) * k * len(wanted))
    host.check_scratch(least_scratch_bytes(scoring.rows, k, host.device))
    plan = mqa_kernels.plan_select(
        scoring.cache,
        scoring.rows,
        k=k,
        scratch_bytes=host.limits.max_scratch_bytes,
        **scoring.plan_options,
    )
    reply = pb.SelectResponse(
        execution=execution_message(plan.split_kv, plan.schedule, plan.backend)
    )

    def run(
        cache: IndexCache, q: torch.Tensor, weights: torch.Tensor, q_scales: torch.Tensor | None
    ) -> dict[str, torch.Tensor]:
        selection = mqa_kernels.select(
            q, weights, cache, plan, q_scales=q_scales, return_slots=request.return_slots
        )
        reply.nan_count = int(selection.nan_counts.cpu().sum())
        return {name: getattr(selection, name) for name in wanted}

    plans: list[Plan] = [part for group in plan.groups for part in (group.logits, group.top_k)]
    return scoring.job(run, plans, plan.backend), reply
