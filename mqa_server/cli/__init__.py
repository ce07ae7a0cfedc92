"""The `mqa-server` command."""

import typer

from mqa_server.cli.bench import bench
from mqa_server.cli.demo import demo
from mqa_server.cli.info import info
from mqa_server.cli.selftest import selftest
from mqa_server.cli.serve import serve
from mqa_server.cli.tune import tune

app = typer.Typer(
    help="A GPU-resident gRPC service for LLM attention kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, demo, info, selftest, tune, bench):
    app.command()(command)
