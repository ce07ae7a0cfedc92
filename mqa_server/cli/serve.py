"""`mqa-server serve`"""

import logging
import os
import signal
import threading
from pathlib import Path
from typing import Annotated, Any

import typer

from mqa_kernels import InvalidArgument
from mqa_server.cli.common import DeviceOption, exit_on
from mqa_server.config import Config
from mqa_server.errors import Excluded, LimitExceeded
from mqa_server.server import Server

log = logging.getLogger("mqa_server")


def _option(variable: str, help: str) -> Any:
    return typer.Option(envvar=variable, help=help)


def serve(
    context: typer.Context,
    host: Annotated[str, _option("MQA_HOST", "The address to listen on.")] = Config.host,
    port: Annotated[int, _option("MQA_PORT", "The gRPC port; 0 for any.")] = Config.port,
    metrics_port: Annotated[
        int, _option("MQA_METRICS_PORT", "The Prometheus port; 0 for any.")
    ] = Config.metrics_port,
    device: DeviceOption = Config.device,
    backend: Annotated[
        str,
        _option(
            "MQA_BACKEND",
            "auto, for the fastest that passes its check; or triton, gluon, gluon_hopper or torch.",
        ),
    ] = Config.backend,
    decode_kernel: Annotated[
        str | None,
        _option(
            "MQA_DECODE_KERNEL", "unified or paged_decode. By default ATOM's variables decide."
        ),
    ] = None,
    max_request_bytes: Annotated[
        int, _option("MQA_MAX_REQUEST_BYTES", "The largest request.")
    ] = Config.max_request_bytes,
    max_reply_bytes: Annotated[
        int, _option("MQA_MAX_REPLY_BYTES", "The largest reply.")
    ] = Config.max_reply_bytes,
    max_rows: Annotated[int, _option("MQA_MAX_ROWS", "Query rows in a call.")] = Config.max_rows,
    max_cache_bytes: Annotated[
        int | None,
        _option(
            "MQA_MAX_CACHE_BYTES", "All caches together. By default 90% of the free GPU memory."
        ),
    ] = None,
    max_caches: Annotated[
        int, _option("MQA_MAX_CACHES", "The number of caches.")
    ] = Config.max_caches,
    max_scratch_bytes: Annotated[
        int, _option("MQA_MAX_SCRATCH_BYTES", "A call's working memory.")
    ] = Config.max_scratch_bytes,
    max_queue: Annotated[
        int, _option("MQA_MAX_QUEUE", "Calls that may wait for the device.")
    ] = Config.max_queue,
    max_streams: Annotated[
        int, _option("MQA_MAX_STREAMS", "Open streams and lanes.")
    ] = Config.max_streams,
    lane_dir: Annotated[
        Path | None,
        _option("MQA_LANE_DIR", "Offer same-node lanes, with their socket in this folder."),
    ] = None,
    lane_bytes: Annotated[
        int, _option("MQA_LANE_BYTES", "Shared memory for each lane.")
    ] = Config.lane_bytes,
    tuning_table: Annotated[
        Path | None, _option("MQA_TUNING_TABLE", "A table from `tune`.")
    ] = None,
    config_file: Annotated[
        Path | None, _option("MQA_CONFIG_FILE", "Caches to create and warm before serving.")
    ] = None,
    cpus: Annotated[
        list[int] | None,
        typer.Option("--cpu", envvar="MQA_CPU", help="Run only on this CPU. Repeatable."),
    ] = None,
) -> None:
    """Serve until SIGINT or SIGTERM."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    # gRPC reports a port in use as a RuntimeError.
    with exit_on(InvalidArgument, LimitExceeded, Excluded, MemoryError, OSError, RuntimeError):
        if cpus:
            os.sched_setaffinity(0, cpus)  # Threads started later inherit it.
        server = Server(Config(**{k: v for k, v in context.params.items() if k != "cpus"}))
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with server:
        log.info(
            "serving %s on %s, with metrics at %s",
            server.device.name,
            server.address,
            server.metrics_url,
        )
        stop.wait()
        log.info("stopping")
