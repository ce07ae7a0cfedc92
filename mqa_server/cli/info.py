"""`mqa-server info`"""

import json
from dataclasses import asdict
from typing import Any

import typer

from mqa_client import CacheInfo
from mqa_server.cli.connection import Connect, connected


@connected
def info(connect: Connect) -> None:
    """Print a running server's device, limits, excluded back ends and caches, as JSON."""
    client = connect(timeout=10)
    caches = [as_json(cache) for cache in client.list_caches()]
    typer.echo(json.dumps({**asdict(client.info()), "caches": caches}, indent=2))


def as_json(cache: CacheInfo) -> dict[str, Any]:
    return {**asdict(cache), "kind": cache.spec.kind}
