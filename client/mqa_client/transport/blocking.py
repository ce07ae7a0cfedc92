"""The transport of `Client`."""

import os
import select
import socket
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar
from weakref import finalize

import grpc

from mqa_client.calling import Rpc, typed_errors
from mqa_client.errors import Unavailable
from mqa_client.transport.base import Flight, Transport, is_large, unary_reply
from mqa_client.transport.forks import LOCK
from mqa_client.transport.links import (
    Link,
    close_all,
    closing_on_error,
    link_errors,
    raise_if_failed,
)
from mqa_client.transport.overlap import send_overlapped
from mqa_client.transport.retries import Retries, deadline_after
from mqa_client.transport.streams import Stream
from mqa_client.wire import bound as wire
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.buffers import Buffer
from mqa_client.wire.codecs import attachment_head
from mqa_client.wire.steps import (
    SPIN_SECONDS,
    LaneMemory,
    frame_size,
    hang_up,
    receive,
    receive_into,
    receive_message,
    send_frame,
)

_BELL_SECONDS = 0.05


class _Lane(Link):
    _latest: ClassVar[int] = 0
    """The lane that began to wait last. Only that one polls: two would fight for the GIL."""

    def __init__(self, memory: LaneMemory | None, peer: socket.socket) -> None:
        super().__init__(memory)
        self._socket = peer
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)

    def send(self, request: list[Buffer], deadline: float | None) -> None:
        self._limit(deadline)
        send_frame(self._socket, request, deadline)

    def send_bound(self, end: int, timeout: float | None) -> None:
        if (words := self._words) is None:
            self._socket.settimeout(timeout)
            self._socket.sendall(self.bound_memory[wire.REQUEST_AT : end])
            return
        words[wire.CLIENT_ASLEEP] = 0
        self._publish(words)
        self._readable.poll(0)  # A system call orders that store before this load.
        if words[wire.SERVER_ASLEEP]:
            self._socket.sendall(wire.BELL)

    def receive(self, deadline: float | None, is_bound: bool = False) -> Any:
        """The next frame, or None once shared memory holds a bound call's results.

        Waking a sleeping CPU takes longer than most kernels, so it polls for a while first.
        """
        words, poll = self._words if is_bound else None, self._readable.poll
        until, _Lane._latest = time.perf_counter() + SPIN_SECONDS, id(self)
        while True:
            is_done = words is not None and words[wire.DONE] == self._sequence
            is_readable = poll(0)  # This also orders that load before those of the results.
            if is_done:
                return None
            if not is_readable and _Lane._latest == id(self) and time.perf_counter() < until:
                os.sched_yield()  # The server may be waiting for this very CPU.
            elif not is_readable and words is not None and not words[wire.CLIENT_ASLEEP]:
                words[wire.CLIENT_ASLEEP] = 1
                poll(0)
            elif words is None or words[wire.DONE] != self._sequence:  # A drain closes it after.
                self._limit(deadline)
                if size := frame_size(self._socket):  # An empty frame only wakes us.
                    return self._bound_reply(size) if is_bound else self._response(size, deadline)

    def _response(self, size: int, deadline: float | None) -> Buffer:
        """An attachment that fills `Rpc.into` is received there, and left out."""
        peer, into = self._socket, self._into
        if into is None or self._memory is not None:
            return receive_message(peer, size, deadline)
        head = attachment_head(len(into))
        start = receive(peer, min(size, len(head)))
        if start != head:
            return start + receive(peer, size - len(start))
        receive_into(peer, into.data, deadline)
        return receive(peer, size - len(head) - len(into))

    def _bound_reply(self, size: int) -> Buffer:
        start = wire.REPLY_MESSAGE_AT
        if self._words is not None or start + size > wire.MEMORY_BYTES:
            return receive(self._socket, size)
        receive_into(self._socket, reply := self.bound_memory[start : start + size])
        return reply

    def _limit(self, deadline: float | None) -> None:
        self._socket.settimeout(
            None if deadline is None else max(deadline - time.monotonic(), 1e-9)
        )

    def is_open(self) -> bool:
        """Between calls, only a late bell or the end of the connection can arrive."""
        try:
            while self._readable.poll(0):
                self._socket.settimeout(_BELL_SECONDS)
                if frame_size(self._socket):
                    return False
        except OSError:
            return False
        return True

    def _close(self) -> None:
        self._socket.close()

    disown = _close

    def hang_up(self) -> None:
        """Ends the call that has the lane. Closing the socket would not wake a waiting thread."""
        hang_up(self._socket)


