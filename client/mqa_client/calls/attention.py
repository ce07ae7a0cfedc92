"""Attention's calls."""

import ml_dtypes

from mqa_client.calling import Call
from mqa_client.calls.blocks import write_tokens
from mqa_client.calls.kernel import call_kernel
from mqa_client.handles import Resident, Source
from mqa_client.messages import enum_name
from mqa_client.outputs import MainResult
from mqa_client.results import AttendResult, AttentionKernel, Backend, Schedule, Timings
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import TensorLike

_OUTPUT = MainResult(
    "output", lambda q: (ml_dtypes.bfloat16 if q.itemsize == 1 else q.dtype, q.shape)
)


def write(
    self: Resident,
    *,
    layer: int,
    keys: TensorLike,
    values: TensorLike,
    slots: TensorLike,
    key_scales: TensorLike | None = None,
    value_scales: TensorLike | None = None,
    k_descale: float | None = None,
    v_descale: float | None = None,
    backend: Backend | None = None,
    timeout: float | None = None,
) -> Call[Timings]:
    """Stores float `[tokens, kv_heads, head_dim]` in `slots` `[tokens]`. Slot -1 is skipped.

    An FP8 cache stores them divided by their descales, saturating. Attend with the same descales,
    or create the cache with them and give them to no call.

    Tokens that are already in the cache's FP8 are stored as they are. Under `token_scales`, they
    come with `key_scales` and `value_scales`, float32 `[tokens, kv_heads]`.
    """
    tokens = {
        "keys": keys,
        "values": values,
        "key_scales": key_scales,
        "value_scales": value_scales,
    }
    options = {"k_descale": k_descale, "v_descale": v_descale, "backend": backend}
    return (yield from write_tokens(self, layer, slots, tokens, timeout, **options))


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
    key_scales: TensorLike | None = None,
    value_scales: TensorLike | None = None,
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
    out: TensorLike | None = None,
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
        split_kv: split each row's keys this many ways, in place of the balanced schedule.
        out: an array or tensor to hold the output.
    """
    arguments = dict(locals())
    del arguments["self"], arguments["timeout"]
    reply, fields = yield from call_kernel(self, pb.AttendRequest, _OUTPUT, arguments, timeout)
    return AttendResult(**fields, kernel=enum_name(pb.AttentionKernel, reply.kernel))
