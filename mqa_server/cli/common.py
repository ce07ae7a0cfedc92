"""What the commands share."""

import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from mqa_client import Tls
from mqa_kernels import InvalidArgument

AddressOption = Annotated[
    str, typer.Option(envvar="MQA_ADDRESS", help="The server's host and port.")
]
DeviceOption = Annotated[
    str,
    typer.Option(
        envvar="MQA_DEVICE", help="auto, cpu, gpu (the first, or an error) or cuda:N (AMD too)."
    ),
]


def _access(variable: str, help: str) -> Any:
    return typer.Option(envvar=variable, help=help, rich_help_panel="Access")


TokenFile = Annotated[Path | None, _access("MQA_TOKEN_FILE", "Holds the bearer token.")]
CaFile = Annotated[Path | None, _access("MQA_CA_FILE", "Use TLS, and trust these authorities.")]
CertFile = Annotated[Path | None, _access("MQA_CERT_FILE", "A certificate for mutual TLS.")]
KeyFile = Annotated[Path | None, _access("MQA_KEY_FILE", "The certificate's private key.")]
ServerName = Annotated[
    str | None, _access("MQA_SERVER_NAME", "Use TLS, and expect this name in the certificate.")
]


def access_of(params: Mapping[str, Any]) -> dict[str, Any]:
    """A client's arguments, from a command's access options."""
    tls = {name: params[name] for name in ("ca_file", "cert_file", "key_file", "server_name")}
    return {"token_file": params["token_file"], "tls": Tls(**tls) if any(tls.values()) else None}


def check_output(path: Path) -> None:
    """Refuses an output file that cannot be written, before any long work starts."""
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InvalidArgument(f"output is {path}; it must be in a directory that can be written")


@contextmanager
def exit_on(*kinds: type[Exception]) -> Iterator[None]:
    """Prints these errors as one line, without a traceback, and exits with status 1."""
    try:
        yield
    except kinds as error:
        typer.echo(f"mqa-server: {error}", err=True)
        raise typer.Exit(1) from None


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into `KeyboardInterrupt`, so that the command still cleans up."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
