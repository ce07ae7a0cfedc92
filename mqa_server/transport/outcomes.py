"""Counts and logs the end of each call, and turns its error into a gRPC status."""

import logging
import re
import secrets
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import grpc
from google.protobuf.message import DecodeError

from mqa_client.wire import REQUEST_ID, WireError
from mqa_kernels import InvalidArgument
from mqa_kernels.conformance.results import DeviceLost, is_out_of_memory
from mqa_server import errors
from mqa_server.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

_PLAIN_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_LOGGED_AT_INFO = ("CreateCache", "DeleteCache")
_CODES: dict[type[Exception], grpc.StatusCode] = {
    InvalidArgument: grpc.StatusCode.INVALID_ARGUMENT,
    DecodeError: grpc.StatusCode.INVALID_ARGUMENT,
    WireError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.LimitExceeded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.NoSuchCache: grpc.StatusCode.NOT_FOUND,
    errors.CacheExists: grpc.StatusCode.ALREADY_EXISTS,
    errors.StaleHandle: grpc.StatusCode.FAILED_PRECONDITION,
    # Not FAILED_PRECONDITION, which tells a client that its cache is lost.
    errors.Excluded: grpc.StatusCode.UNIMPLEMENTED,
    errors.Cancelled: grpc.StatusCode.CANCELLED,
    errors.Expired: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.Stopping: grpc.StatusCode.UNAVAILABLE,
    DeviceLost: grpc.StatusCode.UNAVAILABLE,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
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


class Origin(NamedTuple):
    request_id: str
    peer: str

    @classmethod
    def of(cls, context: grpc.ServicerContext) -> "Origin":
        given = str(dict(context.invocation_metadata() or ()).get(REQUEST_ID, ""))
        return cls(given if _PLAIN_ID.fullmatch(given) else new_request_id(), context.peer())


def new_request_id() -> str:
    return secrets.token_hex(8)


class Outcomes:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics

    def succeeded(self, operation: str, seconds: float, origin: Callable[[], Origin]) -> None:
        """`origin` is a function because it is slow, and most calls are not logged."""
        self._metrics.observe_success(operation, seconds)
        level = logging.INFO if operation in _LOGGED_AT_INFO else logging.DEBUG
        if log.isEnabledFor(level):
            fields = {"operation": operation, "status": "OK", "seconds": round(seconds, 6)}
            log.log(level, "call", extra=fields | origin()._asdict())

    def failed(
        self, operation: str, error: Exception, origin: Origin
    ) -> tuple[grpc.StatusCode, str]:
        """Returns the status to send."""
        code, message = status_of(error)
        self._metrics.observe_failure(operation, code.name)
        fields = {"operation": operation, "status": code.name, "error": message} | origin._asdict()
        if code == grpc.StatusCode.INTERNAL:
            log.error("call", extra=fields, exc_info=error)
        else:
            log.info("call", extra=fields)
        return code, message

    def abort(self, operation: str, error: Exception, context: grpc.ServicerContext) -> NoReturn:
        origin = Origin.of(context)
        context.set_trailing_metadata(((REQUEST_ID, origin.request_id),))
        context.abort(*self.failed(operation, error, origin))
