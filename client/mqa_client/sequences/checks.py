"""Checks of the arguments that several of the block manager's calls take."""

import operator
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from mqa_client.errors import InvalidArgument

MAX_LENGTH = 2**31 - 1


def integer(name: str, value: Any, least: int, most: int = MAX_LENGTH) -> int:
    """NumPy's and torch's integer scalars pass too."""
    with suppress(TypeError):
        if not isinstance(value, bool) and least <= (number := operator.index(value)) <= most:
            return number
    raise InvalidArgument(f"{name} is {value!r}; it must be an integer from {least} to {most}")


def not_one_of(name: str, cache: object, caches: Iterable[object]) -> InvalidArgument:
    return InvalidArgument(f"{name} is {cache!r}; it must be one of {list(caches)}")
