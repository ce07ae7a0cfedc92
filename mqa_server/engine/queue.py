"""The queue for the device: one call holds it at a time, in order of arrival.

A call runs on the thread that received it, because waking another costs more than most kernels.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from mqa_kernels.conformance.results import DeviceLost
from mqa_server.errors import Stopping, check_limit

log = logging.getLogger(__name__)


class _Waiter(NamedTuple):
    gate: threading.Lock
    request_bytes: int


class DeviceQueue:
    def __init__(self, max_queue: int, max_queue_bytes: int) -> None:
        self._max_queue = max_queue
        self._max_queue_bytes = max_queue_bytes
        self._lock = threading.Lock()
        self._waiting: deque[_Waiter] = deque()
        self._busy_since: float | None = None
        self._stopped = False
        self.launched: dict[object, float] = {}
        """When each graph was launched that is still running, though it has left the queue."""
        self.failure: str | None = None
        """Why the device takes no more work. Only a new process can use it again."""

    @property
    def depth(self) -> int:
        return len(self._waiting)

    @property
    def busy_seconds(self) -> float:
        """How long the device has been held without a pause."""
        now = time.monotonic()
        return now - min([self._busy_since or now, *self.launched.values()])

    @contextmanager
    def hold(
        self, admit: Callable[[], None], request_bytes: int, *, may_queue: bool = False
    ) -> Iterator[Callable[[], None]]:
        """Waits for the device, then calls `admit`, which raises to drop the call.

        With `may_queue`, a full queue does not refuse it. Yields a function to call between the
        chunks of long work, which lets all waiting calls go first.
        """

        def pause() -> None:
            self.release()
            self.acquire(request_bytes, is_new=False)
            admit()

        self.acquire(request_bytes, is_new=not may_queue)
        try:
            admit()
            yield pause
        finally:
            self.release()

    def fail(self, reason: str) -> None:
        """Refuses the waiting calls, and all later ones."""
        with self._lock:
            if self.failure is not None:
                return
            self.failure = reason
            while self._waiting:
                self._waiting.popleft().gate.release()
        log.error("the device has failed", extra={"error": reason})

    def check_alive(self) -> None:
        if self.failure is not None:
            raise DeviceLost(f"the device has failed, and the server must restart: {self.failure}")

    def stop(self, seconds: float) -> None:
        """Refuses new calls, and waits this long for the others."""
        self._stopped = True
        patience = threading.Timer(seconds, self.fail, ["a call has outlasted the drain"])
        patience.start()
        with suppress(DeviceLost):
            self.acquire(0, is_new=False)
            self.release()
        patience.cancel()

    def acquire(self, request_bytes: int, *, is_new: bool) -> bool:
        """Returns whether it had to wait."""
        with self._lock:
            self.check_alive()
            if is_new and self._stopped:
                raise Stopping("the server is stopping")
            if self._busy_since is None:
                self._busy_since = time.monotonic()
                return False
            if is_new and self._waiting:
                self._check_room(request_bytes)
            gate = threading.Lock()
            gate.acquire()
            self._waiting.append(_Waiter(gate, request_bytes))
        gate.acquire()
        self.check_alive()
        return True

    def _check_room(self, request_bytes: int) -> None:
        count = len(self._waiting) + 1
        check_limit("the number of waiting calls", count, "max_queue", self._max_queue)
        size = request_bytes + sum(waiter.request_bytes for waiter in self._waiting)
        check_limit("the size of the waiting calls", size, "max_queue_bytes", self._max_queue_bytes)

    def release(self) -> None:
        with self._lock:
            self._busy_since = time.monotonic() if self._waiting else None
            if self._waiting:
                self._waiting.popleft().gate.release()
