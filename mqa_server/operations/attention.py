"""Attend."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

import mqa_kernels
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.enums import decode_enum, encode_enum
from mqa_client.wire.tensors import Array
from mqa_kernels import AttentionPlan, InvalidArgument, KVCache, Scoring
from mqa_kernels.attention.attend import check_attention_queries, output_dtype
from mqa_kernels.attention.plan import suits_paged_decode
from mqa_kernels.conformance import AttentionVariant
from mqa_server.fields import optional_field
from mqa_server.operations.common import Host, KernelCall, execution_message
from mqa_server.operations.prepared import Prepared, Step, Tensors
from mqa_server.operations.writes import with_append

PER_HEAD = ("sinks", "alibi_slopes")


def attend(host: Host, request: pb.AttendRequest, step: Step) -> Prepared:
    call = KernelCall(host, request, step)
    cache, q = call.source.cache, call.tensors["q"]
    if not isinstance(cache, KVCache):
        raise InvalidArgument("cache is an index cache; it must be a KV cache")
    lse_bytes = request.return_lse * 4 * len(q) * call.heads
    reply_bytes = host.check_reply(q.numel() * output_dtype(q).itemsize + lse_bytes)

    kernel = decode_enum("kernel", pb.AttentionKernel, request.kernel)
    if kernel is None:
        is_paged = host.decode_kernel != "unified" and suits_paged_decode(
            call.rows, call.heads, cache.layout
        )
        kernel = host.decode_kernel if is_paged else "unified"
    window = optional_field(request, "window")
    variant = AttentionVariant(
        layout=cache.layout,
        placement=call.source.placement,
        heads=call.heads,
        kernel=kernel,
        q=q.dtype,
        sinks=_dtype(call.tensors.get("sinks")),
        alibi_slopes=_dtype(call.tensors.get("alibi_slopes")),
        softcap=bool(request.softcap),
    )
    plan = call.plan(
        "attend", partial(mqa_kernels.plan_attention, cache), variant, window=window, kernel=kernel
    )
    host.check_scratch(plan.scratch_bytes)
    scoring = Scoring(
        softmax_scale=optional_field(request, "softmax_scale"),
        softcap=request.softcap,
        q_descale=optional_field(request, "q_descale", 1.0),
        k_descale=optional_field(request, "k_descale", 1.0),
        v_descale=optional_field(request, "v_descale", 1.0),
    )
    check_attention_queries(q, plan, _with_per_head(scoring, call.tensors))

    kernel = encode_enum("kernel", pb.AttentionKernel, plan.kernel)
    prepared = call.prepared(
        plan=plan,
        run=partial(_run, scoring, request.return_lse),
        reply=pb.AttendResponse(kernel=kernel, execution=execution_message(plan)),
        reply_bytes=reply_bytes,
        scratch_bytes=plan.scratch_bytes,
    )
    if request.HasField("append"):
        return with_append(prepared, call, scoring.k_descale, scoring.v_descale)
    return prepared


def check_per_head(name: str, values: Array) -> None:
    """One bad entry would spoil its head in every row. A sink of -inf is no sink."""
    good = np.isfinite(values) | (name == "sinks") & (values < 0)
    if not good.all():
        head = good.argmin()
        raise InvalidArgument(f"{name}[{head}] is {values[head]}; it must be finite")


def _dtype(tensor: torch.Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def _with_per_head(scoring: Scoring, tensors: Tensors) -> Scoring:
    return replace(scoring, sinks=tensors.get("sinks"), alibi_slopes=tensors.get("alibi_slopes"))


def _run(
    scoring: Scoring,
    with_lse: bool,
    cache: KVCache,
    plan: AttentionPlan,
    _: Any,
    tensors: Tensors,
    pause: Callable[[], None],
) -> dict[str, torch.Tensor]:
    scoring = _with_per_head(scoring, tensors)
    output, lse = mqa_kernels.attend(tensors["q"], cache, plan, scoring, between_runs=pause)
    return {"output": output, "lse": lse} if with_lse else {"output": output}
