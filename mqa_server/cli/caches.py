"""`mqa-server caches`"""

import json
import re
import time
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich import progress
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from mqa_client import CacheInfo, Client, InvalidArgument, MqaError, NotFound
from mqa_client.snapshots import SnapshotInfo, snapshot_info
from mqa_server.cli.common import interrupt_on_sigterm
from mqa_server.cli.connection import Connect, connected
from mqa_server.cli.info import as_json

caches = typer.Typer(
    help="List, delete, save, load or copy a server's caches.", no_args_is_help=True
)

Name = Annotated[str, typer.Argument(help="The cache.")]
File = Annotated[Path, typer.Argument(help="The snapshot, on this machine.")]
Sources = Annotated[
    str | None, typer.Option("--blocks", help="Block ids, such as 0-99,128. By default all.")
]
Targets = Annotated[
    str | None, typer.Option(help="Where they go, in order. By default they keep their ids.")
]
Lane = Annotated[
    Literal["shared", "tcp"] | None, typer.Option(help="Use such a lane, which is faster.")
]
_LANES = {None: False, "shared": True, "tcp": "tcp"}


@caches.command("list")
@connected
def list_caches(
    connect: Connect,
    wants_json: Annotated[bool, typer.Option("--json", help="Print every field.")] = False,
) -> None:
    """Print each cache's size and last use. That is no use of them."""
    found = connect(timeout=10).list_caches()
    if wants_json:
        typer.echo(json.dumps([as_json(cache) for cache in found], indent=2))
        return
    headings = "NAME", "KIND", "LAYERS", "BLOCKS", "SIZE", "UNUSED FOR", "FREED AFTER", "EPOCH"
    table = Table(*headings, box=None)
    for cache in found:
        size = decimal(cache.layers * cache.num_blocks * cache.block_bytes)
        unused = cache.last_used and max(0, time.time() - cache.last_used)
        cells = cache.name, cache.spec.kind, cache.layers, cache.num_blocks, size
        spans = _span(unused), _span(cache.idle_seconds)
        # As `Text`, or a name with brackets would be read as markup.
        table.add_row(*(Text(str(x)) for x in (*cells, *spans, cache.epoch)))
    Console(width=400).print(table)  # Wide enough that no name is cut.


@caches.command()
@connected
def delete(
    connect: Connect, names: Annotated[list[str], typer.Argument(help="The caches.")]
) -> None:
    """Free caches. If one of them does not exist, none is freed."""
    client = connect()
    for cache in [_open(client, name) for name in dict.fromkeys(names)]:
        cache.delete()
        typer.echo(f"Deleted {cache.info.name!r}.")


@caches.command()
@connected
def save(
    connect: Connect, name: Name, file: File, blocks: Sources = None, lane: Lane = None
) -> None:
    """Write every layer of a cache's blocks to a snapshot."""
    cache = _open(connect(lane=_LANES[lane]), name)
    ids = _block_ids("--blocks", blocks, cache.info)
    with _progress_bar("Saving") as report:
        cache.save(file, block_ids=ids, progress=report)
    typer.echo(f"Saved {_amount(cache.info, ids)} of {name!r} to {str(file)!r}.")


@caches.command()
@connected
def load(
    connect: Connect,
    name: Name,
    file: File,
    target_blocks: Targets = None,
    verify: Annotated[bool, typer.Option(help="First check the file's checksum.")] = True,
    lane: Lane = None,
) -> None:
    """Load a snapshot into a cache, which is created if it does not exist."""
    saved = snapshot_info(file)
    with (
        _progress_bar("Loading") as report,
        _filling(connect(lane=_LANES[lane]), name, saved) as cache,
    ):
        ids = _block_ids("--target-blocks", target_blocks, cache.info)
        cache.load(file, block_ids=ids, verify=verify, progress=report)
    typer.echo(f"Loaded {_amount(cache.info, saved.block_ids)} into {name!r}.")


@caches.command()
@connected
def copy(
    connect: Connect,
    name: Name,
    to: Annotated[str, typer.Option(help="The other server. It gets the same access options.")],
    target_name: Annotated[str | None, typer.Option(help="By default the same name.")] = None,
    blocks: Sources = None,
    target_blocks: Targets = None,
    lane: Lane = None,
) -> None:
    """Copy a cache's blocks to another server, where the cache is created if it does not exist."""
    source, other = _open(connect(lane=_LANES[lane]), name), connect(address=to, lane=_LANES[lane])
    ids = _block_ids("--blocks", blocks, source.info)
    with (
        _progress_bar("Copying") as report,
        _filling(other, target_name or name, source.info) as target,
    ):
        places = _block_ids("--target-blocks", target_blocks, target.info)
        source.copy_to(target, block_ids=ids, target_ids=places, progress=report)
    typer.echo(f"Copied {_amount(source.info, ids)} to {target.info.name!r} on {to}.")


def _open(client: Client, name: str) -> Any:
    for cache in client.list_caches():
        if cache.name == name:
            return getattr(client, f"{cache.spec.kind}_cache")(name)
    raise NotFound(f"no cache is named {name!r}")


@contextmanager
def _filling(client: Client, name: str, like: CacheInfo | SnapshotInfo) -> Iterator[Any]:
    """A cache that is created here is deleted again if filling it fails."""
    try:
        cache, is_new = _open(client, name), False
    except NotFound:
        cache, is_new = client.create_cache_like(like, name), True
    try:
        yield cache
    except BaseException as error:
        if is_new:
            with suppress(MqaError):
                cache.delete(timeout=10)
        elif not isinstance(error, InvalidArgument):
            typer.echo(f"mqa-server: {name!r} may be partly overwritten; run this again", err=True)
        raise


@contextmanager
def _progress_bar(action: str) -> Iterator[Callable[[int, int], None]]:
    """On standard error, if that is a terminal. SIGTERM cleans up like Ctrl-C."""
    console = Console(stderr=True)
    columns = progress.TextColumn(action), progress.BarColumn(), progress.TaskProgressColumn()
    bar = progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=console, disable=not console.is_terminal
    )
    with interrupt_on_sigterm(), bar:
        task = bar.add_task(action, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _block_ids(option: str, given: str | None, cache: CacheInfo) -> list[int] | None:
    if given is None:
        return None
    ids: list[int] = []
    for part in given.split(","):
        found = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10}))?", part.strip())
        first, last = (int(found[1]), int(found[2] or found[1])) if found else (0, -1)
        if not first <= last < cache.num_blocks:
            raise InvalidArgument(
                f"{option} has {part!r}; it must be an id or a rising range such as 3-7, "
                f"from 0 to {cache.num_blocks - 1}"
            )
        ids += range(first, last + 1)
    return ids


def _amount(cache: CacheInfo, ids: Sized | None) -> str:
    count = cache.num_blocks if ids is None else len(ids)
    return (
        f"{count} block{'s' * (count != 1)} ({decimal(count * cache.layers * cache.block_bytes)})"
    )


def _span(seconds: float | None) -> str:
    return "-" if seconds is None else str(timedelta(seconds=round(seconds)))
