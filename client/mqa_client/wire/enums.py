"""Enum values by their plain names: `LAYOUT_SHUFFLED` is "shuffled", and unspecified is None."""

from functools import cache
from typing import Any

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from mqa_client.wire import WireError


def encode_enum(field: str, enum: EnumTypeWrapper, name: object) -> Any:
    numbers = {known: number for number, known in _names(enum).items()}
    if not isinstance(name, str | None) or name not in numbers:
        raise WireError(f"{field} is {name!r}; it must be one of {_choices(enum)}")
    return numbers[name]


def decode_enum(field: str, enum: EnumTypeWrapper, number: int) -> Any:
    if number not in _names(enum):
        raise WireError(f"{field} is {number}; it must stand for one of {_choices(enum)}")
    return _names(enum)[number]


@cache
def _names(enum: EnumTypeWrapper) -> dict[int, str | None]:
    prefix = enum.Name(0).removesuffix("UNSPECIFIED")
    return {n: name.removeprefix(prefix).lower() if n else None for name, n in enum.items()}


def _choices(enum: EnumTypeWrapper) -> str:
    return ", ".join(repr(name) for name in _names(enum).values() if name)
