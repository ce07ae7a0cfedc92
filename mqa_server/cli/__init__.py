"""The `mqa-server` command."""

from typing import Annotated

import typer

from mqa_server.cli.bench import bench
from mqa_server.cli.caches import caches
from mqa_server.cli.demo import demo
from mqa_server.cli.info import info
from mqa_server.cli.selftest import selftest
from mqa_server.cli.serve import serve
from mqa_server.cli.tune import tune
from mqa_server.version import VERSION

app = typer.Typer(
    help="A GPU-resident gRPC service for LLM attention kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, demo, info, selftest, tune, bench):
    app.command()(command)
app.add_typer(caches, name="caches")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"mqa-server {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass
