"""Calls that compile and check a cache's kernels, and leave its bytes alone.

A call launches every kernel that some batch of its shape could need, if only with an empty grid.
So one row that sees no key, and one token for slot -1, stand for every batch.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import Message

from mqa_client.wire import WireError
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.enums import decode_enum
from mqa_client.wire.tensors import DTYPES, encode_tensor
from mqa_kernels import InvalidArgument
from mqa_kernels.attention.plan import MAX_GROUP
from mqa_kernels.checks import check_choice, check_int
from mqa_kernels.indexer.plan import MAX_HEADS
from mqa_server.specs import IndexSpec, KVSpec, Spec

MAX_SHAPES = 16

_FLOATS = ("bfloat16", "float16", "float32")
_FP8 = ("fp8_e4m3fn", "fp8_e4m3fnuz")
_EMPTY_ROW = pb.Batch(
    block_tables=encode_tensor("block_tables", [[0]]),
    context_lens=encode_tensor("context_lens", [0]),
)


def check_shapes(spec: Spec, shapes: Sequence[pb.CallShape]) -> None:
    """Refuses shapes that no call on such a cache could have."""
    check_int("the number of shapes to warm", len(shapes), 0, MAX_SHAPES)
    for number, shape in enumerate(shapes):
        try:
            decode_enum("backend", pb.Backend, shape.backend)
            _check_dtype(shape, "tokens_dtype", _FLOATS)
            if isinstance(spec, IndexSpec):
                _check_index_shape(spec, shape)
            else:
                _check_kv_shape(spec, shape)
        except (InvalidArgument, WireError) as error:
            raise InvalidArgument(f"warm[{number}]: {error}") from error


def warmup_calls(
    handle: pb.CacheHandle, spec: Spec, shapes: Sequence[pb.CallShape]
) -> Iterator[tuple[str, Message]]:
    """The name and the request of each call to make, for shapes that `check_shapes` has passed."""
    layer = pb.CacheLayer(handle=handle, layer=0)
    written = [(s.tokens_dtype or pb.DTYPE_BFLOAT16, s.backend) for s in shapes or [pb.CallShape()]]
    for dtype, backend in dict.fromkeys(written):
        tokens = _skipped_token(spec, dtype)
        yield "Write", pb.WriteRequest(cache=layer, tokens=tokens, backend=backend)

    source = pb.CacheSource(resident=layer)
    for shape in shapes:
        if isinstance(spec, IndexSpec):
            call: dict[str, Any] = {
                "cache": source,
                "queries": _index_queries(spec, shape),
                "batch": _EMPTY_ROW,
                "execution": pb.Execution(backend=shape.backend),
            }
            yield "Logits", pb.LogitsRequest(**call)
            yield "Select", pb.SelectRequest(**call, k=1)
        else:
            for kernel in (pb.ATTENTION_KERNEL_UNIFIED, pb.ATTENTION_KERNEL_PAGED_DECODE):
                yield "Attend", _attend_request(source, spec, shape, kernel)


def _check_index_shape(spec: IndexSpec, shape: pb.CallShape) -> None:
    check_int("heads", shape.heads, 1, MAX_HEADS)
    quantised = ("uint8",) if spec.layout.fp4 else _FP8
    q_dtype = _check_dtype(shape, "q_dtype", (*_FLOATS, *quantised))
    _check_dtype(shape, "weights_dtype", _FLOATS)
    if shape.q_scales and q_dtype not in quantised:
        raise InvalidArgument("q_scales is set; it is for quantised queries, and these are floats")
    for option in ("sinks", "softcap", "alibi"):
        if getattr(shape, option):
            raise InvalidArgument(f"{option} is set; it is for KV caches, not index caches")


def _check_kv_shape(spec: KVSpec, shape: pb.CallShape) -> None:
    kv_heads = spec.layout.kv_heads
    check_int("heads", shape.heads, kv_heads, MAX_GROUP * kv_heads, multiple_of=kv_heads)
    _check_dtype(shape, "q_dtype", (*_FLOATS, *_FP8))
    if shape.weights_dtype:
        raise InvalidArgument("weights_dtype is set; it is for index caches, not KV caches")
    if shape.q_scales:
        raise InvalidArgument("q_scales is set; it is for index caches, not KV caches")


def _check_dtype(shape: pb.CallShape, field: str, allowed: Sequence[str]) -> str | None:
    name: str | None = decode_enum(field, pb.Dtype, getattr(shape, field))
    if name is not None:
        check_choice(field, name, allowed)
    return name


def _zeros(dtype: pb.Dtype, *shape: int) -> pb.Tensor:
    return encode_tensor("zeros", np.zeros(shape, DTYPES[dtype]))


def _skipped_token(spec: Spec, dtype: pb.Dtype) -> pb.NewTokens:
    slots = encode_tensor("slots", [-1])
    if isinstance(spec, IndexSpec):
        return pb.NewTokens(keys=_zeros(dtype, 1, spec.layout.head_dim), slots=slots)
    vectors = _zeros(dtype, 1, spec.layout.kv_heads, spec.layout.head_dim)
    return pb.NewTokens(keys=vectors, values=vectors, slots=slots)


def _index_queries(spec: IndexSpec, shape: pb.CallShape) -> pb.IndexQueries:
    size, scales = spec.layout.head_dim, None
    if shape.q_dtype == pb.DTYPE_UINT8:
        size, scales = spec.layout.key_bytes, _zeros(pb.DTYPE_UINT8, 1, shape.heads, 4)
    elif shape.q_scales:
        scales = _zeros(pb.DTYPE_FLOAT32, 1, shape.heads)
    return pb.IndexQueries(
        q=_zeros(shape.q_dtype or pb.DTYPE_BFLOAT16, 1, shape.heads, size),
        weights=_zeros(shape.weights_dtype or pb.DTYPE_FLOAT32, 1, shape.heads),
        q_scales=scales,
    )


def _attend_request(
    source: pb.CacheSource, spec: KVSpec, shape: pb.CallShape, kernel: pb.AttentionKernel
) -> pb.AttendRequest:
    per_head = _zeros(pb.DTYPE_FLOAT32, shape.heads)
    return pb.AttendRequest(
        cache=source,
        q=_zeros(shape.q_dtype or pb.DTYPE_BFLOAT16, 1, shape.heads, spec.layout.head_dim),
        batch=_EMPTY_ROW,
        execution=pb.Execution(backend=shape.backend),
        kernel=kernel,
        softcap=float(shape.softcap),
        sinks=per_head if shape.sinks else None,
        alibi_slopes=per_head if shape.alibi else None,
    )
