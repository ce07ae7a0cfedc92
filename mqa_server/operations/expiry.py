"""Frees the caches whose idle time has run out."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from mqa_kernels.conformance.results import DeviceLost
from mqa_server.caches.registry import Cache
from mqa_server.engine.job import Caller, Stopwatch
from mqa_server.operations.lifecycle import free
from mqa_server.operations.pipeline import Pipeline
from mqa_server.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 0.25


@contextmanager
def freeing_idle_caches(pipeline: Pipeline, metrics: Metrics) -> Iterator[None]:
    closed = threading.Event()
    for usage in [cache.usage for cache in pipeline.server.registry.all()]:
        usage.last_call = monotonic()  # No call could reach it while the server warmed up.

    def watch() -> None:
        while not closed.wait(_PERIOD_SECONDS):
            try:
                _free_expired(pipeline, metrics)
            except DeviceLost:
                return

    threading.Thread(target=watch, name="mqa-idle-caches", daemon=True).start()
    try:
        yield
    finally:
        closed.set()


def _free_expired(pipeline: Pipeline, metrics: Metrics) -> None:
    # A bound call counts as use only once it has the device. The queue is in order of arrival, so
    # all that came before this moment have had the device by the time that we get it.
    moment = monotonic()

    def expired() -> list[Cache]:
        return [x for x in pipeline.server.registry.all() if x.usage.has_expired_by(moment)]

    if not expired():
        return
    with pipeline.engine.hold(Caller(Stopwatch()), may_queue=True):
        # Only their handles are kept, or `free` could not return their memory to the driver.
        for handle, seconds in [(x.handle, x.usage.idle_seconds) for x in expired()]:
            log.warning("cache expired", extra={"cache": handle.name, "idle_seconds": seconds})
            metrics.expired_caches.inc()
            free(pipeline.server, handle)
