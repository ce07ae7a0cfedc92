"""Calls about the server and its set of caches."""

from collections.abc import Iterable, Mapping

from mqa_client.calling import Call, Connected, Rpc
from mqa_client.errors import InvalidArgument, Unsupported
from mqa_client.handles import Family
from mqa_client.messages import build, call_shapes, descales_message, parse
from mqa_client.results import CacheInfo, CallShape, Exclusion, ServerInfo
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import TensorLike


def info(self: Connected, *, timeout: float | None = None) -> Call[ServerInfo]:
    """The server's device, back ends and limits."""
    reply = yield Rpc(pb.GetServerInfoRequest(), timeout)
    exclusions = tuple(parse(Exclusion, exclusion) for exclusion in reply.exclusions)
    return parse(ServerInfo, reply, exclusions=exclusions)


def delete_cache(self: Connected, name: str, *, timeout: float | None = None) -> Call[None]:
    """Frees whichever cache has this name."""
    yield Rpc(pb.DeleteCacheRequest(handle=build(pb.CacheHandle, name=name)), timeout)


def create_cache(
    family: Family,
    name: str,
    spec: pb.CacheSpec,
    layers: int,
    num_blocks: int,
    warm: Iterable[CallShape],
    exist_ok: bool,
    idle_seconds: float | None,
    timeout: float | None,
    descales: Mapping[str, TensorLike | None] = {},
) -> Call[CacheInfo]:
    request = build(
        pb.CreateCacheRequest,
        name=name,
        spec=spec,
        layers=layers,
        num_blocks=num_blocks,
        exist_ok=exist_ok,
        idle_seconds=idle_seconds,
        descales=descales_message(descales),
    )
    request.warm.extend(call_shapes(warm))
    cache = (yield Rpc(request, timeout)).cache
    wanted = ["idle_seconds"] * (idle_seconds is not None)
    wanted += [field.name for field, _ in request.descales.ListFields()]
    if wanted and not cache.HasField("last_used"):  # An older server skips fields that it lacks.
        yield Rpc(pb.DeleteCacheRequest(handle=cache.handle), timeout)
        raise Unsupported(f"{wanted[0]} is set; this server is too old to have it")
    return family.info(cache)


def get_cache(family: Family, name: str, timeout: float | None) -> Call[CacheInfo]:
    cache = (yield Rpc(build(pb.GetCacheRequest, name=name), timeout)).cache
    if not family.includes(cache):
        kind = cache.spec.WhichOneof("kind")
        raise InvalidArgument(
            f"name is {name!r}, a cache of the other kind: {kind}, not {family.name}"
        )
    return family.info(cache)
