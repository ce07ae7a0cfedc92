"""What the commands share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from mqa_kernels import InvalidArgument

AddressOption = Annotated[
    str, typer.Option(envvar="MQA_ADDRESS", help="The server's host and port.")
]
DeviceOption = Annotated[
    str, typer.Option(envvar="MQA_DEVICE", help="auto, cpu or cuda:N (AMD too).")
]


def check_output(path: Path) -> None:
    """For before the work whose result it will hold."""
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InvalidArgument(f"output is {path}; it must be in a directory that can be written")


@contextmanager
def exit_on(*kinds: type[Exception]) -> Iterator[None]:
    """These errors are the user's to mend, and need a line, not a traceback."""
    try:
        yield
    except kinds as error:
        typer.echo(f"mqa-server: {error}", err=True)
        raise typer.Exit(1) from None
