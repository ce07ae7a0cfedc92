"""The server's Prometheus metrics. No label holds a caller's text."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

# 10 µs to 50 s
_SECONDS = [round(step * 10.0**power, 6) for power in range(-5, 2) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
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
            "The SplitKV that calls used.",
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
        self.cache_limit_bytes = Gauge(
            "mqa_cache_limit_bytes", "Memory that caches may take.", registry=registry
        )
        self.compiles = Counter(
            "mqa_kernel_compiles",
            "Kernel variants compiled, or loaded from disk.",
            registry=registry,
        )
        self.nan_scores = Counter(
            "mqa_nan_scores", "NaN logits that Select passed over.", registry=registry
        )
