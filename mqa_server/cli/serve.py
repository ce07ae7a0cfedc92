"""`mqa-server serve`"""

import faulthandler
import gc
import logging
import os
import re
import time
from contextlib import suppress
from dataclasses import fields
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import typer

from mqa_client.wire import WireError
from mqa_kernels import InvalidArgument
from mqa_server.cli.common import DeviceOption, exit_on, interrupt_on_sigterm
from mqa_server.config.settings import Config, controls_access
from mqa_server.errors import Excluded, LimitExceeded, naming
from mqa_server.server import Server
from mqa_server.telemetry.logs import LogFormat, LogLevel, log_to_stderr

log = logging.getLogger(__name__)

_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_SIGNAL_CHECK_SECONDS = 0.1


def _option(variable: str, help: str) -> Any:
    return typer.Option(envvar=variable, help=help)


def _size(variable: str, help: str) -> Any:
    return typer.Option(envvar=variable, help=help, parser=_parse_size, metavar="SIZE")


def _parse_size(given: str | int) -> int:
    """Bytes, or a number and a unit: 8GiB and 8Gi are 8 × 2^30, 8GB and 8G are 8 × 10^9."""
    with suppress(ValueError):
        return int(given)
    if not (size := re.fullmatch(r"(\d+\.?\d*) ?(?:([kmgt])(i?)b?|b)", str(given).strip().lower())):
        raise typer.BadParameter(f"{given!r} is no size; give bytes, or a size such as 8GiB")
    number, prefix, binary = size.groups()
    return int(Decimal(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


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
    graphs: Annotated[
        bool, _option("MQA_GRAPHS", "Run small calls as graphs, if replays pass their check.")
    ] = Config.graphs,
    max_request_bytes: Annotated[
        int, _size("MQA_MAX_REQUEST_BYTES", "The largest request.")
    ] = Config.max_request_bytes,
    max_reply_bytes: Annotated[
        int, _size("MQA_MAX_REPLY_BYTES", "The largest reply.")
    ] = Config.max_reply_bytes,
    max_rows: Annotated[int, _option("MQA_MAX_ROWS", "Query rows in a call.")] = Config.max_rows,
    max_cache_bytes: Annotated[
        int | None,
        _size("MQA_MAX_CACHE_BYTES", "All caches together. By default 90% of the free GPU memory."),
    ] = None,
    max_caches: Annotated[
        int, _option("MQA_MAX_CACHES", "The number of caches.")
    ] = Config.max_caches,
    max_scratch_bytes: Annotated[
        int, _size("MQA_MAX_SCRATCH_BYTES", "A call's working memory.")
    ] = Config.max_scratch_bytes,
    max_queue: Annotated[
        int, _option("MQA_MAX_QUEUE", "Calls that may wait for the device.")
    ] = Config.max_queue,
    max_queue_bytes: Annotated[
        int, _size("MQA_MAX_QUEUE_BYTES", "The requests that wait, together.")
    ] = Config.max_queue_bytes,
    max_streams: Annotated[
        int, _option("MQA_MAX_STREAMS", "Open streams and lanes.")
    ] = Config.max_streams,
    lane_dir: Annotated[
        Path | None,
        _option("MQA_LANE_DIR", "Offer same-node lanes, with their socket in this folder."),
    ] = None,
    lane_port: Annotated[
        int | None, _option("MQA_LANE_PORT", "Offer TCP lanes on this port; 0 for any.")
    ] = None,
    lane_bytes: Annotated[
        int, _size("MQA_LANE_BYTES", "Shared memory for each lane.")
    ] = Config.lane_bytes,
    tuning_table: Annotated[
        Path | None, _option("MQA_TUNING_TABLE", "A table from `tune`.")
    ] = None,
    config_file: Annotated[
        Path | None, _option("MQA_CONFIG_FILE", "Caches to create and warm before serving.")
    ] = None,
    state_dir: Annotated[
        Path | None,
        _option("MQA_STATE_DIR", "Record what runs here, for the process after a crash to read."),
    ] = None,
    cpus: Annotated[
        list[int] | None,
        typer.Option("--cpu", envvar="MQA_CPU", help="Run only on this CPU. Repeatable."),
    ] = None,
    hang_seconds: Annotated[
        float,
        _option("MQA_HANG_SECONDS", "Work that holds the device this long fails liveness."),
    ] = Config.hang_seconds,
    drain_seconds: Annotated[
        float, _option("MQA_DRAIN_SECONDS", "Time for calls under way to finish, on SIGTERM.")
    ] = Config.drain_seconds,
    token_file: Annotated[
        Path | None, _option("MQA_TOKEN_FILE", "Require one of these bearer tokens, one to a line.")
    ] = None,
    tls_cert_file: Annotated[
        Path | None, _option("MQA_TLS_CERT_FILE", "Serve TLS with this PEM certificate chain.")
    ] = None,
    tls_key_file: Annotated[
        Path | None, _option("MQA_TLS_KEY_FILE", "The certificate's private key.")
    ] = None,
    tls_client_ca_file: Annotated[
        Path | None,
        _option("MQA_TLS_CLIENT_CA_FILE", "Require client certificates from these authorities."),
    ] = None,
    metrics_cache_names: Annotated[
        bool,
        _option(
            "MQA_METRICS_CACHE_NAMES",
            "Name the caches in the metrics, which anyone may read, even if access is controlled.",
        ),
    ] = Config.metrics_cache_names,
    log_format: Annotated[LogFormat, _option("MQA_LOG_FORMAT", "The form of a line.")] = "text",
    log_level: Annotated[LogLevel, _option("MQA_LOG_LEVEL", "debug logs every call.")] = "info",
) -> None:
    """Serve until SIGINT or SIGTERM."""
    log_to_stderr(log_format, log_level)
    faulthandler.enable(2)  # On ROCm, a bad access aborts the process.
    # gRPC reports a port in use as a RuntimeError.
    errors = (
        InvalidArgument,
        WireError,
        LimitExceeded,
        Excluded,
        MemoryError,
        OSError,
        RuntimeError,
    )
    server = None
    with suppress(KeyboardInterrupt), interrupt_on_sigterm():
        with exit_on(*errors):
            if cpus:
                with naming("cpu", cpus):
                    os.sched_setaffinity(0, cpus)  # Threads started later inherit it.
            config = Config(**{field.name: context.params[field.name] for field in fields(Config)})
            # A full collection would visit all that torch has made, and stall every call for it.
            gc.freeze()
            server = Server(config)
        with server:
            gc.collect()  # Garbage from the warm-up may hold memory on the device.
            gc.freeze()
            if host not in _LOOPBACK and not controls_access(config):
                log.warning("anyone who can reach the port can read and change the caches")
            # A signal that comes just before a wait, or to another thread, does not end the wait.
            while True:
                time.sleep(_SIGNAL_CHECK_SECONDS)
    log.info("stopped")
    if server and server.failure:
        os._exit(1)  # Python would wait for a hung call's thread.
