"""Attention's calls."""

from mqa_client.calling import Call, Rpc
from mqa_client.calls.common import execution, new_tokens
from mqa_client.handles import Resident, Source
from mqa_client.messages import build, parse
from mqa_client.results import AttendResult, AttentionKernel, Backend, Schedule, Timings
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import TensorLike


def write(
    self: Resident,
    *,
    layer: int,
    keys: TensorLike,
    values: TensorLike,
    slots: TensorLike,
    k_descale: float | None = None,
    v_descale: float | None = None,
    timeout: float | None = None,
) -> Call[Timings]:
    """Stores float `[tokens, kv_heads, head_dim]` in `slots` `[tokens]`. Slot -1 is skipped.

    An FP8 cache stores them divided by their descales, saturating. Attend with the same descales.
    """
    request = build(
        pb.WriteRequest,
        cache=self._layer(layer),
        tokens=new_tokens(keys=keys, values=values, slots=slots),
        k_descale=k_descale,
        v_descale=v_descale,
    )
    return parse(Timings, (yield Rpc(request, timeout)).timings)


def attend(
    self: Source,
    *,
    layer: int | None = None,
    q: TensorLike,
    block_tables: TensorLike | None = None,
    context_lens: TensorLike | None = None,
    cu_seqlens_q: TensorLike | None = None,
    keys: TensorLike | None = None,
    values: TensorLike | None = None,
    slots: TensorLike | None = None,
    window: int | None = None,
    softmax_scale: float | None = None,
    softcap: float | None = None,
    sinks: TensorLike | None = None,
    alibi_slopes: TensorLike | None = None,
    q_descale: float | None = None,
    k_descale: float | None = None,
    v_descale: float | None = None,
    return_lse: bool = False,
    kernel: AttentionKernel | None = None,
    split_kv: int | None = None,
    schedule: Schedule | None = None,
    backend: Backend | None = None,
    timeout: float | None = None,
) -> Call[AttendResult]:
    """Causal attention of `q` `[rows, heads, head_dim]`, after writing any `keys` and `values`.

    Args:
        block_tables, context_lens: needed except in a step. Lengths count the new tokens.
        cu_seqlens_q: `[batch + 1]`, if the sequences do not all have the same number of rows.
        window: a row sees only this many keys, its own among them.
        softmax_scale: the default is `head_dim ** -0.5`.
        sinks: `[heads]`: a logit that takes weight but has no value.
        kernel: the default is the server's.
        split_kv: cut every row into this many pieces, in place of the balanced schedule.
    """
    request = build(
        pb.AttendRequest,
        execution=execution(split_kv, schedule, backend),
        cache=self._source(layer),
        q=q,
        batch=build(
            pb.Batch,
            block_tables=block_tables,
            context_lens=context_lens,
            cu_seqlens_q=cu_seqlens_q,
        ),
        append=new_tokens(keys=keys, values=values, slots=slots),
        kernel=kernel,
        window=window,
        softmax_scale=softmax_scale,
        softcap=softcap,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        return_lse=return_lse,
    )
    reply = yield Rpc(request, timeout)
    return parse(AttendResult, reply, reply.execution)
