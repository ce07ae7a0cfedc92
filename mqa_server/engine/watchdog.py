"""Fails the device when one call holds it for too long."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mqa_server.engine.queue import DeviceQueue

_PERIOD_SECONDS = 0.1


@contextmanager
def watchdog(
    queue: DeviceQueue, hang_seconds: float, on_failure: Callable[[], None]
) -> Iterator[None]:
    """`on_failure` is called once the device has failed, for this reason or any other."""
    closed = threading.Event()

    def watch() -> None:
        while queue.failure is None:
            if closed.wait(_PERIOD_SECONDS):
                return
            if queue.busy_seconds > hang_seconds:
                queue.fail(f"a call has hung for hang_seconds, {hang_seconds:g}")
        on_failure()

    threading.Thread(target=watch, name="mqa-watchdog", daemon=True).start()
    try:
        yield
    finally:
        closed.set()
