"""Latent attention's calls."""

from typing import Any

import ml_dtypes

from mqa_client.calling import Call, flattening
from mqa_client.calls.blocks import write_tokens
from mqa_client.calls.kernel import call_kernel
from mqa_client.handles import Resident, Source, Step
from mqa_client.outputs import MainResult
from mqa_client.results import Backend, LatentResult, Schedule, SelectAttendResult, Timings
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import TensorLike

OUTPUT = MainResult(
    "output", lambda q: (ml_dtypes.bfloat16 if q.itemsize == 1 else q.dtype, (*q.shape[:2], 512))
)
_SELECTED = "selected"
"""In a step: the layer of the last `select_attend` that was begun, whatever became of it."""


def write(
    self: Resident,
    *,
    layer: int,
    keys: TensorLike,
    slots: TensorLike,
    key_scales: TensorLike | None = None,
    kv_descale: float | None = None,
    backend: Backend | None = None,
    timeout: float | None = None,
) -> Call[Timings]:
    """Stores float `keys` `[tokens, head_dim]` in `slots` `[tokens]`. Slot -1 is skipped.

    "fp8_e4m3fn" and "fp8_e4m3fnuz" store them divided by `kv_descale`. Attend with the same,
    or create the cache with it and give it to no call.

    Keys that are already quantised are stored as they are: FP8 for those two formats, uint8
    `[tokens, 656]` for "fp8_656", and for "fp8_584" uint8 `[tokens, 576]` with uint8 `key_scales`
    `[tokens, 8]`.
    """
    options = {"kv_descale": kv_descale, "backend": backend}
    tokens = {"keys": keys, "key_scales": key_scales}
    return (yield from write_tokens(self, layer, slots, tokens, timeout, **options))


def _attend(self: Source, *, timeout: float | None = None, **arguments: Any) -> Call[LatentResult]:
    _, fields = yield from call_kernel(self, pb.LatentAttendRequest, OUTPUT, arguments, timeout)
    return LatentResult(**fields)


@flattening(_attend)
def attend(
    self: Source,
    *,
    layer: int,
    q: TensorLike,
    softmax_scale: float,
    block_tables: TensorLike | None = None,
    context_lens: TensorLike | None = None,
    cu_seqlens_q: TensorLike | None = None,
    keys: TensorLike | None = None,
    key_scales: TensorLike | None = None,
    slots: TensorLike | None = None,
    indices: TensorLike | None = None,
    reuse_top_k: int | None = None,
    window: int | None = None,
    sinks: TensorLike | None = None,
    q_descale: float | None = None,
    kv_descale: float | None = None,
    return_lse: bool = False,
    split_kv: int | None = None,
    schedule: Schedule | None = None,
    backend: Backend | None = None,
    out: TensorLike | None = None,
    timeout: float | None = None,
) -> dict[str, Any]:
    """Causal attention of absorbed `q` `[rows, heads, head_dim]`, after writing any `keys`.

    Args:
        softmax_scale: the model's own. No model uses `head_dim ** -0.5` of the absorbed queries.
        block_tables, context_lens: needed except in a step. Lengths count the new tokens.
        cu_seqlens_q: `[batch + 1]`, if the sequences do not all have the same number of rows.
        indices: int32 or int64 `[rows, k]`: attend only to these positions, as `select` returns
            them. -1 is skipped wherever it stands.
        reuse_top_k: in a step, attend to what its last `select_attend` chose, which had this `k`.
        window: a row sees only this many keys, its own among them.
        sinks: `[heads]`: a logit that takes weight but has no value.
        split_kv: split each row's keys this many ways.
        out: an array or tensor to hold the output, `[rows, heads, 512]`.
    """
    arguments = dict(locals())
    del arguments["self"]
    if reuse_top_k is not None and isinstance(self, Step):
        arguments.update(selector=self._cache, selector_layer=self._known.get(_SELECTED, layer))
    return arguments


def _select_attend(
    self: Source, *, timeout: float | None = None, **arguments: Any
) -> Call[SelectAttendResult]:
    reply, fields = yield from call_kernel(self, pb.SelectAttendRequest, OUTPUT, arguments, timeout)
    return SelectAttendResult(**fields, nan_count=reply.nan_count)


@flattening(_select_attend)
def select_attend(
    self: Source,
    index: Resident,
    *,
    layer: int,
    index_q: TensorLike,
    weights: TensorLike,
    k: int,
    q: TensorLike,
    softmax_scale: float,
    index_layer: int | None = None,
    index_q_scales: TensorLike | None = None,
    block_tables: TensorLike | None = None,
    context_lens: TensorLike | None = None,
    cu_seqlens_q: TensorLike | None = None,
    index_keys: TensorLike | None = None,
    index_key_scales: TensorLike | None = None,
    keys: TensorLike | None = None,
    key_scales: TensorLike | None = None,
    slots: TensorLike | None = None,
    sinks: TensorLike | None = None,
    q_descale: float | None = None,
    kv_descale: float | None = None,
    return_lse: bool = False,
    return_indices: bool = False,
    split_kv: int | None = None,
    schedule: Schedule | None = None,
    backend: Backend | None = None,
    out: TensorLike | None = None,
    timeout: float | None = None,
) -> dict[str, Any]:
    """`index.select`, and then `attend` to its indices, which stay on the server's device.

    The two caches share the block tables and the slots, and so must have one block size.

    Args:
        index_q, weights, index_q_scales, index_keys, index_key_scales: as in `select`, where
            their names lack "index_".
        index_layer: the index cache's layer, if it is not `layer`.
        split_kv, schedule: for the attention.
    """
    arguments = dict(locals(), index_layer=layer if index_layer is None else index_layer)
    del arguments["self"]
    if isinstance(self, Step):
        self._known[_SELECTED] = layer
    return arguments
