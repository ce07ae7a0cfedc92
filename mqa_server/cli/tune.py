"""`mqa-server tune`"""

from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

import numpy as np
import rich
import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from mqa_client import Client, MqaError, ResourceExhausted
from mqa_client.wire.tensors import Array
from mqa_kernels import MAX_SPLIT_KV, Backend, InvalidArgument
from mqa_kernels.checks import check_int
from mqa_server.cli import common, workload
from mqa_server.cli import shape as options
from mqa_server.cli.common import AddressOption, check_output, exit_on
from mqa_server.cli.shape import OPERATIONS, Shape
from mqa_server.cli.workload import Workload
from mqa_server.config.tuning import Key, TuningTable, bucket

SPLITS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
ANSWERS = {name: kind.operation.answer for name, kind in OPERATIONS.items()}


class Disagreement(Exception):
    """Two ways to divide the work gave different answers."""


class Trial(NamedTuple):
    choice: dict[str, Any]
    seconds: float
    backend: Backend


def tune(
    command: typer.Context,
    output: Annotated[Path, typer.Option(help="The table to write, or to add to.")],
    address: AddressOption = "localhost:50051",
    split_kv: Annotated[
        list[int] | None,
        typer.Option(help="A value to try; by default 1, 2, 4 ... 256. May be repeated."),
    ] = None,
    warmup: Annotated[int, typer.Option(min=1, help="Untimed calls for each choice.")] = 3,
    repeats: Annotated[int, typer.Option(min=1, help="Timed calls for each choice.")] = 15,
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
    """Find the fastest SplitKV or schedule for some shapes on a running server."""
    errors = (MqaError, InvalidArgument, Disagreement, OSError)
    access = common.access_of(command.params)
    with exit_on(*errors), common.interrupt_on_sigterm(), Client(address, **access) as client:
        # Of the shapes that share an entry, the largest is measured.
        shapes = {_key(shape): shape for shape in options.shapes_of(command.params)}
        splits = [check_int("split_kv", split, 1, MAX_SPLIT_KV) for split in split_kv or SPLITS]
        choices = _choices(operation, splits)
        arch = client.info().arch
        _open_table(output, arch)  # Refuse a bad file before the sweep.

        trials = {}
        with Progress(console=Console(stderr=True)) as progress:
            for key, shape in shapes.items():
                label = f"batch {shape.batch}, context {shape.context}"
                with workload.temporary_workload(client, shape) as load:
                    tracked = progress.track(choices, description=label)
                    trials[key] = _sweep(load, tracked, warmup, repeats)

        table = _open_table(output, arch)
        report = Table("Batch", "Context", "Default, µs", "Best, µs", "Best", "Tried")
        for key, tried in trials.items():
            best = min(tried, key=lambda trial: trial.seconds)
            table.entries[key._replace(backend=best.backend)] = best.choice
            times = (f"{trial.seconds * 1e6:.1f}" for trial in (tried[0], best))
            sizes = (str(shapes[key].batch), str(shapes[key].context))
            report.add_row(*sizes, *times, _describe(best.choice), f"{len(tried)}/{len(choices)}")
        table.write(output, arch)
    rich.print(report)
    typer.echo(f"Wrote {output} for {arch}. Entries: {len(trials)} of {len(table.entries)} tuned.")


def _key(shape: Shape) -> Key:
    sizes = bucket(shape.rows), bucket(shape.longest)
    return Key(shape.kind.tuned_as, shape.spec, shape.heads, *sizes)


def _choices(operation: str, splits: list[int]) -> list[dict[str, Any]]:
    """The default comes first. It is sent explicitly, to override the server's tuning table."""
    schedules = [{"schedule": name} for name in OPERATIONS[operation].operation.schedules]
    return [*schedules, *({"split_kv": split} for split in sorted(set(splits)))]


def _open_table(path: Path, arch: str) -> TuningTable:
    check_output(path)
    return TuningTable.read(path, arch) if path.exists() else TuningTable()


def _sweep(
    load: Workload, choices: Iterable[dict[str, Any]], warmup: int, repeats: int
) -> list[Trial]:
    shape = load.shape
    trials: list[Trial] = []
    for choice in choices:
        try:
            for _ in range(warmup):
                result = load.call(**choice)
        except ResourceExhausted:
            if not trials:
                raise
            continue  # Many splits can need more working memory than the server allows.
        answer = getattr(result, ANSWERS[shape.operation])
        if not trials:
            expected = answer
        if (wrong := differing_rows(shape.operation, answer, expected)).size:
            other = _describe(trials[0].choice) if trials else "itself"
            raise Disagreement(
                f"at batch {shape.batch} and context {shape.context}, {_describe(choice)} "
                f"disagrees with {other} in row {wrong[0]}; no table was written"
            )
        seconds = median(load.call(**choice).timings.kernel for _ in range(repeats))
        # Listed keys are split no further than their tiles, so a larger value may not have run.
        ran = {"split_kv": result.split_kv} if "split_kv" in choice else choice
        trials.append(Trial(ran, seconds, result.backend))
    return trials


def differing_rows(operation: str, actual: Array, expected: Array) -> Array:
    """An operation without a tolerance must agree bit for bit."""
    if not (tolerance := OPERATIONS[operation].operation.tolerance):
        return np.flatnonzero((actual.view(np.int32) != expected.view(np.int32)).any(axis=1))
    actual, expected = (x.astype(np.float64).reshape(len(x), -1) for x in (actual, expected))
    error, size = np.linalg.norm(actual - expected, axis=1), np.linalg.norm(expected, axis=1)
    return np.flatnonzero(~(error <= tolerance * size))  # NaN differs too.


def _describe(choice: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in choice.items())
