"""The blocking client's link over gRPC."""

import queue
import threading
import time
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any
from weakref import finalize

from mqa_client.errors import DeadlineExceeded, Unavailable
from mqa_client.transport.forks import LOCK
from mqa_client.transport.links import Link
from mqa_client.wire import LARGE_MESSAGES, chunks
from mqa_client.wire import bound as wire
from mqa_client.wire.buffers import Buffer


class Stream(Link):
    def __init__(self, run_steps: Callable[..., Any]) -> None:
        super().__init__()
        self._pump = pump = _Pump(run_steps)
        self._assembler = chunks.Assembler()
        # This also ends a stream that an interrupt has left neither in use nor idle.
        finalize(self, pump.closing.put, None)
        threading.Thread(target=pump.run, name="mqa-stream", daemon=True).start()

    def read_headers(self, deadline: float | None) -> None:
        """Sets `takes_large`. A stream that was refused has none, and its first read says why."""
        if self._pump.headers is None:
            self._pump.replies.put(self._next(deadline))
        self.takes_large = LARGE_MESSAGES in (self._pump.headers or ())

    def send(self, request: list[Buffer], deadline: float | None) -> None:
        self._pump.requests.put(chunks.messages(request, may_chunk=self.takes_large))

    def send_bound(self, end: int, timeout: float | None) -> None:
        self._pump.requests.put([bytes(self.bound_memory[wire.REQUEST_MESSAGE_AT : end])])

    def receive(self, deadline: float | None, is_bound: bool = False) -> Any:
        while True:
            if isinstance(data := self._next(deadline), Exception):
                raise data
            if data is not None and (reply := self._assembler.add(data)) is not None:
                return reply

    def _next(self, deadline: float | None) -> bytes | Exception | None:
        left = None if deadline is None else max(deadline - time.monotonic(), 0)
        try:
            return self._pump.replies.get(timeout=left)
        except queue.Empty:
            raise DeadlineExceeded("no reply came in time") from None

    def is_open(self) -> bool:
        return self._pump.is_open

    def _close(self) -> None:
        self._pump.closing.put(None)
        self._pump.is_open = False


class _Pump:
    """Connects a gRPC stream to queues, so that the caller's thread never enters gRPC.

    Ctrl-C in gRPC's own Python can leave a lock held, for which all streams then wait forever.
    """

    def __init__(self, run_steps: Callable[..., Any]) -> None:
        self._run_steps = run_steps
        self.requests: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self.replies: queue.SimpleQueue[bytes | Exception | None] = queue.SimpleQueue()
        """None once the headers have come, then the messages, and last why the stream ended."""
        self.closing: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.headers: dict[str, str] | None = None
        self.is_open = True

    def run(self) -> None:
        requests = chain.from_iterable(iter(self.requests.get, None))
        try:
            with LOCK:  # The channel must not close, nor the process fork, half-way.
                self._call = self._run_steps(requests, deserializer=self._deliver)
        except Exception as error:
            return self._end(error)
        del self._run_steps  # It would keep a client alive that has been dropped.
        threading.Thread(target=self._read, name="mqa-stream-reader", daemon=True).start()
        self.closing.get()
        self._call.cancel()
        return self.requests.put(None)

    def _deliver(self, message: bytes) -> bool:
        """On gRPC's own thread. Going by the reader's would cost each call another wake-up."""
        self.replies.put(message)
        return True

    def _read(self) -> None:
        try:
            self.headers = dict(self._call.initial_metadata() or ())
            self.replies.put(None)
            for _ in self._call:
                pass
            self._end(Unavailable("the server ended the stream"))
        except Exception as error:
            self._end(error)

    def _end(self, reason: Exception) -> None:
        self.is_open = False
        self.replies.put(reason)
        self.closing.put(None)
