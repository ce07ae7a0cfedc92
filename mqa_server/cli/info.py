"""`mqa-server info`"""

import json
from dataclasses import asdict

import typer

from mqa_client import Client, MqaError
from mqa_server.cli import common
from mqa_server.cli.common import AddressOption, exit_on


def info(
    command: typer.Context,
    address: AddressOption = "localhost:50051",
    token_file: common.TokenFile = None,
    ca_file: common.CaFile = None,
    cert_file: common.CertFile = None,
    key_file: common.KeyFile = None,
    server_name: common.ServerName = None,
) -> None:
    """Print a running server's device, limits, excluded back ends and caches, as JSON."""
    access = common.access_of(command.params)
    with exit_on(MqaError), Client(address, timeout=10, **access) as client:
        caches = [{**asdict(cache), "kind": cache.spec.kind} for cache in client.list_caches()]
        typer.echo(json.dumps({**asdict(client.info()), "caches": caches}, indent=2))
