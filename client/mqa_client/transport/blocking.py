"""The transport of `Client`."""

import queue
import select
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar
from weakref import WeakSet, finalize

import grpc

from mqa_client.calling import Rpc
from mqa_client.errors import DeadlineExceeded, Unavailable
from mqa_client.transport.base import Transport, unary_reply
from mqa_client.transport.forks import LOCK
from mqa_client.transport.links import Link, close_all, enter_lane, link_errors, raise_if_failed
from mqa_client.transport.retries import Retries
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.steps import frame, frame_size, receive, spin_until_readable

_WATCH_SECONDS = 0.05


class _Stream(Link):
    def __init__(self, run_steps: Callable[..., Any]) -> None:
        super().__init__()
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._call = run_steps(iter(self._requests.get, None))
        self._deadline: float | None = None
        self._expired = False
        # gRPC has no deadline for one message. A reader thread would cost each call a wake-up.
        threading.Thread(target=self._watch, name="mqa-deadline", daemon=True).start()

    def exchange(self, request: bytes, timeout: float | None) -> Any:
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._requests.put(request)
        try:
            return next(self._call)
        except StopIteration:
            raise Unavailable("the server ended the stream") from None
        except grpc.RpcError:
            if self._expired:
                raise DeadlineExceeded("no reply came in time") from None
            raise
        finally:
            self._deadline = None

    def is_open(self) -> bool:
        return not self._expired and not self._call.done()

    def _close(self) -> None:
        self._call.cancel()
        self._requests.put(None)

    def _watch(self) -> None:
        while not self._call.done():
            time.sleep(_WATCH_SECONDS)
            if (deadline := self._deadline) is not None and time.monotonic() > deadline:
                self._expired = True
                self.close()


class _Lane(Link):
    _open: ClassVar[WeakSet["_Lane"]] = WeakSet()

    def __init__(self, offer: pb.OpenLaneResponse) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            with link_errors():
                super().__init__(enter_lane(self._socket, offer))
        except BaseException:
            self._socket.close()
            raise
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._open.add(self)

    def exchange(self, request: bytes, timeout: float | None) -> Any:
        with link_errors():
            self._socket.settimeout(None if timeout is None else max(timeout, 1e-9))
            self._socket.sendall(frame(request))
            if len(self._open) == 1:  # Several would only fight for the GIL.
                spin_until_readable(self._readable)
            return receive(self._socket, frame_size(self._socket))

    def is_open(self) -> bool:
        return not self._readable.poll(0)

    def _close(self) -> None:
        self._open.discard(self)
        self._socket.close()

    disown = _close


class BlockingTransport(Transport[_Stream | _Lane]):
    _grpc = grpc

    def __init__(self, *settings: Any) -> None:
        self._calls_in_flight = 0
        super().__init__(*settings)
        # A stream's threads would outlive a client that is dropped without being closed.
        finalize(self, close_all, self._idle)

    def send(self, rpc: Rpc, step: pb.Step | None = None) -> Any:
        retries = Retries(rpc, self._retries)
        while True:
            with LOCK:
                self._calls_in_flight += 1
            try:
                return self._send_once(retries.rpc, step)
            except (grpc.RpcError, Unavailable) as error:
                if self._closed:
                    raise
                time.sleep(retries.pause_after(error))
            finally:
                with LOCK:
                    self._calls_in_flight -= 1

    def close_idle_channel(self) -> bool:
        if not super().close_idle_channel() and not self._calls_in_flight:
            self._take_channel().close()
        return self._channel is None

    def _send_once(self, rpc: Rpc, step: pb.Step | None = None) -> Any:
        with self._fenced(rpc):
            if not self._needs_link(rpc, step):
                return unary_reply(rpc, self._unary(rpc))
            link = self._idle_link() or self._track(self._new_link(rpc.timeout))
            with self._using(link):
                outcome = link.unpack(link.exchange(link.pack(rpc, step), rpc.timeout))
            return raise_if_failed(outcome)

    def close(self) -> None:
        if (channel := self._detach()) is not None:
            channel.close()

    def _new_link(self, timeout: float | None) -> _Stream | _Lane:
        if self._lane:
            return _Lane(self._send_once(Rpc(pb.OpenLaneRequest(), timeout)))
        return _Stream(partial(self._start, "RunSteps"))
