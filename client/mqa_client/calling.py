"""Runs a call, blocking or with await.

Each call is written once, as a generator that yields RPCs and is sent their replies. `blocking` and
`awaitable` make methods of it, with its signature and docstring.
"""

import threading
import time
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from numbers import Real
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from mqa_client.errors import InvalidArgument, MqaError, from_rpc_error
from mqa_client.wire import WireError
from mqa_client.wire.service_pb2_grpc import MqaServiceStub

DEFAULT_TIMEOUT = 120.0
"""Long enough for a first call, which compiles its kernels."""

# The server limits requests and replies.
_CHANNEL_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1))


class Rpc(NamedTuple):
    request: Message
    timeout: float | None


class Connection:
    """Opens its channel on first use, as an asyncio channel belongs to the loop that runs then."""

    def __init__(
        self, open_channel: Callable[..., Any], address: str, timeout: float | None
    ) -> None:
        self._open = partial(open_channel, address, _CHANNEL_OPTIONS)
        self._lock = threading.Lock()
        self._channel: Any = None
        self._stub: Any = None
        self._closed = False
        self.timeout = timeout

    def stub(self) -> Any:
        with self._lock:
            if self._closed:
                raise MqaError("the client is closed")
            if self._channel is None:
                self._channel = self._open()
                self._stub = MqaServiceStub(self._channel)
            return self._stub

    def detach(self) -> Any:
        """Refuses further calls. Returns the channel to close, if there is one."""
        with self._lock:
            self._closed = True
            return self._channel


class Connected(Protocol):
    _connection: Connection


P = ParamSpec("P")
T = TypeVar("T")
Self = TypeVar("Self", bound=Connected)
Call: TypeAlias = Generator[Rpc, Any, T]


def blocking(call: Callable[Concatenate[Self, P], Call[T]]) -> Callable[Concatenate[Self, P], T]:
    @wraps(call)
    def method(self: Self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        steps, send, reply = call(self, *args, **kwargs), _sender(self._connection), None
        with typed_errors():
            try:
                while True:
                    reply = send(steps.send(reply))
            except StopIteration as done:
                result: T = done.value
        return result

    return method


def awaitable(
    call: Callable[Concatenate[Self, P], Call[T]],
) -> Callable[Concatenate[Self, P], Coroutine[Any, Any, T]]:
    @wraps(call)
    async def method(self: Self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        steps, send, reply = call(self, *args, **kwargs), _sender(self._connection), None
        with typed_errors():
            try:
                while True:
                    reply = await send(steps.send(reply))
            except StopIteration as done:
                result: T = done.value
        return result

    return method


def _sender(connection: Connection) -> Callable[[Rpc], Any]:
    """Sends one call's RPCs, which share one deadline."""
    started = time.monotonic()

    def send(rpc: Rpc) -> Any:
        timeout = connection.timeout if rpc.timeout is None else rpc.timeout
        if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
            raise InvalidArgument(f"timeout is {timeout!r}; it must be 0 or more seconds, or inf")
        # gRPC takes a deadline that is years away for one that has passed.
        left = None if timeout is None or timeout > 1e8 else started + timeout - time.monotonic()
        name = rpc.request.DESCRIPTOR.name.removesuffix("Request")
        return getattr(connection.stub(), name)(rpc.request, timeout=left)

    return send


@contextmanager
def typed_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise from_rpc_error(error) from None
    except WireError as error:
        raise InvalidArgument(str(error)) from None
