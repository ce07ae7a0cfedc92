"""Puts the parts together: the service, health, reflection and the metrics port."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Self

import grpc
import prometheus_client
import torch

from mqa_kernels import Device
from mqa_server.caches.limits import Limits
from mqa_server.caches.registry import Registry
from mqa_server.config import settings
from mqa_server.config.cache_file import declared_caches
from mqa_server.config.settings import Config
from mqa_server.config.tuning import TuningTable
from mqa_server.engine.backends import Backends
from mqa_server.engine.crash_record import CrashRecord
from mqa_server.engine.engine import Engine
from mqa_server.engine.job import Caller, Stopwatch
from mqa_server.engine.queue import DeviceQueue
from mqa_server.engine.selections import Selections
from mqa_server.engine.watchdog import watchdog
from mqa_server.errors import naming
from mqa_server.operations.call import Resources
from mqa_server.operations.expiry import freeing_idle_caches
from mqa_server.operations.families import FAMILIES
from mqa_server.operations.lifecycle import create_cache
from mqa_server.operations.pipeline import Pipeline
from mqa_server.telemetry.health import Health
from mqa_server.telemetry.metrics import Metrics
from mqa_server.transport.access import TokenCheck, lane_tls, tls_credentials
from mqa_server.transport.calls import Calls
from mqa_server.transport.lanes import Lanes
from mqa_server.transport.outcomes import Outcomes
from mqa_server.transport.service import Service
from mqa_server.transport.streams import Streams
from mqa_server.version import VERSION

log = logging.getLogger(__name__)

_SPARE_THREADS = 8
"""Beyond those that may wait for the device: for probes, and for refusing what does not fit."""
_LAST_CHUNK_SECONDS = 5
"""After a drain, for a call whose caller is gone to reach the end of its chunk of work."""


class Server:
    """Serves from construction until `stop`, or the end of a `with` block."""

    def __init__(self, config: Config | None = None) -> None:
        config = config or Config()
        collectors = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=collectors)
        metrics = Metrics(collectors)
        outcomes = Outcomes(metrics)
        declared = declared_caches(Path(config.config_file)) if config.config_file else ()
        credentials = tls_credentials(config)
        server = _grpc_server(config, outcomes)
        self.device = settings.find_device(config.device)
        self._queue = queue = DeviceQueue(config.max_queue, config.max_queue_bytes)

        name = f"[{config.host}]" if ":" in config.host else config.host
        with ExitStack() as running:
            record = _crash_record(config, self.device)
            running.callback(record.close)
            resources = _resources(config, self.device, metrics, record)
            engine = Engine(
                self.device, queue, resources.registry, resources.backends, record, metrics
            )
            calls = Calls(Pipeline(resources, engine, metrics), metrics)
            self._streams = streams = Streams(calls, outcomes, config.max_streams)
            health = Health(lambda: queue.failure)
            on_failure = partial(_on_device_failure, health, streams)
            running.enter_context(watchdog(queue, config.hang_seconds, on_failure))
            health.add_to(server)
            _bind_gauges(metrics, resources, queue, streams, health)
            shows_names = config.metrics_cache_names or not settings.controls_access(config)
            metrics.watch_caches(resources.registry.all, shows_names)
            with naming("metrics_port", config.metrics_port):
                exporter, _ = prometheus_client.start_http_server(config.metrics_port, config.host)
            exporter.set_app(health.with_probes(prometheus_client.make_wsgi_app(collectors)))
            running.callback(exporter.server_close)
            running.callback(exporter.shutdown)
            self.metrics_url = f"http://{name}:{exporter.server_port}/metrics"
            log.info("warming up", extra={"metrics_url": self.metrics_url})

            running.callback(engine.stop)
            running.callback(self._stop_work)
            if config.graphs and self.device.arch != "cpu":
                engine.start_graphs()
            lanes = Lanes(streams, resources.limits)
            running.callback(lanes.stop)
            _listen_for_lanes(lanes, config)
            Service(calls, streams, lanes, outcomes).add_to(server)
            for cache in declared:
                create_cache(calls.pipeline, cache, Caller(Stopwatch()))
            running.enter_context(freeing_idle_caches(calls.pipeline, metrics))

            self.lane_port = lanes.port
            self.address = f"{name}:{_listen(server, f'{name}:{config.port}', credentials)}"
            running.callback(self._drain, server, health, config.drain_seconds)
            running.callback(health.set_draining)
            health.set_ready()
            log.info("serving", extra={"address": self.address, "device": self.device.name})
            self._running = running.pop_all()

    @property
    def failure(self) -> str | None:
        """Why the device takes no more work, if it does not. The process must then restart."""
        return self._queue.failure

    def stop(self) -> None:
        """Refuses new calls, gives those under way `drain_seconds`, and closes the ports."""
        self._running.close()

    def _drain(self, server: grpc.Server, health: Health, seconds: float) -> None:
        seconds = 0 if self.failure else seconds
        stopped = server.stop(seconds)
        health.end_streams()
        self._streams.drain(seconds)
        stopped.wait()

    def _stop_work(self) -> None:
        self._queue.stop(_LAST_CHUNK_SECONDS)
        if not self.failure:  # Python aborts if it exits while a lane's thread is inside PyTorch.
            self._streams.wait_until_closed(_LAST_CHUNK_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _on_device_failure(health: Health, streams: Streams) -> None:
    health.servicer.enter_graceful_shutdown()
    streams.end_stuck_calls()


def _grpc_server(config: Config, outcomes: Outcomes) -> grpc.Server:
    threads = config.max_queue + config.max_streams + _SPARE_THREADS
    return grpc.server(
        ThreadPoolExecutor(threads, thread_name_prefix="mqa-grpc"),
        interceptors=[] if config.token_file is None else [TokenCheck(config.token_file, outcomes)],
        # The pool's own queue has no bound.
        maximum_concurrent_rpcs=2 * threads,
        options=[
            ("grpc.max_receive_message_length", config.max_request_bytes),
            # Otherwise a second server could share the port, with other caches behind it.
            ("grpc.so_reuseport", 0),
            # Frees the streams of clients that vanish, and lets clients look for us likewise.
            ("grpc.keepalive_time_ms", 60_000),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
        ],
    )


def _listen(server: grpc.Server, address: str, credentials: grpc.ServerCredentials | None) -> int:
    if credentials is None:
        port = server.add_insecure_port(address)
    else:
        port = server.add_secure_port(address, credentials)
    server.start()
    return port


def _listen_for_lanes(lanes: Lanes, config: Config) -> None:
    if config.lane_dir is not None:
        with naming("lane_dir", config.lane_dir):
            lanes.listen_in(Path(config.lane_dir))
    if config.lane_port is not None:
        with naming("lane_port", config.lane_port):
            lanes.listen_on(config.host, config.lane_port, lane_tls(config))


def _bind_gauges(
    metrics: Metrics, resources: Resources, queue: DeviceQueue, streams: Streams, health: Health
) -> None:
    metrics.ready.set_function(lambda: health.is_ready)
    metrics.device_healthy.set_function(lambda: health.is_alive)
    metrics.device_busy_seconds.set_function(lambda: queue.busy_seconds)
    metrics.device_memory_bytes.set_function(partial(settings.memory_in_use, resources.device))
    metrics.device_memory_limit_bytes.set(settings.total_memory(resources.device))
    metrics.queue_depth.set_function(lambda: queue.depth)
    metrics.streams.set_function(lambda: len(streams))
    metrics.cache_limit_bytes.set(resources.limits.max_cache_bytes)
    for kind in FAMILIES:
        metrics.cache_bytes.labels(kind).set_function(partial(resources.registry.used_bytes, kind))


def _crash_record(config: Config, device: Device) -> CrashRecord:
    folder = Path(config.state_dir) if config.state_dir else settings.default_state_dir(device)
    triton = settings.triton_version(device)
    versions = f"mqa-server {VERSION}, torch {torch.__version__}, Triton {triton}"
    with naming("state_dir", config.state_dir or folder):
        return CrashRecord(folder, f"{device.name}, {versions}")


def _resources(config: Config, device: Device, metrics: Metrics, record: CrashRecord) -> Resources:
    given = {f.name: getattr(config, f.name) for f in fields(Limits) if hasattr(config, f.name)}
    if config.max_cache_bytes is None:
        given["max_cache_bytes"] = settings.default_cache_bytes(device)
    if config.lane_dir is None:
        given["lane_bytes"] = 0
    limits = Limits(**given)
    table = config.tuning_table
    return Resources(
        device=device,
        registry=Registry(device, limits),
        limits=limits,
        selections=Selections(limits.max_scratch_bytes),
        backends=Backends(
            device, None if config.backend == "auto" else config.backend, metrics, record
        ),
        tuning=TuningTable.load(Path(table), device) if table else TuningTable(),
        decode_kernel=config.decode_kernel or settings.default_decode_kernel(),
    )
