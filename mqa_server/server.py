"""Puts the parts together: the service, health, reflection and the metrics port."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

import grpc
import prometheus_client
import torch

from mqa_client.wire import service_pb2 as pb
from mqa_kernels import MAX_CONTEXT, MAX_K, MAX_SPLIT_KV, Device
from mqa_server.access import TokenCheck, tls_credentials
from mqa_server.config import (
    Config,
    default_cache_bytes,
    default_decode_kernel,
    default_state_dir,
    find_device,
    memory_in_use,
    total_memory,
    triton_version,
)
from mqa_server.config_file import declared_caches
from mqa_server.crash_record import CrashRecord
from mqa_server.dispatch import Dispatcher
from mqa_server.errors import naming
from mqa_server.health import Health
from mqa_server.lanes import Lanes
from mqa_server.metrics import Metrics
from mqa_server.operations.common import Host
from mqa_server.outcomes import Outcomes
from mqa_server.registry import Registry
from mqa_server.service import Service
from mqa_server.streams import Streams
from mqa_server.trust import Trust
from mqa_server.tuning import TuningTable
from mqa_server.version import VERSION
from mqa_server.worker import Caller, Stopwatch, Worker

log = logging.getLogger(__name__)

_SPARE_THREADS = 8
"""Beyond those that may wait for the device: for probes, and for refusing what does not fit."""
_LAST_PIECE_SECONDS = 5
"""After a drain, for a call whose caller is gone to reach the end of its piece of work."""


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
        self.device = find_device(config.device)
        self._worker = worker = Worker(config.max_queue, config.max_queue_bytes)

        name = f"[{config.host}]" if ":" in config.host else config.host
        with ExitStack() as running:
            with naming("state_dir", config.state_dir):
                record = _crash_record(config, self.device)
            running.callback(record.close)
            host = _host(config, self.device, metrics, record)
            dispatcher = Dispatcher(host, worker, metrics, record, graphs=config.graphs)
            streams = Streams(dispatcher, outcomes, config.max_streams)
            health = Health(worker, config.hang_seconds)
            running.callback(health.close)
            health.add_to(server)
            _bind_gauges(metrics, host, worker, streams, health)
            with naming("metrics_port", config.metrics_port):
                exporter, _ = prometheus_client.start_http_server(config.metrics_port, config.host)
            exporter.set_app(health.with_probes(prometheus_client.make_wsgi_app(collectors)))
            running.callback(exporter.server_close)
            running.callback(exporter.shutdown)
            self.metrics_url = f"http://{name}:{exporter.server_port}/metrics"
            log.info("warming up", extra={"metrics_url": self.metrics_url})

            running.callback(self._stop_work, streams)
            dispatcher.check_graphs()
            lanes = None
            if config.lane_dir is not None:
                with naming("lane_dir", config.lane_dir):
                    lanes = Lanes(Path(config.lane_dir), streams, host.limits)
                running.callback(lanes.stop)
            service = Service(host, dispatcher, streams, lanes, outcomes)
            service.add_to(server)
            for request in declared:
                service.create_cache(request, Caller(Stopwatch(), lambda: None))

            self.address = f"{name}:{_listen(server, f'{name}:{config.port}', credentials)}"
            running.callback(self._drain, server, health, streams, config.drain_seconds)
            running.callback(health.set_draining)
            health.set_ready()
            log.info("serving", extra={"address": self.address, "device": self.device.name})
            self._running = running.pop_all()

    @property
    def failure(self) -> str | None:
        """Why the device takes no more work, if it does not. The process must then restart."""
        return self._worker.failure

    def stop(self) -> None:
        """Refuses new calls, gives those under way `drain_seconds`, and closes the ports."""
        self._running.close()

    def _drain(self, server: grpc.Server, health: Health, streams: Streams, seconds: float) -> None:
        seconds = 0 if self.failure else seconds
        stopped = server.stop(seconds)
        health.end_streams()
        streams.drain(seconds)
        stopped.wait()

    def _stop_work(self, streams: Streams) -> None:
        self._worker.stop(_LAST_PIECE_SECONDS)
        if not self.failure:  # Python aborts if it exits while a lane's thread is inside PyTorch.
            streams.wait_until_closed(_LAST_PIECE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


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


def _bind_gauges(
    metrics: Metrics, host: Host, worker: Worker, streams: Streams, health: Health
) -> None:
    metrics.ready.set_function(lambda: health.is_ready)
    metrics.device_healthy.set_function(lambda: health.is_alive)
    metrics.device_busy_seconds.set_function(lambda: worker.busy_seconds)
    metrics.device_memory_bytes.set_function(partial(memory_in_use, host.device))
    metrics.device_memory_limit_bytes.set(total_memory(host.device))
    metrics.queue_depth.set_function(lambda: worker.queue_depth)
    metrics.streams.set_function(lambda: len(streams))
    metrics.cache_limit_bytes.set(host.limits.max_cache_bytes)
    for kind in ("index", "kv"):
        metrics.cache_bytes.labels(kind).set_function(partial(host.registry.used_bytes, kind))


def _crash_record(config: Config, device: Device) -> CrashRecord:
    folder = Path(config.state_dir) if config.state_dir else default_state_dir(device)
    versions = f"mqa-server {VERSION}, torch {torch.__version__}, Triton {triton_version(device)}"
    return CrashRecord(folder, f"{device.name}, {versions}")


def _host(config: Config, device: Device, metrics: Metrics, record: CrashRecord) -> Host:
    cache_bytes = config.max_cache_bytes
    limits = pb.Limits(
        max_request_bytes=config.max_request_bytes,
        max_reply_bytes=config.max_reply_bytes,
        max_rows=config.max_rows,
        max_cache_bytes=default_cache_bytes(device) if cache_bytes is None else cache_bytes,
        max_caches=config.max_caches,
        max_scratch_bytes=config.max_scratch_bytes,
        max_queue=config.max_queue,
        max_queue_bytes=config.max_queue_bytes,
        max_split_kv=MAX_SPLIT_KV,
        max_k=MAX_K,
        max_context=MAX_CONTEXT,
        max_streams=config.max_streams,
        lane_bytes=0 if config.lane_dir is None else config.lane_bytes,
    )
    registry = Registry(device, limits.max_cache_bytes, limits.max_caches)
    tuning = (
        TuningTable.load(Path(config.tuning_table), device)
        if config.tuning_table
        else TuningTable()
    )
    trust = Trust(device, None if config.backend == "auto" else config.backend, metrics, record)
    decode_kernel = config.decode_kernel or default_decode_kernel()
    return Host(device, registry, limits, decode_kernel, tuning, trust)
