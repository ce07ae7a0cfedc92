"""Calls about the server and its set of caches."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from mqa_client.calling import Call, Connected, Connection, Rpc
from mqa_client.calls.common import call_shapes, dtype_name
from mqa_client.errors import InvalidArgument
from mqa_client.messages import build, parse, parse_cache_info
from mqa_client.results import (
    CacheInfo,
    CallShape,
    Exclusion,
    IndexCacheSpec,
    IndexFormat,
    IndexLayout,
    KeyScales,
    KVCacheSpec,
    KVLayout,
    ServerInfo,
)
from mqa_client.wire import service_pb2 as pb

Index = TypeVar("Index")
KV = TypeVar("KV")


def info(self: Connected, *, timeout: float | None = None) -> Call[ServerInfo]:
    """The server's device, back ends and limits."""
    reply = yield Rpc(pb.GetServerInfoRequest(), timeout)
    exclusions = tuple(parse(Exclusion, exclusion) for exclusion in reply.exclusions)
    return parse(ServerInfo, reply, exclusions=exclusions)


def list_caches(self: Connected, *, timeout: float | None = None) -> Call[list[CacheInfo]]:
    """All caches, in order of name."""
    reply = yield Rpc(pb.ListCachesRequest(), timeout)
    return [parse_cache_info(cache) for cache in reply.caches]


def delete_cache(self: Connected, name: str, *, timeout: float | None = None) -> Call[None]:
    """Frees whichever cache has this name."""
    yield Rpc(pb.DeleteCacheRequest(handle=build(pb.CacheHandle, name=name)), timeout)


class Opener(Generic[Index, KV]):
    """The calls that return a cache object, whose class depends on the client's."""

    def __init__(
        self,
        index_cache: Callable[[Connection, CacheInfo], Index],
        kv_cache: Callable[[Connection, CacheInfo], KV],
    ) -> None:
        self._index_cache = index_cache
        self._kv_cache = kv_cache

    def create_index_cache(
        self,
        client: Connected,
        name: str,
        *,
        layers: int,
        num_blocks: int,
        block_size: int = 64,
        head_dim: int = 128,
        format: IndexFormat = "fp8_e4m3fn",
        layout: IndexLayout = "plain",
        key_scales: KeyScales = "pow2",
        warm: Iterable[CallShape] = (),
        timeout: float | None = None,
    ) -> Call[Index]:
        """Allocates a key cache for the indexer, with `num_blocks` zeroed blocks in each layer."""
        index = build(
            pb.IndexCacheSpec,
            format=format,
            layout=layout,
            head_dim=head_dim,
            block_size=block_size,
            key_scales=key_scales,
        )
        created = yield from _create(
            name, pb.CacheSpec(index=index), layers, num_blocks, warm, timeout
        )
        return self._index_cache(client._connection, created)

    def create_kv_cache(
        self,
        client: Connected,
        name: str,
        *,
        layers: int,
        num_blocks: int,
        kv_heads: int,
        head_dim: int,
        block_size: int | None = None,
        dtype: object = "bfloat16",
        layout: KVLayout = "plain",
        token_scales: bool = False,
        warm: Iterable[CallShape] = (),
        timeout: float | None = None,
    ) -> Call[KV]:
        """Allocates a cache for attention, with `num_blocks` zeroed blocks in each layer.

        Args:
            block_size: the default is 64, or 128 in FP8.
            dtype: "bfloat16", "float16", "fp8_e4m3fn" or "fp8_e4m3fnuz", or a dtype that is one.
            token_scales: give every FP8 key and value a scale of its own.
        """
        kv = build(
            pb.KvCacheSpec,
            dtype=_kv_dtype(dtype),
            layout=layout,
            kv_heads=kv_heads,
            head_dim=head_dim,
            block_size=block_size,
            token_scales=token_scales,
        )
        created = yield from _create(name, pb.CacheSpec(kv=kv), layers, num_blocks, warm, timeout)
        return self._kv_cache(client._connection, created)

    def index_cache(
        self, client: Connected, name: str, *, timeout: float | None = None
    ) -> Call[Index]:
        """The index cache that has this name now."""
        return self._index_cache(
            client._connection, (yield from _get(name, IndexCacheSpec, timeout))
        )

    def kv_cache(self, client: Connected, name: str, *, timeout: float | None = None) -> Call[KV]:
        """The KV cache that has this name now."""
        return self._kv_cache(client._connection, (yield from _get(name, KVCacheSpec, timeout)))


def _kv_dtype(dtype: object) -> str:
    name = dtype_name(dtype)
    allowed = ("bfloat16", "float16", "fp8_e4m3fn", "fp8_e4m3fnuz")
    if name not in allowed:
        raise InvalidArgument(f"dtype is {dtype!r}; it must be one of {', '.join(allowed)}")
    return name


def _create(
    name: str,
    spec: pb.CacheSpec,
    layers: int,
    num_blocks: int,
    warm: Iterable[CallShape],
    timeout: float | None,
) -> Call[CacheInfo]:
    request = build(
        pb.CreateCacheRequest, name=name, spec=spec, layers=layers, num_blocks=num_blocks
    )
    request.warm.extend(call_shapes(warm))
    return parse_cache_info((yield Rpc(request, timeout)).cache)


def _get(name: str, kind: type, timeout: float | None) -> Call[CacheInfo]:
    found = parse_cache_info((yield Rpc(build(pb.GetCacheRequest, name=name), timeout)).cache)
    if not isinstance(found.spec, kind):
        raise InvalidArgument(f"name is {name!r}, a cache of the other kind: {found.spec}")
    return found
