"""The server's Prometheus metrics. Of a caller's text, labels hold only the names of caches."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import product
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.registry import Collector

from mqa_client.wire import OPERATIONS
from mqa_kernels import compile_count
from mqa_kernels.conformance.families import LABELS
from mqa_server.caches.registry import Cache

# 10 µs to 50 s
_SECONDS = [round(step * 10.0**power, 6) for power in range(-5, 2) for step in (1, 2, 5)]
_ALERTED_STATUSES = ("OK", "INTERNAL", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "UNAUTHENTICATED")
_CACHE = ("cache", "kind")


class _BeforeScrape(Collector):
    def __init__(self, update: Callable[[], None]) -> None:
        self._update = update

    def collect(self) -> list[Any]:
        self._update()
        return []


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._later: deque[tuple[str, Any, int, Mapping[str, float]]] = deque()
        self._list_caches: Callable[[], Iterable[Cache]] = list
        self._shows_names = False
        self._shown_caches: set[tuple[str, str]] = set()
        self._scraping = threading.Lock()
        for update in (self.catch_up, self._show_caches):
            registry.register(_BeforeScrape(update))  # First, so that the others see its effect.
        self.requests = Counter(
            "mqa_requests", "Calls answered.", ["operation", "status"], registry=registry
        )
        self.request_seconds = Histogram(
            "mqa_request_duration_seconds",
            "Time from a request to its reply, for calls that succeeded.",
            ["operation"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.stage_seconds = Histogram(
            "mqa_stage_duration_seconds",
            "Time in each stage: validate, queue, copy_in, kernel, copy_out.",
            ["operation", "stage"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.split_kv = Histogram(
            "mqa_split_kv",
            "The SplitKV that replies reported.",
            ["operation"],
            buckets=[2**power for power in range(13)],
            registry=registry,
        )
        self.queue_depth = Gauge(
            "mqa_queue_depth", "Calls waiting for the device.", registry=registry
        )
        self.cache_bytes = Gauge(
            "mqa_cache_bytes", "Memory that caches take.", ["kind"], registry=registry
        )
        self.cache_size_bytes = Gauge(
            "mqa_cache_size_bytes", "Memory that one cache takes.", _CACHE, registry=registry
        )
        self.cache_last_used = Gauge(
            "mqa_cache_last_used_timestamp_seconds",
            "The Unix time of the last call that used a cache.",
            _CACHE,
            registry=registry,
        )
        self.expired_caches = Counter(
            "mqa_expired_caches", "Caches freed because their idle time ran out.", registry=registry
        )
        self.cache_limit_bytes = Gauge(
            "mqa_cache_limit_bytes", "Memory that caches may take.", registry=registry
        )
        self.compiles = Counter(
            "mqa_kernel_compiles",
            "Kernel variants compiled, or loaded from disk.",
            registry=registry,
        )
        self.nan_scores = Counter(
            "mqa_nan_scores", "NaN logits that a selection passed over.", registry=registry
        )
        self.graph_replays = Counter(
            "mqa_graph_replays", "Calls that ran as a captured graph.", registry=registry
        )
        self.graph_replay_enabled = Gauge(
            "mqa_graph_replay_enabled", "1 if small calls run as graphs.", registry=registry
        )
        self.graph_check_failures = Counter(
            "mqa_graph_check_failures",
            "Checks that graph replay failed. Each turns graphs off, for the server or a lane.",
            registry=registry,
        )
        self.unread_appends = Counter(
            "mqa_unread_appends",
            "Tokens appended to slots that no row of their call reads.",
            registry=registry,
        )
        self.streams = Gauge("mqa_streams", "Open streams and lanes.", registry=registry)
        self.backend_checks = Counter(
            "mqa_backend_checks",
            "Kernel variants that a back end was checked for.",
            ["backend", "family"],
            registry=registry,
        )
        self.backend_exclusions = Counter(
            "mqa_backend_exclusions",
            "Kernel variants that a back end failed its check for, and does not serve.",
            ["backend", "family"],
            registry=registry,
        )
        self.ready = Gauge(
            "mqa_ready", "1 if warm, not draining, and the device works.", registry=registry
        )
        self.device_healthy = Gauge(
            "mqa_device_healthy", "0 after a sticky error or a hung call.", registry=registry
        )
        self.device_busy_seconds = Gauge(
            "mqa_device_busy_seconds",
            "How long the current call has held the device without a pause.",
            registry=registry,
        )
        self.device_memory_bytes = Gauge(
            "mqa_device_memory_bytes",
            "Device memory that the server holds: caches, scratch and graphs.",
            registry=registry,
        )
        self.device_memory_limit_bytes = Gauge(
            "mqa_device_memory_limit_bytes", "The device's memory.", registry=registry
        )
        # Counters start at 0, or an alert on an increase would miss the first.
        for labels in product(OPERATIONS, _ALERTED_STATUSES):
            self.requests.labels(*labels)
        self._compiles_seen = compile_count()
        # Cached, because `labels()` takes longer than recording the value.
        self._labelled = cache(lambda metric, *labels: metric.labels(*labels))

    def declare_backends(self, backends: Iterable[str]) -> None:
        for labels in product(backends, LABELS):
            self.backend_checks.labels(*labels)
            self.backend_exclusions.labels(*labels)

    def watch_caches(self, list_caches: Callable[[], Iterable[Cache]], shows_names: bool) -> None:
        """Without `shows_names`, a cache goes by its epoch."""
        self._list_caches, self._shows_names = list_caches, shows_names

    def _show_caches(self) -> None:
        """A cache that is gone loses its series."""
        with self._scraping:
            caches = {
                (x.handle.name if self._shows_names else str(x.handle.epoch), x.spec.kind): x
                for x in self._list_caches()
            }
            for labels in self._shown_caches - caches.keys():
                self.cache_size_bytes.remove(*labels)
                self.cache_last_used.remove(*labels)
            for labels, x in caches.items():
                self.cache_size_bytes.labels(*labels).set(x.pool.nbytes)
                self.cache_last_used.labels(*labels).set(x.usage.last_used)
            self._shown_caches = set(caches)

    def observe_success(self, operation: str, seconds: float) -> None:
        self._labelled(self.requests, operation, "OK").inc()
        self._labelled(self.request_seconds, operation).observe(seconds)

    def observe_failure(self, operation: str, status: str) -> None:
        self._labelled(self.requests, operation, status).inc()

    def observe_results(
        self, operation: str, results: Mapping[str, Any], stages: Mapping[str, float]
    ) -> None:
        for stage, seconds in stages.items():
            self._labelled(self.stage_seconds, operation, stage).observe(seconds)
        if "execution" in results:
            self._labelled(self.split_kv, operation).observe(results["execution"].split_kv)
        if nan_count := results.get("nan_count"):
            self.nan_scores.inc(nan_count)

    def observe_later(
        self, operation: str, execution: Any, nan_count: int, stages: Mapping[str, float]
    ) -> None:
        """For a bound call's replay, whose client may be about to send the next."""
        self._later.append((operation, execution, nan_count, stages))

    def catch_up(self) -> None:
        """Called while the GPU is busy, and before each scrape."""
        while self._later:
            try:
                operation, execution, nan_count, stages = self._later.popleft()
            except IndexError:  # Another thread has taken it.
                return
            self.graph_replays.inc()
            self.observe_success(operation, sum(stages.values()))
            self.observe_results(
                operation, {"execution": execution, "nan_count": nan_count}, stages
            )

    def observe_compiles(self) -> None:
        if (count := compile_count()) > self._compiles_seen:
            self.compiles.inc(count - self._compiles_seen)
            self._compiles_seen = count
