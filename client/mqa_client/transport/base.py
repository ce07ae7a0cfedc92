"""What the blocking and asyncio transports share: the channel, idle links and write fences."""

import os
import random
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any, Generic, TypeVar
from weakref import WeakSet

import grpc

from mqa_client.access import Access
from mqa_client.calling import Rpc
from mqa_client.errors import DeadlineExceeded, MqaError, Unavailable, from_failure
from mqa_client.outputs import Tensors
from mqa_client.transport.addresses import is_local
from mqa_client.transport.forks import LOCK, TRANSPORTS, before_opening_channel
from mqa_client.transport.lanes import lanes_for
from mqa_client.transport.links import (
    Link,
    close_all,
    closing_on_error,
    link_errors,
    parts,
    with_tensors,
)
from mqa_client.transport.retries import is_write
from mqa_client.wire import SERVICE
from mqa_client.wire import bound as wire
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.chunks import LARGE_BYTES
from mqa_client.wire.codecs import AttachmentCodec, TensorCodec, decode
from mqa_client.wire.steps import MAX_ABANDONED

_CHANNEL_OPTIONS = [
    # The server limits requests and replies.
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # Find a restarted server within a second, at a new address too. gRPC would take minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # A node that vanishes closes no connection.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # A connection that is shared with another channel would stay open across a fork.
    ("grpc.use_local_subchannel_pool", 1),
]
_MAX_IDLE_LINKS = 8
"""Each takes one of the server's `max_streams`, which all clients share."""
_RANDOM = random.SystemRandom()

L = TypeVar("L", bound=Link)


class Flight:
    """A bound call that has been sent."""

    __slots__ = ("arguments", "bound", "deadline", "fence", "timeout")

    def __init__(self, bound: Any, arguments: dict[str, Any]) -> None:
        self.bound = bound
        self.arguments = arguments
        self.timeout = timeout = None if arguments["timeout"] == inf else arguments["timeout"]
        self.deadline = None if timeout is None else time.monotonic() + timeout
        self.fence: int = next(bound.link.fences) if bound.is_write else 0


