"""Checks of the arguments that several of the block manager's calls take."""

from numbers import Integral
from typing import Any

from mqa_client.errors import InvalidArgument

MAX_LENGTH = 2**31 - 1


def integer(name: str, value: Any, least: int, most: int = MAX_LENGTH) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise InvalidArgument(f"{name} is {value!r}; it must be an integer from {least} to {most}")
    return int(value)


def not_one_of(name: str, cache: object, caches: Any) -> InvalidArgument:
    return InvalidArgument(f"{name} is {cache!r}; it must be one of {list(caches)}")
