"""Converts between Python values and protobuf messages, using the proto's field types."""

import dataclasses
from collections.abc import Iterable, Mapping
from functools import cache
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from mqa_client.errors import InvalidArgument
from mqa_client.results import CallShape, Limits
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.enums import decode_enum, encode_enum
from mqa_client.wire.tensors import Array, TensorLike, as_array, encode_tensor

M = TypeVar("M", bound=Message)
Result = TypeVar("Result")


def build(kind: type[M], **values: object) -> M:
    """A message of these values, less those that are None."""
    fields = kind.DESCRIPTOR.fields_by_name
    return kind(
        **{n: _encode(fields[n], value) for n, value in values.items() if value is not None}
    )


def parse(kind: type[Result], *messages: Message, **given: object) -> Result:
    """A dataclass whose fields, where not given, are those of the same name in the messages."""
    owners = {name: message for message in messages for name in message.DESCRIPTOR.fields_by_name}
    names = {field.name for field in dataclasses.fields(kind)} - given.keys()  # type: ignore[arg-type]
    return kind(**given, **{name: _decode(owners[name], name) for name in names})


def dtype_name(dtype: object) -> str:
    """The wire's name for a NumPy or torch dtype, or for its name."""
    return getattr(dtype, "__name__", str(dtype)).removeprefix("torch.").replace("float8_", "fp8_")


def call_shapes(shapes: Iterable[CallShape]) -> list[pb.CallShape]:
    def fields(shape: CallShape) -> dict[str, object]:
        given = {name: value for name, value in vars(shape).items() if value is not None}
        return {n: dtype_name(x) if n.endswith("dtype") else x for n, x in given.items()}

    return [build(pb.CallShape, **fields(shape)) for shape in shapes]


def descales_message(descales: Mapping[str, TensorLike | None]) -> pb.Descales:
    """Each is a number, a list or array of them, or None."""
    message = pb.Descales()
    for name, given in descales.items():
        if name not in pb.Descales.DESCRIPTOR.fields_by_name:
            names = ", ".join(pb.Descales.DESCRIPTOR.fields_by_name)
            raise InvalidArgument(f"descales has {name!r}; its keys must be among {names}")
        if given is not None:
            getattr(message, name).extend(_numbers(name, given))
    return message


def inline_source(spec: pb.CacheSpec, parts: list[Array]) -> pb.CacheSource:
    """Packs tensors `[blocks, ...]` so that each block holds its share of each, in order."""
    rows = [part.ravel().view(np.uint8).reshape(len(part), part[:1].nbytes) for part in parts]
    return pb.CacheSource(inline=build(pb.InlineCache, spec=spec, blocks=np.hstack(rows)))


def padded_tables(tables: TensorLike) -> TensorLike:
    """Pads a list of block tables to one length, with -1."""
    if not isinstance(tables, list | tuple):
        return tables
    try:
        lengths = {len(table) for table in tables}
    except TypeError:  # The server says what shape is needed.
        return tables
    if len(lengths) < 2:
        return tables
    rows, width = [as_array("block_tables", table) for table in tables], max(lengths)
    return [[*row.tolist(), *[-1] * (width - len(row))] if row.ndim else row for row in rows]


def as_float(value: Any) -> float | None:
    """None unless it is a number. A model's scales are often tensors of one element."""
    number = value.item() if tuple(getattr(value, "shape", [0])) in ((), (1,)) else value
    is_number = isinstance(number, float | int | Real) and not isinstance(value, bool)
    return float(number) if is_number else None


@cache
def enum_name(enum: Any, number: int) -> Any:
    """A newer server may send a value that has no name here. The call has still succeeded."""
    return decode_enum("", enum, number) if number in enum.values() else f"unknown_{number}"


def _numbers(name: str, given: Any) -> list[float | None]:
    is_list = isinstance(given, list | tuple) or getattr(given, "ndim", 0) > 0
    numbers = [as_float(value) for value in (given if is_list else [given])]
    if not numbers or None in numbers:
        raise InvalidArgument(f"{name} is {given!r}; it must be a number, or one for each layer")
    return numbers


def _encode(field: Any, value: Any) -> object:
    # Protobuf would take True for 1, and its own errors name no field.
    is_number = not isinstance(value, bool)
    match field.type:
        case FieldDescriptor.TYPE_MESSAGE:
            return value if isinstance(value, Message) else encode_tensor(field.name, value)
        case FieldDescriptor.TYPE_ENUM:
            return encode_enum(field.name, getattr(pb, field.enum_type.name), value)
        case FieldDescriptor.TYPE_INT32:
            if is_number and isinstance(value, Integral) and abs(int(value)) < 2**31:
                return int(value)
            wanted = "an integer of 32 bits"
        case FieldDescriptor.TYPE_FLOAT | FieldDescriptor.TYPE_DOUBLE:
            if (number := as_float(value)) is not None:
                return number
            wanted = "a number"
        case FieldDescriptor.TYPE_STRING:
            if isinstance(value, str) and value.isprintable():
                return value
            wanted = "printable text"
        case _:
            if isinstance(value, bool | np.bool_):
                return bool(value)
            wanted = "True or False"
    raise InvalidArgument(f"{field.name} is {value!r}; it must be {wanted}")


def _decode(message: Message, name: str) -> object:
    field, value = message.DESCRIPTOR.fields_by_name[name], getattr(message, name)
    if field.has_presence and field.type == field.TYPE_DOUBLE and not message.HasField(name):
        return None
    if field.enum_type is not None:
        enum = getattr(pb, field.enum_type.name)
        return (
            enum_name(enum, value)
            if isinstance(value, int)
            else tuple(enum_name(enum, n) for n in value)
        )
    return parse(Limits, value) if isinstance(value, pb.Limits) else value
