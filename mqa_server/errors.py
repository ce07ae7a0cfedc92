"""The server's errors, and the one place where they become gRPC statuses."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc
from google.protobuf.message import DecodeError

from mqa_client.wire import WireError
from mqa_kernels import InvalidArgument
from mqa_kernels.conformance.verdicts import DeviceLost, is_out_of_memory


class LimitExceeded(Exception):
    pass


class NoSuchCache(Exception):
    pass


class CacheExists(Exception):
    pass


class StaleHandle(Exception):
    pass


class Excluded(Exception):
    """The back end that a call needs has failed its check."""


class Cancelled(Exception):
    pass


class Expired(Exception):
    pass


class Stopping(Exception):
    pass


class Unauthenticated(Exception):
    pass


_CODES: dict[type[Exception], grpc.StatusCode] = {
    InvalidArgument: grpc.StatusCode.INVALID_ARGUMENT,
    DecodeError: grpc.StatusCode.INVALID_ARGUMENT,
    WireError: grpc.StatusCode.INVALID_ARGUMENT,
    LimitExceeded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    NoSuchCache: grpc.StatusCode.NOT_FOUND,
    CacheExists: grpc.StatusCode.ALREADY_EXISTS,
    StaleHandle: grpc.StatusCode.FAILED_PRECONDITION,
    # Not FAILED_PRECONDITION, which tells a client that its cache is lost.
    Excluded: grpc.StatusCode.UNIMPLEMENTED,
    Cancelled: grpc.StatusCode.CANCELLED,
    Expired: grpc.StatusCode.DEADLINE_EXCEEDED,
    Stopping: grpc.StatusCode.UNAVAILABLE,
    DeviceLost: grpc.StatusCode.UNAVAILABLE,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
}


def status_of(error: Exception) -> tuple[grpc.StatusCode, str]:
    code, message = (
        next((c for kind, c in _CODES.items() if isinstance(error, kind)), None),
        str(error),
    )
    if code is None and is_out_of_memory(error):
        code, message = grpc.StatusCode.RESOURCE_EXHAUSTED, f"the server ran out of memory: {error}"
    # The message travels in a header, and gRPC drops a call whose headers pass 8 KiB.
    message = message.encode(errors="replace")[:2000].decode(errors="ignore")
    return code or grpc.StatusCode.INTERNAL, message


@contextmanager
def naming(setting: str, value: object) -> Iterator[None]:
    """The system's errors do not say which setting caused them."""
    try:
        yield
    except OSError as error:
        raise OSError(f"{setting} is {value}: {error.strerror or error}") from error


def check_limit(what: str, value: int, limit_name: str, limit: int) -> None:
    if value > limit:
        raise LimitExceeded(f"{what} is {value}; the limit, {limit_name}, is {limit}")
