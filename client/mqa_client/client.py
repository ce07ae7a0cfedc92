"""The blocking client and the asyncio one, which have the same methods."""

from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Self, get_args

from mqa_client import families
from mqa_client.access import Access, Tls
from mqa_client.calling import (
    DEFAULT_TIMEOUT,
    Call,
    Connected,
    Connection,
    Rpc,
    awaitable,
    blocking,
    typed_errors,
)
from mqa_client.calls import server
from mqa_client.errors import InvalidArgument
from mqa_client.outputs import Tensors
from mqa_client.results import CacheInfo
from mqa_client.snapshots import SnapshotInfo
from mqa_client.transport.asynchronous import AsyncTransport
from mqa_client.transport.blocking import BlockingTransport
from mqa_client.wire import service_pb2 as pb


def list_caches(self: Connected, *, timeout: float | None = None) -> Call[list[CacheInfo]]:
    """All caches, in order of name. Those of a family newer than this client are left out."""
    caches = (yield Rpc(pb.ListCachesRequest(), timeout)).caches
    return [f.info(cache) for cache in caches for f in families.FAMILIES if f.includes(cache)]


def _check_tensors(tensors: object) -> None:
    if not isinstance(tensors, str) or tensors not in get_args(Tensors):
        raise InvalidArgument(f"tensors is {tensors!r}; it must be 'numpy' or 'torch'")
    try:
        import_module(tensors)
    except ImportError as error:
        raise InvalidArgument(f"tensors is {tensors!r}, which cannot be imported") from error


class _BaseClient:
    _transport_class: Any

    def __init__(
        self,
        address: str = "localhost:50051",
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        lane: bool | Literal["tcp"] = False,
        tensors: Tensors = "numpy",
        retries: int = 3,
        token: str | None = None,
        token_file: Path | str | None = None,
        tls: Tls | None = None,
    ) -> None:
        """Connects on first use, and again whenever the connection is lost.

        Args:
            timeout: the seconds that a call may take by default, retries included.
            lane: True sends kernel calls through shared memory, to a server on this node. "tcp"
                sends them over a TCP connection, to any node. The server must offer that lane.
            tensors: "torch" gives the results of kernel calls as tensors on the queries' device.
            retries: how often to repeat a call that changes nothing, if it gets `Unavailable`.
            token: a bearer token. Without `tls` it travels in the clear.
            token_file: holds the token on its first line, and may be replaced while in use.
        """
        if type(retries) is not int or retries < 0:
            raise InvalidArgument(f"retries is {retries!r}; it must be an integer, 0 or more")
        _check_tensors(tensors)
        with typed_errors():
            access = Access(token, token_file, tls)
        self._transport = self._transport_class(address, timeout, lane, retries, access, tensors)
        self._connection: Connection = self._transport

    def create_cache_like(
        self,
        like: CacheInfo | SnapshotInfo,
        name: str | None = None,
        *,
        num_blocks: int | None = None,
        exist_ok: bool = False,
        idle_seconds: float | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Allocates an empty cache that can take the blocks of another, or of a snapshot.

        It has the same spec, layers and descales, and by default the same name and `num_blocks`.
        The result is that of the family's own `create_<kind>_cache`.
        """
        if not isinstance(like, CacheInfo | SnapshotInfo):
            raise InvalidArgument(f"like is {like!r}; it must be a cache's or a snapshot's info")
        return getattr(self, f"create_{like.spec.kind}_cache")(
            like.name if name is None else name,
            layers=like.layers,
            num_blocks=like.num_blocks if num_blocks is None else num_blocks,
            **vars(like.spec),
            **like.descales,
            exist_ok=exist_ok,
            idle_seconds=idle_seconds,
            timeout=timeout,
        )


class Client(families.Methods, _BaseClient):
    """A connection to one server. It and its cache objects may be shared between threads."""

    _transport_class = BlockingTransport

    info = blocking(server.info)
    list_caches = blocking(list_caches)
    delete_cache = blocking(server.delete_cache)

    def close(self) -> None:
        """Disconnects. Caches stay on the server."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(families.AsyncMethods, _BaseClient):
    """A connection to one server, for asyncio."""

    _transport_class = AsyncTransport

    info = awaitable(server.info)
    list_caches = awaitable(list_caches)
    delete_cache = awaitable(server.delete_cache)

    async def close(self) -> None:
        """Disconnects. Caches stay on the server."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
