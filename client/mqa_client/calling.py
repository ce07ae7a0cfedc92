"""Runs a call, blocking or with await.

Each call is written once, as a generator that yields RPCs and is sent their replies. `blocking` and
`awaitable` make methods of it, with its signature and docstring.
"""

import time
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from numbers import Real
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from mqa_client.errors import InvalidArgument, from_rpc_error
from mqa_client.outputs import Tensors
from mqa_client.wire import WireError
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import Array

DEFAULT_TIMEOUT = 120.0
"""Long enough for a first call, which compiles its kernels."""


@dataclass
class Offer:
    """Asks the server to bind a call. The link that carries the call fills in the answer."""

    link: Any = None
    number: int = 0
    binding: pb.Binding | None = None
    types: dict[str, tuple[tuple[int, ...], Any]] = field(default_factory=dict)
    """The shape and dtype of each tensor that was sent."""


class Rpc(NamedTuple):
    request: Message
    timeout: float | None
    tensors: dict[str, Array] | None = None
    """Layer tensors or blocks, which the transport copies at most once. The reply is then a pair:
    the message, and its tensors by name."""
    offer: Offer | None = None
    into: Array | None = None
    """Flat uint8, to hold the reply's only tensor."""


class Connection(Protocol):
    @property
    def timeout(self) -> float | None: ...

    @property
    def tensors(self) -> Tensors: ...

    def send(self, rpc: Rpc, step: pb.Step | None = None) -> Any:
        """Returns the reply, or in an asyncio client something to await for it."""


class Connected(Protocol):
    _connection: Connection


P = ParamSpec("P")
T = TypeVar("T")
Self = TypeVar("Self", bound=Connected)
Call: TypeAlias = Generator[Rpc | Iterator[Rpc], Any, T]
"""A call may also yield several RPCs at once, which can run in any order and get no reply."""


def blocking(call: Callable[Concatenate[Self, P], Call[T]]) -> Callable[Concatenate[Self, P], T]:
    @wraps(call)
    def method(self: Self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        rpcs, send, reply = call(self, *args, **kwargs), _sender(self._connection), None
        with typed_errors():
            try:
                while True:
                    reply = send(rpcs.send(reply))
            except StopIteration as done:
                result: T = done.value
        return result

    return method


def awaitable(
    call: Callable[Concatenate[Self, P], Call[T]],
) -> Callable[Concatenate[Self, P], Coroutine[Any, Any, T]]:
    @wraps(call)
    async def method(self: Self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        rpcs, send, reply = call(self, *args, **kwargs), _sender(self._connection), None
        with typed_errors():
            try:
                while True:
                    reply = await send(rpcs.send(reply))
            except StopIteration as done:
                result: T = done.value
        return result

    return method


def flattening(
    flat: Callable[..., Call[T]],
) -> Callable[
    [Callable[Concatenate[Self, P], dict[str, Any]]], Callable[Concatenate[Self, P], Call[T]]
]:
    """For a call with positional or grouped arguments, since a step binds only plain keywords.

    The decorated function has the call's signature, and returns the keywords for `flat`.
    """

    def decorate(
        flatten: Callable[Concatenate[Self, P], dict[str, Any]],
    ) -> Callable[Concatenate[Self, P], Call[T]]:
        @wraps(flatten)
        def call(self: Self, /, *args: P.args, **kwargs: P.kwargs) -> Call[T]:
            return (yield from flat(self, **flatten(self, *args, **kwargs)))

        vars(call).update(flat=flat, flatten=flatten)
        return call

    return decorate


def in_halves(rpcs: Call[T], connection: Connection) -> Generator[None, None, T]:
    """Runs a call on a connection whose `send` is a generator, and yields whenever that does."""
    send, reply = _sender(connection), None
    with typed_errors():
        try:
            while True:
                reply = yield from send(rpcs.send(reply))
        except StopIteration as done:
            result: T = done.value
    return result


def _sender(connection: Connection) -> Callable[[Rpc | Iterator[Rpc]], Any]:
    """Sends one call's RPCs, which share one deadline."""
    return partial(_send, connection, time.monotonic())


def _send(connection: Connection, started: float, rpc: Rpc | Iterator[Rpc]) -> Any:
    if not isinstance(rpc, Rpc):
        send = partial(_send, connection, started)
        return connection.send_all(rpc, send)  # type: ignore[attr-defined]  # Not in a step.
    timeout = connection.timeout if rpc.timeout is None else rpc.timeout
    if timeout is not None and not (isinstance(timeout, int | float | Real) and timeout >= 0):
        raise InvalidArgument(f"timeout is {timeout!r}; it must be 0 or more seconds, or inf")
    # gRPC treats a deadline that is years away as already expired.
    left = None if timeout is None or timeout > 1e8 else started + timeout - time.monotonic()
    return connection.send(rpc._replace(timeout=left))


@contextmanager
def typed_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise from_rpc_error(error) from None
    except WireError as error:
        raise InvalidArgument(str(error)) from None
