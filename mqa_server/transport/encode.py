"""From plain results to protobuf messages."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.codecs import TensorCodec
from mqa_client.wire.enums import encode_enum
from mqa_server.caches.spec import Spec

M = TypeVar("M", bound=Message)


def fill(message: M, values: Mapping[str, Any], codec: TensorCodec | None = None) -> M:
    """Sets the fields of these names. Enums are given by name, and `codec` places the arrays."""
    fields, arrays = message.DESCRIPTOR.fields_by_name, []
    for name, value in values.items():
        field = fields[name]
        if isinstance(value, np.ndarray):
            arrays.append((getattr(message, name), value))
        elif isinstance(value, list) and field.message_type:
            for entry in value:
                fill(getattr(message, name).add(), _members(entry))
        elif isinstance(value, list):
            getattr(message, name).extend(_scalar(field, entry) for entry in value)
        elif field.message_type:
            fill(getattr(message, name), _members(value))
        elif value is not None or field.enum_type:
            setattr(message, name, _scalar(field, value))
    (codec or TensorCodec()).place(arrays)
    return message


def _members(value: Any) -> Any:
    """The fields of a spec, a named tuple or a mapping."""
    if isinstance(value, Spec):
        return {value.kind: asdict(value)}
    return value._asdict() if hasattr(value, "_asdict") else value


def _scalar(field: Any, value: Any) -> Any:
    enum = field.enum_type
    return encode_enum(field.name, getattr(pb, enum.name), value) if enum else value