class Transport(Generic[L]):
    """Opens its channel on first use, as an asyncio channel belongs to the loop that runs then."""

    _grpc: Any
    """`grpc` or `grpc.aio`."""

    def __init__(
        self,
        address: str,
        timeout: float | None,
        lane: object,
        retries: int,
        access: Access,
        tensors: Tensors,
    ) -> None:
        self.timeout = timeout
        self.tensors = tensors
        self._address = address
        self._lanes = lanes_for(lane, address, access)
        self.retries = retries
        self._access = access
        self._channel: Any = None
        self._methods: dict[str, Any] = {}
        self.is_closed = False
        self._idle: list[L] = []
        self._abandoned: deque[int] = deque(maxlen=MAX_ABANDONED)
        self._calls_in_flight = 0
        self._links: WeakSet[L] = WeakSet()
        with LOCK:
            TRANSPORTS.add(self)

    def send(self, rpc: Rpc, step: pb.Step | None = None) -> Any:
        raise NotImplementedError

    def start(self, candidates: Iterable[Any], arguments: dict[str, Any]) -> Flight | None:
        """Sends a bound call, if one of the candidates' links is idle. `finish` must follow."""
        if (bound := self._take(candidates)) is None:
            return None
        link = bound.link
        flight = Flight(bound, arguments)
        try:
            bound.write(arguments, flight.fence, flight.timeout)
            if not link.is_open():  # Nothing has been sent, so even a write can go on a new link.
                link.close()
                return None
            link.send_bound(bound.end, flight.timeout)
        except BaseException as error:
            self.abandon(flight)
            with link_errors():
                raise error
        return flight

    def _take(self, candidates: Iterable[Any]) -> Any:
        """The first bound call whose link is idle, which it then no longer is."""
        with LOCK:
            for bound in candidates:
                link = bound.link
                # Only a message can name the writes that got no reply.
                if (
                    link in self._idle
                    and link.bindings[bound.number] is bound
                    and not (bound.is_write and self._abandoned)
                ):
                    self._idle.remove(link)
                    return bound
        return None

    def _land(self, flight: Flight, reply: Any) -> Any:
        """The result, or None if the call must go the general way. No reply means shared memory."""
        bound = flight.bound
        try:
            if reply is None:
                return bound.read(flight.arguments)
            if reply[0] == wire.TAG:
                # This costs nothing if it was received there.
                bound.memory[wire.REPLY_MESSAGE_AT : wire.REPLY_MESSAGE_AT + len(reply)] = reply
                return bound.read(flight.arguments)
            bound.link.bindings[bound.number] = None
            bound.take_back(flight.arguments)
            bound.link.forget_steps()
            outcome = pb.RunStepsResponse.FromString(bytes(reply))
        finally:
            with LOCK:
                self._keep(bound.link)
        if outcome.HasField("failure"):
            raise from_failure(outcome.failure)
        return None

    def abandon(self, flight: Flight) -> None:
        link = flight.bound.link
        link.close()  # Its reply may still come, and would pass for the next call's.
        if flight.fence and link.pid == os.getpid():  # A child must not cancel its parent's write.
            with LOCK:
                self._abandoned.append(flight.fence)

    def close_idle_channel(self) -> bool:
        """Called before a fork, under `LOCK`. Returns whether the channel is now closed."""
        if not self._lanes:  # gRPC can crash a child that inherits a stream. Steps get new ones.
            close_all(self._idle)
        return self._channel is None

    def disown(self) -> object:
        """In a forked child, forgets the parent's connections. Returns what must not be freed."""
        links = list(self._links)
        for link in links:
            link.disown()
        self._idle.clear()
        self._links.clear()
        return links, self._methods, self._take_channel()

    def _take_channel(self) -> Any:
        channel, self._channel, self._methods = self._channel, None, {}
        return channel

    def _open_channel(self) -> Any:
        before_opening_channel()
        options = [*_CHANNEL_OPTIONS, *self._access.channel_options]
        if is_local(self._address):
            options.append(("grpc.enable_http_proxy", 0))
        if self._access.credentials is None:
            return self._grpc.insecure_channel(self._address, options)
        return self._grpc.secure_channel(self._address, self._access.credentials, options)

    def _start(
        self, name: str, *request: object, timeout: float | None = None, deserializer: Any = None
    ) -> Any:
        """`deserializer` is for a stream's replies."""
        with LOCK:
            if self.is_closed:
                raise MqaError("the client is closed")
            if self._channel is None:
                self._channel = self._open_channel()
            path = f"/{SERVICE}/{name}"
            if name == "RunSteps":
                method = self._channel.stream_stream(path, response_deserializer=deserializer)
            elif (method := self._methods.get(name)) is None:
                method = self._methods[name] = self._channel.unary_unary(path)
        return method(*request, timeout=timeout, metadata=self._access.metadata())

    def _unary(self, rpc: Rpc) -> Any:
        """Starts a call. `unary_reply` reads its bytes."""
        codec = AttachmentCodec() if _is_kernel(rpc) else TensorCodec()
        data = b"".join(parts(rpc.request, rpc.request, rpc, codec))
        return self._start(_method(rpc), data, timeout=rpc.timeout)

    def _needs_link(self, rpc: Rpc, step: pb.Step | None) -> bool:
        return step is not None or (self._lanes is not None and _is_kernel(rpc))

    def _gains_from_link(self, rpc: Rpc) -> bool:
        """A transfer with a lane, or any large call. It can be unary if no link takes it."""
        return rpc.tensors is not None and (self._lanes is not None or is_large(rpc))

    @contextmanager
    def _opening(self, is_needed: bool) -> Iterator[None]:
        """Around opening a link. A call that can do without one survives the server's refusal."""
        try:
            yield
        except grpc.RpcError as error:
            if is_needed or error.code().name not in ("RESOURCE_EXHAUSTED", "INVALID_ARGUMENT"):
                raise
        except Unavailable as error:
            # A port that stays silent is an error, as every request would wait for it again.
            if is_needed or not isinstance(error.__cause__, ConnectionError):
                raise

    def _if_it_takes_large(self, link: L) -> L | None:
        if link.takes_large:
            return link
        with LOCK:
            self._keep(link)
        return None

    def _track(self, link: L) -> L:
        with LOCK:
            self._links.add(link)
        return link

    def _idle_link(self) -> L | None:
        with LOCK:
            while self._idle:
                if (link := self._idle.pop()).is_open():
                    return link
                link.close()
        return None

    @contextmanager
    def _using(self, link: L) -> Iterator[None]:
        with closing_on_error(link):
            yield
        with LOCK:
            self._keep(link)

    def _keep(self, link: L) -> None:
        if self.is_closed or link.is_one_off or len(self._idle) >= _MAX_IDLE_LINKS:
            link.close()
        else:
            self._idle.append(link)

    @contextmanager
    def _fenced(self, rpc: Rpc) -> Iterator[None]:
        """Lists in each write the earlier ones that got no reply, so they cannot land after it."""
        request: Any = rpc.request
        if not is_write(rpc):
            yield
            return
        with LOCK:
            abandoned, pid = list(self._abandoned), os.getpid()
        request.fence.id = number = _RANDOM.getrandbits(63) + 1
        request.fence.abandoned[:] = abandoned
        try:
            yield
        except BaseException as error:
            if not _was_answered(error) and pid == os.getpid():
                with LOCK:
                    self._abandoned.append(number)
            raise
        with LOCK:
            for reported in set(abandoned).intersection(self._abandoned):
                self._abandoned.remove(reported)

    def _detach(self) -> Any:
        """Refuses further calls. Returns the channel to close, if there is one."""
        with LOCK:
            self.is_closed = True
            close_all(self._idle)
            return self._take_channel()


def unary_reply(rpc: Rpc, data: bytes) -> Any:
    kind = getattr(pb, f"{_method(rpc)}Response")
    reply, codec = decode(kind, data) if _is_kernel(rpc) else (kind.FromString(data), TensorCodec())
    return reply if rpc.tensors is None else with_tensors(reply, codec, rpc.into)


def is_large(rpc: Rpc) -> bool:
    """Whether gRPC should carry it in chunks, which only a stream can."""
    size = sum([array.nbytes for array in (rpc.tensors or {}).values()])
    return max(size, 0 if rpc.into is None else len(rpc.into)) > LARGE_BYTES


def _is_kernel(rpc: Rpc) -> bool:
    return hasattr(rpc.request, "attachment")


def _method(rpc: Rpc) -> str:
    return rpc.request.DESCRIPTOR.name.removesuffix("Request")


def _was_answered(error: BaseException) -> bool:
    """Whether the server has answered, so that the call is over."""
    if isinstance(error, grpc.RpcError):
        return error.code().name not in ("DEADLINE_EXCEEDED", "UNAVAILABLE", "CANCELLED", "UNKNOWN")
    return isinstance(error, MqaError) and not isinstance(error, DeadlineExceeded | Unavailable)
