"""The errors that the client raises."""

import grpc


class MqaError(Exception):
    """The base of them all. Raised itself for a fault in the server."""


class InvalidArgument(MqaError, ValueError):
    """The call was refused, and changed nothing. The message names the argument."""


class NotFound(MqaError):
    """No cache has that name."""


class StaleHandle(NotFound):
    """The cache was deleted, created anew or lost in a restart. Its contents are gone."""


class AlreadyExists(MqaError):
    """A cache has that name."""


class ResourceExhausted(MqaError):
    """The call passes a limit that the message names, and changed nothing.

    Or the device ran out of memory. Then an append may have landed; it is safe to repeat.
    """


class Unsupported(MqaError):
    """The call's back end failed its check on the server's device, or the server lacks the call."""


class DeadlineExceeded(MqaError, TimeoutError):
    """No reply came in time. A write may or may not have happened."""


class Unavailable(MqaError, ConnectionError):
    """The server cannot be reached, or is stopping. A write may or may not have happened."""


_BY_CODE: dict[grpc.StatusCode, type[MqaError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgument,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.FAILED_PRECONDITION: StaleHandle,
    grpc.StatusCode.ALREADY_EXISTS: AlreadyExists,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResourceExhausted,
    grpc.StatusCode.UNIMPLEMENTED: Unsupported,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceeded,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    grpc.StatusCode.CANCELLED: Unavailable,
}


def from_rpc_error(error: grpc.RpcError) -> MqaError:
    message = error.details() or ""
    if "Received message larger than max" in message:  # gRPC's own words
        message += "; the limit is max_request_bytes"
    return _BY_CODE.get(error.code(), MqaError)(message)


def from_failure(code: int, message: str) -> MqaError:
    return next((kind for c, kind in _BY_CODE.items() if c.value[0] == code), MqaError)(message)
