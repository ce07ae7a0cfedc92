"""The options of a command that calls a running server."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any, TypeAlias

from mqa_client import Client, MqaError
from mqa_server.cli import common

Connect: TypeAlias = Callable[..., Client]
"""Takes `Client`'s keywords. The command's options give the address and the access."""


def _options(
    *,
    address: common.AddressOption = "localhost:50051",
    token_file: common.TokenFile = None,
    ca_file: common.CaFile = None,
    cert_file: common.CertFile = None,
    key_file: common.KeyFile = None,
    server_name: common.ServerName = None,
) -> None:
    """Only its signature is used."""


def connected(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, a `Connect`, with the options that it needs.

    The command's clients are closed when it ends, and their errors are printed as one line.
    """
    options = inspect.signature(_options).parameters
    _, *own = inspect.signature(command).parameters.values()

    @wraps(command)
    def run(**given: Any) -> None:
        settings = {"address": given["address"], **common.access_of(given)}
        with common.exit_on(MqaError, OSError), ExitStack() as clients:
            command(
                lambda **more: clients.enter_context(Client(**settings | more)),
                **{parameter.name: given[parameter.name] for parameter in own},
            )

    parameters = [*own, *options.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
