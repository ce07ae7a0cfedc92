"""`mqa-server info`"""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from mqa_client import Client, MqaError
from mqa_server.cli.common import exit_on


def info(
    address: Annotated[
        str, typer.Option(envvar="MQA_ADDRESS", help="The server's host and port.")
    ] = "localhost:50051",
) -> None:
    """Print a running server's device, limits and caches, as JSON."""
    with exit_on(MqaError), Client(address, timeout=10) as client:
        caches = [asdict(cache) for cache in client.list_caches()]
        typer.echo(json.dumps({**asdict(client.info()), "caches": caches}, indent=2))
