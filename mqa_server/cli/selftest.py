"""`mqa-server selftest`"""

import json
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.table import Table

from mqa_kernels import InvalidArgument
from mqa_kernels.conformance import selftest as cases
from mqa_kernels.conformance.selftest import Result
from mqa_kernels.conformance.timing import read_bandwidth
from mqa_server.cli.common import DeviceOption, check_output, exit_on
from mqa_server.config import Config, find_device
from mqa_server.report import Report


def selftest(
    device: DeviceOption = Config.device,
    backend: Annotated[
        list[str] | None,
        typer.Option(help="Test only this back end; by default all. May be repeated."),
    ] = None,
    output: Annotated[Path, typer.Option(help="The report to write.")] = Path("selftest.json"),
) -> None:
    """Check and time every back end on this machine's device, and write a report."""
    with exit_on(InvalidArgument, OSError):
        check_output(output)
        found = find_device(device)
        requested: Any = backend or found.backends
        report = Report(found, [found.backend(name) for name in dict.fromkeys(requested)])
        typer.echo(f"Testing {', '.join(report.backends)} on {found.name} ({found.arch}).")
        _run(report)
        output.write_text(json.dumps(report.document(), indent=2, allow_nan=False) + "\n")
    _print(report)
    typer.echo(f"Wrote {output}.")
    raise typer.Exit(0 if report.passed else 1)


def _run(report: Report) -> None:
    """Whatever ends the run early, the cases so far are worth a report."""
    device = report.device
    if device.arch != "cpu":
        torch.cuda.set_device(device.torch_device)
    try:
        with Console(stderr=True).status("Starting") as status:
            for result in cases.selftest(device, report.backends):
                report.results.append(result)
                status.update(f"{len(report.results)} done, the last {result.name}")
        report.bandwidth = read_bandwidth(device)
    except (Exception, KeyboardInterrupt) as error:
        report.stopped_by = f"{type(error).__name__}: {error}"


def _print(report: Report) -> None:
    console = Console(markup=False, highlight=False)
    errors = Table("Case", *report.backends, title="Error, as a share of the answer")
    untimed = [result for result in report.results if result.group != "timed"]
    for name in dict.fromkeys(result.name for result in untimed):
        cells = {result.backend: _outcome(result) for result in untimed if result.name == name}
        errors.add_row(name, *(cells.get(backend, "") for backend in report.backends))
    console.print(errors)

    speeds = Table("Workload", "Back end", "Error", "µs", "Bandwidth", "TFLOP/s", title="Speed")
    for result in report.results:
        if result.group == "timed":
            speeds.add_row(result.name, result.backend, _outcome(result), *_speed(report, result))
    if speeds.rows:
        console.print(speeds)
    if report.bandwidth:
        typer.echo(f"The device reads {report.bandwidth / 1e9:.0f} GB/s.")

    failures = [result for result in report.results if result.status != "passed"]
    for result in failures:
        typer.echo(f"{result.backend}: {result.name}: {result.verdict.failure}")
    if report.stopped_by:
        typer.echo(f"Stopped early by {report.stopped_by}")
    total = len(report.results)
    verdict = "PASSED" if report.passed else "FAILED"
    typer.echo(f"{verdict}: {total - len(failures)} of {total} cases passed.")


def _outcome(result: Result) -> str:
    accuracy = result.verdict.accuracy
    if result.status != "passed" or accuracy is None:
        return result.status.upper()
    return f"{accuracy.error:.1e}" if accuracy.limit else "exact"


def _speed(report: Report, result: Result) -> list[str]:
    if (speed := result.speed) is None:
        return []
    share = report.bandwidth_share(speed)
    teraflops = speed.flops / speed.microseconds / 1e6
    return [
        f"{speed.microseconds:.1f}",
        "" if share is None else f"{share:.1%}",
        f"{teraflops:.3g}",
    ]
