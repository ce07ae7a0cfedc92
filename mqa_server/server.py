"""Puts the parts together: the service, health, reflection and the metrics port."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from mqa_client.wire import SERVICE
from mqa_client.wire import service_pb2 as pb
from mqa_kernels import MAX_CONTEXT, MAX_K, MAX_SPLIT_KV
from mqa_server.config import Config, default_cache_bytes, default_decode_kernel, find_device
from mqa_server.config_file import declared_caches
from mqa_server.dispatch import Dispatcher
from mqa_server.lanes import Lanes
from mqa_server.metrics import Metrics
from mqa_server.operations.common import Host
from mqa_server.registry import Registry
from mqa_server.service import Service
from mqa_server.streams import Streams
from mqa_server.trust import Trust
from mqa_server.tuning import TuningTable
from mqa_server.worker import Caller, Stopwatch, Worker

_SPARE_THREADS = 8
"""Beyond those that may wait for the device: for probes, and for refusing what does not fit."""
_GRACE_SECONDS = 10


class Server:
    """Serves from construction until `stop`, or the end of a `with` block."""

    def __init__(self, config: Config | None = None) -> None:
        config = config or Config()
        collectors = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=collectors)
        metrics = Metrics(collectors)
        host = _host(config, metrics)
        self.device = host.device
        worker = Worker(config.max_queue)
        dispatcher = Dispatcher(host, worker, metrics)
        streams = Streams(dispatcher, metrics, config.max_streams)
        metrics.queue_depth.set_function(lambda: worker.queue_depth)
        metrics.streams.set_function(lambda: len(streams))
        metrics.cache_limit_bytes.set(host.limits.max_cache_bytes)
        for kind in ("index", "kv"):
            metrics.cache_bytes.labels(kind).set_function(partial(host.registry.used_bytes, kind))

        server = grpc.server(
            ThreadPoolExecutor(
                config.max_queue + config.max_streams + _SPARE_THREADS,
                thread_name_prefix="mqa-grpc",
            ),
            options=[
                ("grpc.max_receive_message_length", config.max_request_bytes),
                # Otherwise a second server could share the port, with other caches behind it.
                ("grpc.so_reuseport", 0),
            ],
        )
        probes = health.HealthServicer()
        probes.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(probes, server)
        reflection.enable_server_reflection(
            [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )

        name = f"[{config.host}]" if ":" in config.host else config.host
        with ExitStack() as running:
            running.callback(worker.stop)
            lanes = None
            if config.lane_dir is not None:
                lanes = Lanes(Path(config.lane_dir), streams, host.limits)
                running.callback(lanes.stop)
            service = Service(host, dispatcher, streams, lanes, metrics)
            service.add_to(server)
            for request in declared_caches(Path(config.config_file)) if config.config_file else ():
                service.create_cache(request, Caller(Stopwatch(), lambda: None))
            exporter, _ = prometheus_client.start_http_server(
                config.metrics_port, config.host, collectors
            )
            running.callback(exporter.server_close)
            running.callback(exporter.shutdown)
            port = server.add_insecure_port(f"{name}:{config.port}")
            server.start()
            running.callback(lambda: server.stop(_GRACE_SECONDS).wait())
            running.callback(streams.stop)
            running.callback(probes.enter_graceful_shutdown)
            self._running = running.pop_all()
        self.address = f"{name}:{port}"
        self.metrics_url = f"http://{name}:{exporter.server_port}/metrics"

    def stop(self) -> None:
        """Refuses new calls, gives those under way some seconds to finish, and closes the ports."""
        self._running.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _host(config: Config, metrics: Metrics) -> Host:
    device = find_device(config.device)
    cache_bytes = config.max_cache_bytes
    limits = pb.Limits(
        max_request_bytes=config.max_request_bytes,
        max_reply_bytes=config.max_reply_bytes,
        max_rows=config.max_rows,
        max_cache_bytes=default_cache_bytes(device) if cache_bytes is None else cache_bytes,
        max_caches=config.max_caches,
        max_scratch_bytes=config.max_scratch_bytes,
        max_queue=config.max_queue,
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
    trust = Trust(device, None if config.backend == "auto" else config.backend, metrics)
    decode_kernel = config.decode_kernel or default_decode_kernel()
    return Host(device, registry, limits, decode_kernel, tuning, trust)
