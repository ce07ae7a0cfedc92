"""The errors that the client raises."""

from typing import Any

import grpc

from mqa_client.wire import REQUEST_ID
from mqa_client.wire import service_pb2 as pb


class MqaError(Exception):
    """The base of all client errors. It is raised itself for an internal error in the server."""

    request_id: str | None = None
    """Identifies the call in the server's log. None if the server did not answer."""


class InvalidArgument(MqaError, ValueError):
    """The call was refused, and changed nothing. The message names the argument."""


class NotFound(MqaError):
    """No cache has that name."""


class StaleHandle(NotFound):
    """The cache was deleted, created anew or lost in a restart. Its contents are gone."""


class AlreadyExists(MqaError):
    """A cache has that name."""


class ResourceExhausted(MqaError):
    """The call exceeds a limit that the message names, and changed nothing.

    Or the device ran out of memory. Then an append may have landed; it is safe to repeat.
    """


class OutOfBlocks(ResourceExhausted):
    """A step of `Sequences` needs more blocks than are free. Every sequence is as it was."""

    def __init__(self, cache: str, needed: int, free: int) -> None:
        super().__init__(cache, needed, free)
        self.cache, self.needed, self.free = cache, needed, free

    def __str__(self) -> str:
        return f"the step needs {self.needed} more blocks of {self.cache!r}; {self.free} are free"


class Unsupported(MqaError):
    """The call's back end failed its self-check on the device, or the server lacks the call.

    Or `Sequences` cannot do this with its kind of cache.
    """


class Unauthenticated(MqaError):
    """The server wants a bearer token, and got none that it knows."""


class DeadlineExceeded(MqaError, TimeoutError):
    """No reply came in time. A write may or may not have happened."""


class Unavailable(MqaError, ConnectionError):
    """The server cannot be reached, is stopping, or has lost its device; or TLS failed.

    A write may or may not have happened.
    """


_BY_CODE: dict[grpc.StatusCode, type[MqaError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgument,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.FAILED_PRECONDITION: StaleHandle,
    grpc.StatusCode.ALREADY_EXISTS: AlreadyExists,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResourceExhausted,
    grpc.StatusCode.UNIMPLEMENTED: Unsupported,
    grpc.StatusCode.UNAUTHENTICATED: Unauthenticated,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceeded,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    grpc.StatusCode.CANCELLED: Unavailable,
}


def from_rpc_error(error: grpc.RpcError) -> MqaError:
    message = error.details() or ""
    if "Received message larger than max" in message:  # gRPC's own words
        message += "; the limit is max_request_bytes"
    elif message == "CANCELLED":
        message = "the server cut the call off, as it does when it stops"
    trailers: Any = error.trailing_metadata() or ()
    request_id = next((value for key, value in trailers if key == REQUEST_ID), None)
    return _with_request_id(_BY_CODE.get(error.code(), MqaError)(message), request_id)


def from_failure(failure: pb.Failure) -> MqaError:
    kind = next((kind for c, kind in _BY_CODE.items() if c.value[0] == failure.code), MqaError)
    return _with_request_id(kind(failure.message), failure.request_id)


def _with_request_id(error: MqaError, request_id: str | None) -> MqaError:
    if request_id:
        error.request_id = request_id
        error.add_note(f"request id: {request_id}")
    return error
