"""Attend."""

import torch

import mqa_kernels
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.enums import decode_enum, encode_enum
from mqa_kernels import InvalidArgument, KVCache, Scoring
from mqa_kernels.attention.attend import check_attention_queries, output_dtype
from mqa_kernels.attention.plan import suits_paged_decode
from mqa_server.fields import optional_field, optional_tensor_field, tensor_field
from mqa_server.operations.common import (
    Host,
    execution_message,
    parse_execution,
    parse_rows,
    parse_source,
)
from mqa_server.operations.writes import after_append, parse_tokens
from mqa_server.worker import Job


def attend(host: Host, request: pb.AttendRequest) -> tuple[Job, pb.AttendResponse]:
    execution = parse_execution(request.execution)
    source = parse_source(host, request.cache)
    if not isinstance(source.cache, KVCache):
        raise InvalidArgument("cache is an index cache; it must be a KV cache")
    q = tensor_field(request, "q")
    rows = parse_rows(host, request.batch, q, source)
    heads = q.shape[1]
    host.check_reply(q.numel() * output_dtype(q).itemsize + request.return_lse * 4 * len(q) * heads)

    kernel = decode_enum("kernel", pb.AttentionKernel, request.kernel)
    if kernel is None:
        is_decode = host.decode_kernel != "unified" and suits_paged_decode(
            rows, heads, source.cache.layout
        )
        kernel = host.decode_kernel if is_decode else "unified"
    window = optional_field(request, "window")
    plan = mqa_kernels.plan_attention(
        source.cache,
        rows,
        heads=heads,
        window=window,
        kernel=kernel,
        device=host.device,
        **execution,
    )
    host.check_scratch(plan.scratch_bytes)
    scoring = _parse_scoring(request)
    check_attention_queries(q, plan, scoring)
    _check_numbers(scoring)

    def run(cache: KVCache, q: torch.Tensor, scoring: Scoring) -> dict[str, torch.Tensor]:
        output, lse = mqa_kernels.attend(q, cache, plan, scoring)
        return {"output": output, "lse": lse} if request.return_lse else {"output": output}

    job = Job(run, [source.cache, q, scoring], [plan], source.handle)
    if request.HasField("append"):
        tokens = parse_tokens(host, request.append, source, scoring.k_descale, scoring.v_descale)
        job = after_append(job, tokens, plan.backend)
    reply = pb.AttendResponse(
        kernel=encode_enum("kernel", pb.AttentionKernel, plan.kernel),
        execution=execution_message(plan.split_kv, plan.schedule, plan.backend),
    )
    return job, reply


def _parse_scoring(request: pb.AttendRequest) -> Scoring:
    return Scoring(
        softmax_scale=optional_field(request, "softmax_scale"),
        softcap=request.softcap,
        sinks=optional_tensor_field(request, "sinks"),
        alibi_slopes=optional_tensor_field(request, "alibi_slopes"),
        q_descale=optional_field(request, "q_descale", 1.0),
        k_descale=optional_field(request, "k_descale", 1.0),
        v_descale=optional_field(request, "v_descale", 1.0),
    )


def _check_numbers(scoring: Scoring) -> None:
    """One bad entry would spoil its head in every row. A sink of -inf is no sink."""
    sinks = None if scoring.sinks is None else scoring.sinks.clamp(min=0)
    for name, values in (("sinks", sinks), ("alibi_slopes", scoring.alibi_slopes)):
        if values is not None and not values.isfinite().all():
            head = int((~values.isfinite()).nonzero()[0])
            raise InvalidArgument(f"{name}[{head}] is {float(values[head])}; it must be finite")
