"""`mqa-server bench`"""

import json
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields
from functools import partial
from statistics import median
from time import perf_counter
from typing import Annotated, NamedTuple

import numpy as np
import rich
import typer
from rich.table import Table

from mqa_client import Client, MqaError, Timings
from mqa_kernels import InvalidArgument
from mqa_kernels.checks import check_choice
from mqa_server.cli import common, workload
from mqa_server.cli import shape as options
from mqa_server.cli.common import AddressOption, exit_on
from mqa_server.cli.shape import Shape
from mqa_server.cli.workload import Workload

STAGES = tuple(field.name for field in fields(Timings))


class Sample(NamedTuple):
    seconds: float
    timings: Timings


@dataclass(frozen=True, kw_only=True)
class Measurement:
    shape: Shape
    calls: int
    seconds: float
    p50_us: float
    p99_us: float
    calls_per_second: float
    rows_per_second: float
    stages_us: dict[str, float]
    """Medians. "other" is what a call took beyond the server's stages."""


def bench(
    command: typer.Context,
    address: AddressOption = "localhost:50051",
    path: Annotated[str, typer.Option(help="unary, stream, lane or tcp.")] = "unary",
    concurrency: Annotated[
        int, typer.Option(min=1, max=256, help="Clients, each with one call in flight.")
    ] = 1,
    calls: Annotated[
        int, typer.Option(min=1, max=1_000_000, help="Timed calls for a shape, over all clients.")
    ] = 1000,
    warmup: Annotated[int, typer.Option(min=0, help="Untimed steps for each client.")] = 3,
    layers: Annotated[int, typer.Option(help="The cache's layers, and the calls in a step.")] = 8,
    append: Annotated[bool, typer.Option(help="Write the new keys in every call.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    operation: options.Operation = Shape.operation,
    format: options.Format = None,
    layout: options.Layout = Shape.layout,
    heads: options.Heads = Shape.heads,
    kv_heads: options.KVHeads = Shape.kv_heads,
    head_dim: options.HeadDim = None,
    block_size: options.BlockSize = None,
    token_scales: options.TokenScales = False,
    index_format: options.IndexFormat = None,
    index_heads: options.IndexHeads = Shape.index_heads,
    k: options.TopK = Shape.k,
    window: options.Window = None,
    next_n: options.NextN = Shape.next_n,
    batch: options.Batches = None,
    context: options.Contexts = None,
    token_file: common.TokenFile = None,
    ca_file: common.CaFile = None,
    cert_file: common.CertFile = None,
    key_file: common.KeyFile = None,
    server_name: common.ServerName = None,
) -> None:
    """Put a bounded load on a running server, and report latency and throughput."""
    errors = (MqaError, InvalidArgument)
    access = common.access_of(command.params)
    with exit_on(*errors), common.interrupt_on_sigterm(), Client(address, **access) as client:
        check_choice("path", path, workload.PATHS)
        shapes = options.shapes_of(command.params)
        device = client.info().device_name
        connect, results = partial(workload.connect, address, path, **access), []
        for shape in shapes:
            with workload.temporary_workload(client, shape) as load:
                results.append(measure(connect, load, path, concurrency, calls, warmup))
    if as_json:
        run = {"device": device, "path": path, "concurrency": concurrency}
        typer.echo(json.dumps({**run, "results": [asdict(one) for one in results]}, indent=2))
    else:
        typer.echo(f"{operation} on {device}: {path}, concurrency {concurrency}, {calls} calls")
        rich.print(_table(results))


def measure(
    connect: Callable[[], Client],
    load: Workload,
    path: str,
    concurrency: int,
    calls: int,
    warmup: int,
) -> Measurement:
    """Shares `calls` between `concurrency` threads, each with a client of its own."""
    with ExitStack() as stack:
        clients = [stack.enter_context(connect()) for _ in range(concurrency)]
        loads = [load.on(client) for client in clients]
        _run_together(loads, path, warmup * load.shape.layers * concurrency)
        start = perf_counter()
        samples = _run_together(loads, path, calls)
        seconds = perf_counter() - start

    p50, p99 = np.percentile([sample.seconds * 1e6 for sample in samples], [50, 99]).tolist()
    stages = {name: median(getattr(one.timings, name) for one in samples) for name in STAGES}
    stages["other"] = median(one.seconds - sum(vars(one.timings).values()) for one in samples)
    return Measurement(
        shape=load.shape,
        calls=len(samples),
        seconds=seconds,
        p50_us=p50,
        p99_us=p99,
        calls_per_second=len(samples) / seconds,
        rows_per_second=len(samples) * load.shape.rows / seconds,
        stages_us={name: value * 1e6 for name, value in stages.items()},
    )


def _run_together(loads: list[Workload], path: str, calls: int) -> list[Sample]:
    """The first error, or an interrupt, stops every thread at the end of its step."""
    stop = threading.Event()
    with ThreadPoolExecutor(len(loads)) as pool:
        try:
            runs = [
                pool.submit(_run, load, path, (calls + number) // len(loads), stop)
                for number, load in enumerate(loads)
            ]
            wait(runs, return_when=FIRST_EXCEPTION)
        finally:
            stop.set()
    return [sample for run in runs for sample in run.result()]


def _run(load: Workload, path: str, calls: int, stop: threading.Event) -> list[Sample]:
    samples: list[Sample] = []
    # Each call is timed from the end of the last, so a step's first call includes opening the step.
    last = perf_counter()
    while len(samples) < calls and not stop.is_set():
        with load.step(path) as call:
            for layer in range(min(load.shape.layers, calls - len(samples))):
                timings = call(layer).timings
                now = perf_counter()
                samples.append(Sample(now - last, timings))
                last = now
    return samples


def _table(results: list[Measurement]) -> Table:
    columns = [
        {
            "p50, µs": result.p50_us,
            "p99, µs": result.p99_us,
            "Calls a second": result.calls_per_second,
            "Rows a second": result.rows_per_second,
            **{f"Median {name}, µs": value for name, value in result.stages_us.items()},
        }
        for result in results
    ]
    table = Table("Batch × context")
    for result in results:
        table.add_column(f"{result.shape.batch} × {result.shape.context}", justify="right")
    for label in columns[0]:
        table.add_row(label, *(f"{column[label]:,.1f}" for column in columns))
    return table
