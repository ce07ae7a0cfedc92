"""`mqa-server info`"""

import json
from dataclasses import asdict

import typer

from mqa_client import Client, MqaError
from mqa_server.cli.common import AddressOption, exit_on


def info(address: AddressOption = "localhost:50051") -> None:
    """Print a running server's device, limits, excluded back ends and caches, as JSON."""
    with exit_on(MqaError), Client(address, timeout=10) as client:
        caches = [asdict(cache) for cache in client.list_caches()]
        typer.echo(json.dumps({**asdict(client.info()), "caches": caches}, indent=2))
