"""`mqa-server selftest`"""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from mqa_kernels import Device, InvalidArgument
from mqa_kernels.checks import check_int
from mqa_kernels.conformance.selftest import REPLAY, Outcome, cases
from mqa_server.cli.common import DeviceOption, check_output, exit_on, interrupt_on_sigterm
from mqa_server.config.settings import Config, find_device, unseen_gpu
from mqa_server.selftest.report import Report, Result
from mqa_server.selftest.runner import Runner


def selftest(
    device: DeviceOption = Config.device,
    backend: Annotated[
        list[str] | None,
        typer.Option(help="Test only this back end; by default all. May be repeated."),
    ] = None,
    output: Annotated[Path, typer.Option(help="The report to write.")] = Path("selftest.json"),
    case_seconds: Annotated[
        int, typer.Option(help="A case that takes longer has hung, and fails.")
    ] = 600,
) -> None:
    """Check and time every back end on this machine's device, and write a report."""
    with exit_on(InvalidArgument, OSError):
        check_output(output)
        check_int("case_seconds", case_seconds, 1, 86400)
        if device in ("auto", "gpu") and (unseen := unseen_gpu()):
            report = Report(Device.of("cpu"), [], stopped_by=f"a GPU that is not seen: {unseen}")
        else:
            found = find_device(device)
            requested: Any = backend or found.backends
            report = Report(found, [found.backend(name) for name in dict.fromkeys(requested)])
            typer.echo(f"Testing {', '.join(report.backends)} on {found.name} ({found.arch}).")
            _run(report, output, case_seconds)
        report.save(output)
    _print(report)
    typer.echo(f"Wrote {output}.")
    raise typer.Exit(0 if report.passed else 1)


def _run(report: Report, output: Path, case_seconds: int) -> None:
    """Names each case before it runs, in the report and on stderr: it may crash the machine."""
    list_cases = partial(cases, report.device, report.backends)
    listed = list(list_cases())
    runner = Runner(report.device, list_cases, case_seconds)
    try:
        with interrupt_on_sigterm(), closing(runner):
            for index, case in enumerate(listed):
                report.running = case
                report.save(output)
                typer.echo(f"[{index + 1}/{len(listed)}] {case}", err=True)
                outcome, crash = runner.run(index)
                report.results.append(Result(case, outcome, crash))
                if outcome.status != "passed":
                    typer.echo(f"{outcome.status.upper()}: {outcome.failure}", err=True)
        report.running, report.finished = None, True
    except (Exception, KeyboardInterrupt) as error:
        report.stopped_by = f"{type(error).__name__}: {error}"


def _print(report: Report) -> None:
    console = Console(markup=False, highlight=False)
    errors = Table("Case", *report.backends, title="Error, as a share of the answer")
    speeds = Table("Workload", "Back end", "Error", "µs", "Bandwidth", "TFLOP/s", title="Speed")
    cells: dict[str, dict[str | None, str]] = {}
    for case, outcome, _ in report.results:
        if case.group == "timed":
            speeds.add_row(case.name, case.backend, _error(outcome), *_speed(report, outcome))
        elif case.backend:
            cells.setdefault(case.name, {})[case.backend] = _error(outcome)
    for name, row in cells.items():
        errors.add_row(name, *(row.get(backend, "") for backend in report.backends))
    for table in (errors, speeds):
        if table.rows:
            console.print(table)
    typer.echo(f"Triton: {report.versions['triton'] or 'not in use'}.")
    replays = (result.outcome.status for result in report.results if result.case.name == REPLAY)
    typer.echo(f"Graph replay: {next(replays, 'not checked')}.")
    if report.bandwidth:
        typer.echo(f"The device reads {report.bandwidth / 1e9:.0f} GB/s.")

    for case, outcome, _ in report.failures:
        typer.echo(f"{case}: {outcome.failure}")
    if report.stopped_by:
        typer.echo(f"Stopped early by {report.stopped_by}")
    total = len(report.results)
    summary = "PASSED" if report.passed else "FAILED"
    typer.echo(f"{summary}: {total - len(report.failures)} of {total} cases passed.")


def _error(outcome: Outcome) -> str:
    accuracy = outcome.accuracy
    if outcome.status != "passed" or accuracy is None:
        return outcome.status.upper()
    return f"{accuracy.error:.1e}" if accuracy.limit else "exact"


def _speed(report: Report, outcome: Outcome) -> list[str]:
    if (speed := outcome.speed) is None:
        return []
    share, teraflops = report.bandwidth_share(speed), speed.flops / speed.microseconds / 1e6
    return [f"{speed.microseconds:.1f}", f"{share:.1%}" if share else "", f"{teraflops:.3g}"]
