"""The bases of cache and step objects. Each has a connection and a way to name its cache."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import wraps
from typing import Any, ClassVar, Concatenate, ParamSpec, Self, TypeVar

from mqa_client.calling import Call, Connected, Connection, Offer, Rpc, typed_errors
from mqa_client.errors import InvalidArgument, MqaError
from mqa_client.messages import build, padded_tables, parse
from mqa_client.outputs import Tensors
from mqa_client.results import CacheInfo, CacheSpec
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import TensorLike, as_array, fill_tensor

P = ParamSpec("P")
S = TypeVar("S")


@dataclass(frozen=True)
class Family:
    """All that shared code knows about one family of caches."""

    spec: type[CacheSpec]
    dtype_field: str
    """The field of the spec that names the stored number format."""
    converts_layouts: bool
    """Whether the server converts imports and exports between its layouts."""

    @property
    def name(self) -> str:
        """Its field in the `CacheSpec` message."""
        return self.spec.kind

    def message(self, **fields: object) -> pb.CacheSpec:
        kind = type(getattr(pb.CacheSpec(), self.name))
        return pb.CacheSpec(**{self.name: build(kind, **fields)})

    def includes(self, cache: pb.CacheInfo) -> bool:
        return bool(cache.spec.WhichOneof("kind") == self.name)

    def info(self, cache: pb.CacheInfo) -> CacheInfo:
        spec = parse(self.spec, getattr(cache.spec, self.name))
        descales = {field.name: tuple(values) for field, values in cache.descales.ListFields()}
        return parse(CacheInfo, cache, cache.handle, spec=spec, descales=descales)


class Source:
    _connection: Connection

    def _fill_source(self, source: pb.CacheSource, layer: int | None) -> None:
        raise NotImplementedError


class Resident(Source):
    """A cache on the server."""

    _family: ClassVar[Family]

    def __init__(self, connection: Connection, info: CacheInfo) -> None:
        self._connection = connection
        self._handle = pb.CacheHandle(name=info.name, epoch=info.epoch)
        self._bound: list[tuple[Any, Hashable, _StepConnection]] = []
        """Bound calls with their shapes and steps, oldest first. Later steps take them over."""
        self._ended_series: list[tuple[int, int]] = []
        """Of latent steps that have ended, each with the id of its process. Later ones go on."""
        self.info = info

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.info.name!r}>"

    def _layer(self, layer: int | None) -> pb.CacheLayer:
        if layer is None:
            raise InvalidArgument(f"layer is missing; it must be from 0 to {self.info.layers - 1}")
        return build(pb.CacheLayer, handle=self._handle, layer=layer)

    def _fill_source(self, source: pb.CacheSource, layer: int | None) -> None:
        if type(layer) is int and 0 <= layer < self.info.layers:
            source.resident.handle.CopyFrom(self._handle)
            source.resident.layer = layer
        else:
            source.resident.CopyFrom(self._layer(layer))


class Inline(Source):
    """A cache that is sent with each call."""

    def __init__(self, connection: Connection, source: pb.CacheSource) -> None:
        self._connection = connection
        self._message = source

    def _fill_source(self, source: pb.CacheSource, layer: int | None) -> None:
        if layer is not None:
            raise InvalidArgument(f"layer is {layer!r}; an inline cache has no layers")
        source.CopyFrom(self._message)


class Step(Source):
    """A resident cache, with the batch and slots that all layers of one step share."""

    def __init__(
        self,
        cache: Resident,
        *,
        block_tables: TensorLike,
        context_lens: TensorLike | None = None,
        cu_seqlens_q: TensorLike | None = None,
        row_sequences: TensorLike | None = None,
        row_starts: TensorLike | None = None,
        row_ends: TensorLike | None = None,
        slots: TensorLike | None = None,
    ) -> None:
        step = pb.Step()
        with typed_errors():
            # Each is filled in place, because protobuf copies a message that is put into another.
            for owner, name, value in (
                (step.batch, "block_tables", padded_tables(block_tables)),
                (step.batch, "context_lens", context_lens),
                (step.batch, "cu_seqlens_q", cu_seqlens_q),
                (step.batch, "row_sequences", row_sequences),
                (step.batch, "row_starts", row_starts),
                (step.batch, "row_ends", row_ends),
                (step, "slots", slots),
            ):
                if value is not None:
                    fill_tensor(getattr(owner, name), as_array(name, value))
        self._connection: _StepConnection = _StepConnection(cache._connection, step)
        self._cache = cache
        self._bound: dict[Hashable, list[Any]] = {}
        """By the shape of call, one for each link that has carried it."""
        self._known: dict[Hashable, Any] = {}
        """What its calls leave for later ones, such as what they work out from the batch."""

    def _fill_source(self, source: pb.CacheSource, layer: int | None) -> None:
        self._cache._fill_source(source, layer)

    def _offering(self, offer: Offer | None, send: Any = None, step: pb.Step | None = None) -> Self:
        """A copy for one call that goes the general way, and asks the server to bind it."""
        own, copy = self._connection, object.__new__(type(self))
        connection = _StepConnection(own.transport, step or own.step, offer, send)
        vars(copy).update(vars(self), _connection=connection)
        return copy

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.step = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()


class _StepConnection:
    def __init__(
        self, transport: Any, step: pb.Step | None, offer: Offer | None = None, send: Any = None
    ) -> None:
        self.transport = transport
        self.timeout: float | None = transport.timeout
        self.tensors: Tensors = transport.tensors
        self.step = step
        self._offer = offer
        self._send = send or transport.send

    def send(self, rpc: Rpc, step: pb.Step | None = None) -> Any:
        if self.step is None:
            raise MqaError("the step has ended")
        if self._offer is not None and rpc.tensors is not None:
            self._offer.types = {name: (x.shape, x.dtype) for name, x in rpc.tensors.items()}
        return self._send(rpc._replace(offer=self._offer), self.step)


def returning(
    kind: Callable[[Connection, CacheInfo], S], call: Callable[Concatenate[Any, P], Call[CacheInfo]]
) -> Callable[Concatenate[Any, P], Call[S]]:
    """Makes a call that creates or finds a cache return an object of the class `kind`."""

    @wraps(call)
    def method(client: Connected, /, *args: P.args, **kwargs: P.kwargs) -> Call[S]:
        return kind(client._connection, (yield from call(client, *args, **kwargs)))

    return method


def inline_method(
    kind: Callable[[Connection, pb.CacheSource], S],
    pack: Callable[Concatenate[Any, P], pb.CacheSource],
) -> Callable[Concatenate[Any, P], S]:
    """Makes a client's method of a function that copies tensors into an inline cache."""

    @wraps(pack)
    def method(client: Connected, /, *args: P.args, **kwargs: P.kwargs) -> S:
        with typed_errors():
            return kind(client._connection, pack(client, *args, **kwargs))

    return method


def step_method(
    kind: Callable[Concatenate[Resident, P], S],
) -> Callable[Concatenate[Resident, P], S]:
    """Makes a step's class a method of its cache."""

    def step(cache: Resident, /, *args: P.args, **kwargs: P.kwargs) -> S:
        """Starts a step. Its calls take the cache's arguments, less the batch's and `slots`."""
        return kind(cache, *args, **kwargs)

    step.__signature__ = inspect.signature(kind)  # type: ignore[attr-defined]
    return step
