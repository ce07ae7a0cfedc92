"""What the commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

AddressOption = Annotated[
    str, typer.Option(envvar="MQA_ADDRESS", help="The server's host and port.")
]
DeviceOption = Annotated[
    str, typer.Option(envvar="MQA_DEVICE", help="auto, cpu or cuda:N (AMD too).")
]


@contextmanager
def exit_on(*kinds: type[Exception]) -> Iterator[None]:
    """These errors are the user's to mend, and need a line, not a traceback."""
    try:
        yield
    except kinds as error:
        typer.echo(f"mqa-server: {error}", err=True)
        raise typer.Exit(1) from None
