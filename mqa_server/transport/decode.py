"""From protobuf messages to plain calls. Fields are matched by name, so no family is named here."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from google.protobuf.message import Message

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.enums import decode_enum
from mqa_client.wire.steps import MAX_ABANDONED
from mqa_client.wire.tensors import DTYPES, check_header, check_size, decode_tensor
from mqa_kernels import InvalidArgument
from mqa_kernels.checks import check_int
from mqa_server.caches.registry import Handle
from mqa_server.caches.spec import Spec
from mqa_server.engine.fences import Fence
from mqa_server.engine.selections import StepId
from mqa_server.engine.staging import TensorType
from mqa_server.errors import at
from mqa_server.operations.call import (
    CacheSource,
    Call,
    ContiguousKeys,
    Execution,
    InlineCache,
    Operation,
    Payload,
    Step,
)
from mqa_server.operations.families import FAMILIES
from mqa_server.operations.family import CallShape

_GROUPS = ("queries", "append", "tokens")
"""Nested messages whose fields are flattened into the request's."""


def decode_call(
    operation: type[Operation],
    request: Any,
    memory: memoryview | None,
    step_of: Callable[[pb.Step], Step],
) -> Call:
    """Tensors' regions point into `memory`. `step_of` finds the `Step` for a batch and slots."""
    given = dict(_given(request))
    execution = Execution(**dict(_given(given.pop("execution", None))))
    if "backend" in given:
        execution = Execution(backend=given.pop("backend"))
    source, layer = _source(request)
    step = step_of(pb.Step(batch=given.pop("batch", None), slots=given.pop("slots", None)))
    appends, fence = given.pop("append", None) is not None, _fence(given.pop("fence", None))

    tensors, scalars, options, others = {}, {}, {}, {}
    for name, value in given.items():
        if isinstance(value, pb.Tensor):
            tensors[name] = _payload(name, value, memory)
        elif isinstance(value, float) and name not in operation.__dataclass_fields__:
            scalars[name] = value
        elif isinstance(value, pb.CacheLayer) and name != "cache":
            others[name], scalars[f"{name}_layer"] = decode_handle(value.handle), float(value.layer)
        elif name in operation.__dataclass_fields__:
            options[name] = _option(value)
    chosen = operation(**options)
    return Call(chosen, source, step, layer, execution, tensors, scalars, appends, fence, others)


def decode_step(step: pb.Step) -> Step:
    batch = {name: decode_tensor(name, tensor) for name, tensor in _given(step.batch)}
    slots = decode_tensor("slots", step.slots) if step.HasField("slots") else None
    return Step(batch, slots, StepId(step.id, step.series or step.id))


def decode_spec(spec: pb.CacheSpec) -> Spec:
    if (kind := spec.WhichOneof("kind")) is None:
        raise InvalidArgument(f"spec is empty; it must have {' or '.join(FAMILIES)}")
    message = getattr(spec, kind)
    sizes = {
        field.name: getattr(message, field.name)
        for field in message.DESCRIPTOR.fields
        if not (field.has_presence or field.enum_type)
    }
    return FAMILIES[kind].spec(**sizes | dict(_given(message)))


def decode_shapes(shapes: Any) -> list[CallShape]:
    decoded = []
    for number, shape in enumerate(shapes):
        with at(f"warm[{number}]"):
            decoded.append(CallShape(**dict(_given(shape), heads=shape.heads)))
    return decoded


def decode_descales(descales: pb.Descales) -> dict[str, list[float]]:
    return {name: values[:] for name, values in _given(descales)}


def decode_handle(handle: pb.CacheHandle | pb.GetCacheRequest) -> Handle:
    return Handle(handle.name, handle.epoch)


def _given(message: Message | None) -> Iterator[tuple[str, Any]]:
    """The fields that are set, with enum values by name."""
    for field, value in () if message is None else message.ListFields():
        if field.enum_type is not None:
            value = decode_enum(field.name, getattr(pb, field.enum_type.name), value)
        # Protobuf lists a plain float field that holds -0.0. Like 0, that means not set.
        if value or field.has_presence:
            yield field.name, value
        if field.name in _GROUPS:
            yield from _given(value)


def _option(value: Any) -> Any:
    if isinstance(value, pb.CacheSpec):
        return decode_spec(value)
    return decode_descales(value) if isinstance(value, pb.Descales) else value


def _source(request: Any) -> tuple[CacheSource, int | None]:
    """The cache that a request names, and its layer."""
    if not hasattr(request, "cache"):
        return decode_handle(request.handle), request.layer if request.HasField("layer") else None
    cache = request.cache
    if isinstance(cache, pb.CacheSource):
        match cache.WhichOneof("source"):
            case "inline":
                return InlineCache(
                    decode_spec(cache.inline.spec), _embedded(cache.inline, "blocks")
                ), None
            case "contiguous":
                parts = (_embedded(cache.contiguous, name) for name in ContiguousKeys._fields)
                return ContiguousKeys(*parts), None
            case None:
                raise InvalidArgument("cache is missing; it must be resident, inline or contiguous")
        cache = cache.resident
    return decode_handle(cache.handle), cache.layer


def _fence(fence: pb.Fence | None) -> Fence | None:
    if fence is None:
        return None
    check_int("the length of fence.abandoned", len(fence.abandoned), 0, MAX_ABANDONED)
    if fence.id and fence.id in fence.abandoned:  # It would be cancelled at its first pause.
        raise InvalidArgument(f"fence.abandoned holds {fence.id}, the call's own fence.id")
    return Fence(fence.id, tuple(fence.abandoned))


def _embedded(message: Message, name: str) -> Payload:
    """A required tensor whose bytes are in the message itself, not in a region."""
    if not message.HasField(name):
        raise InvalidArgument(f"{name} is missing")
    return _payload(name, getattr(message, name), None)


def _payload(name: str, tensor: pb.Tensor, memory: memoryview | None) -> Payload:
    check_header(name, tensor)
    data: bytes | memoryview = tensor.data
    if tensor.HasField("region"):
        offset, size = tensor.region.offset, tensor.region.size
        if memory is None:
            raise InvalidArgument(
                f"{name}.region is set; it is only for calls on a lane or with an attachment"
            )
        if offset + size > len(memory):
            raise InvalidArgument(
                f"{name}.region is {size} bytes at {offset}; "
                f"the lane's memory or the attachment has {len(memory)}"
            )
        data = memory[offset : offset + size]
    check_size(name, tensor, len(data))
    return Payload(TensorType(_torch_dtype(tensor.dtype), tuple(tensor.shape[:])), data)


@cache
def _torch_dtype(code: pb.Dtype) -> Any:
    return getattr(torch, DTYPES[code].name)
