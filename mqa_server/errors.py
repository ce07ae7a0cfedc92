"""The server's errors. `transport.outcomes` gives each its gRPC status."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from mqa_client.wire import WireError
from mqa_kernels import InvalidArgument


class LimitExceeded(Exception):
    pass


class NoSuchCache(Exception):
    pass


class CacheExists(Exception):
    pass


class StaleHandle(Exception):
    pass


class Excluded(Exception):
    """The back end that a call needs has failed its self-check."""


class Cancelled(Exception):
    pass


class Expired(Exception):
    pass


class Stopping(Exception):
    pass


class Unauthenticated(Exception):
    pass


@contextmanager
def naming(setting: str, value: object) -> Iterator[None]:
    """Adds the setting to an error of the system, which does not say what caused it."""
    try:
        yield
    except OSError as error:
        raise OSError(f"{setting} is {value}: {error.strerror or error}") from error


@contextmanager
def at(place: str) -> Iterator[None]:
    """Says where a bad value stands: in which file, or in which entry of a list."""
    try:
        yield
    except (InvalidArgument, WireError) as error:
        raise InvalidArgument(f"{place}: {error}") from None


@contextmanager
def calling_them(names: Mapping[str, str]) -> Iterator[None]:
    """For the checks of one part of a call: their errors get the request's names for its fields."""
    try:
        yield
    except (InvalidArgument, LimitExceeded) as error:
        subject = rf"\b({'|'.join(names)})(?= (is|has|holds)\b|\[)"
        raise type(error)(re.sub(subject, lambda found: names[found[1]], str(error))) from None


def check_limit(what: str, value: int, limit_name: str, limit: int) -> None:
    if value > limit:
        raise LimitExceeded(f"{what} is {value}; the limit, {limit_name}, is {limit}")