class BlockingTransport(Transport[Stream | _Lane]):
    _grpc = grpc

    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        # A stream's threads would outlive a client that is dropped without being closed.
        finalize(self, close_all, self._idle)

    def send(self, rpc: Rpc, step: pb.Step | None = None, retries: Retries | None = None) -> Any:
        retries = retries or Retries(rpc, self.retries)
        with self._in_flight():
            while True:
                try:
                    return self._send_once(retries.rpc, step)
                except (grpc.RpcError, Unavailable) as error:
                    self._pause(retries, error)

    def submit(self, rpc: Rpc, step: pb.Step) -> Generator[None, None, Any]:
        """Like `send`, but yields before any wait for the reply, and keeps its link meanwhile."""
        rpc = rpc._replace(tensors={name: x.copy() for name, x in (rpc.tensors or {}).items()})
        try:
            with self._fenced(rpc):
                with self._in_flight():
                    link = self._link_for(rpc, step)
                assert link is not None
                with self._using(link), link_errors():
                    link.send(link.pack(rpc, step), deadline_after(rpc.timeout))
                    yield
                    outcome = link.unpack(link.receive(deadline_after(rpc.timeout)))
                return raise_if_failed(outcome)
        except (grpc.RpcError, Unavailable) as error:
            yield
            self._pause(retries := Retries(rpc, self.retries), error)
        return self.send(rpc, step, retries)

    def send_all(self, rpcs: Iterator[Rpc], send: Callable[[Rpc], object]) -> None:
        if self._lanes is not None:
            send_overlapped(rpcs, send)
        else:
            for rpc in rpcs:
                send(rpc)

    def _pause(self, retries: Retries, error: grpc.RpcError | Unavailable) -> None:
        if self.is_closed:
            raise error
        time.sleep(retries.pause_after(error))

    @contextmanager
    def _in_flight(self) -> Iterator[None]:
        with LOCK:
            self._calls_in_flight += 1
        try:
            yield
        finally:
            with LOCK:
                self._calls_in_flight -= 1

    def advance(self, earlier: list[Any], step: pb.Step, timeout: float | None) -> Any:
        """Moves one of these bound calls to `step`. None if the call must go the general way."""
        if (bound := self._take(earlier)) is None:
            return None
        link, deadline = bound.link, deadline_after(timeout)
        with suppress(Unavailable), self._using(link), typed_errors(), link_errors():
            link.send(link.pack_advance(bound, step, timeout), deadline)
            return link.unpack_advance(bound, link.receive(deadline))

    def finish(self, flight: Flight) -> Any:
        try:
            reply = flight.bound.link.receive(flight.deadline, True)
        except BaseException as error:
            self.abandon(flight)
            flight.bound.take_back(flight.arguments)
            with typed_errors(), link_errors():
                raise error
        return self._land(flight, reply)

    def close_idle_channel(self) -> bool:
        if super().close_idle_channel() or self._calls_in_flight:
            return self._channel is None
        # A stream that is still open has a call that is bound or submitted.
        if self._lanes or not any(link.is_open() for link in self._links):
            self._take_channel().close()
        return self._channel is None

    def _send_once(self, rpc: Rpc, step: pb.Step | None = None) -> Any:
        with self._fenced(rpc):
            if (link := self._link_for(rpc, step)) is None:
                return unary_reply(rpc, self._unary(rpc))
            with self._using(link), link_errors():
                link.send(link.pack(rpc, step), deadline := deadline_after(rpc.timeout))
                outcome = link.unpack(link.receive(deadline))
            return raise_if_failed(outcome)

    def close(self) -> None:
        if (channel := self._detach()) is not None:
            channel.close()
        with LOCK:
            for link in self._links:
                if isinstance(link, _Lane):
                    link.hang_up()

    def _link_for(self, rpc: Rpc, step: pb.Step | None) -> Stream | _Lane | None:
        """None for a call that is to be unary."""
        if not ((is_needed := self._needs_link(rpc, step)) or self._gains_from_link(rpc)):
            return None
        if (link := self._idle_link()) is None:
            with self._opening(is_needed):
                link = self._track(self._new_link(rpc.timeout))
            if link is None:
                return None
            link.is_one_off = not is_needed and self._lanes is None
        if isinstance(link, Stream) and not link.takes_large and is_large(rpc):
            with closing_on_error(link):
                link.read_headers(deadline_after(rpc.timeout))
        return link if is_needed else self._if_it_takes_large(link)

    def _new_link(self, timeout: float | None) -> Stream | _Lane:
        if (lanes := self._lanes) is None:
            return Stream(partial(self._start, "RunSteps"))
        with lanes.asking():
            offer = self._send_once(Rpc(lanes.request, timeout))
        with link_errors():
            lane = _Lane(*lanes.enter(offer, timeout))
        lane.takes_large = offer.large_messages
        return lane
