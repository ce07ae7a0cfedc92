"""Who has the device: one call at a time, in order of arrival, behind a bounded queue.

A call runs on the thread that received it, because waking another costs more than most kernels.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mqa_client.wire.carriers import Carrier
from mqa_server.errors import Stopping, check_limit


class Stopwatch:
    """Times the stages of one call, each from the end of the one before."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._started = self._last = time.perf_counter()

    def lap(self, stage: str) -> None:
        now = time.perf_counter()
        self.seconds[stage] = self.seconds.get(stage, 0.0) + now - self._last
        self._last = now

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started


class Caller(NamedTuple):
    stopwatch: Stopwatch
    check_present: Callable[[], None]
    """Raises if the caller has cancelled, or its deadline has passed."""
    carrier: Carrier = Carrier()
    """How the call's tensors came, and how its results go back."""


class Worker:
    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._lock = threading.Lock()
        self._waiting: deque[threading.Lock] = deque()
        self._busy = False
        self._stopped = False

    @property
    def queue_depth(self) -> int:
        return len(self._waiting)

    @contextmanager
    def turn(
        self, admit: Callable[[], None], *, may_queue: bool = False
    ) -> Iterator[Callable[[], None]]:
        """Waits for the device, then calls `admit`, which raises to drop the call.

        With `may_queue`, a full queue does not refuse it. Yields a function to call between the
        pieces of long work, which lets all who wait go first.
        """

        def pause() -> None:
            if self._waiting:
                self._release()
                self._acquire(is_new=False)
            admit()

        self._acquire(is_new=not may_queue)
        try:
            admit()
            yield pause
        finally:
            self._release()

    def stop(self) -> None:
        """Refuses new calls, and waits for the others."""
        self._stopped = True
        self._acquire(is_new=False)
        self._release()

    def _acquire(self, *, is_new: bool) -> None:
        with self._lock:
            if is_new and self._stopped:
                raise Stopping("the server is stopping")
            if not self._busy:
                self._busy = True
                return
            if is_new:
                waiting = len(self._waiting) + 1
                check_limit("the number of waiting calls", waiting, "max_queue", self._max_queue)
            gate = threading.Lock()
            gate.acquire()
            self._waiting.append(gate)
        gate.acquire()

    def _release(self) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().release()
            else:
                self._busy = False
