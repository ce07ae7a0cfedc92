"""What a cache object holds: a connection, and the way to name its keys in a request."""

from mqa_client.calling import Connection
from mqa_client.errors import InvalidArgument
from mqa_client.messages import build
from mqa_client.results import CacheInfo
from mqa_client.wire import service_pb2 as pb


class Source:
    _connection: Connection

    def _source(self, layer: int | None) -> pb.CacheSource:
        raise NotImplementedError


class Resident(Source):
    """A cache on the server."""

    def __init__(self, connection: Connection, info: CacheInfo) -> None:
        self._connection = connection
        self._handle = pb.CacheHandle(name=info.name, epoch=info.epoch)
        self.info = info

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.info.name!r}>"

    def _layer(self, layer: int | None) -> pb.CacheLayer:
        if layer is None:
            raise InvalidArgument(f"layer is missing; it must be from 0 to {self.info.layers - 1}")
        return build(pb.CacheLayer, handle=self._handle, layer=layer)

    def _source(self, layer: int | None) -> pb.CacheSource:
        return pb.CacheSource(resident=self._layer(layer))


class Inline(Source):
    """A cache that is sent with each call."""

    def __init__(self, connection: Connection, source: pb.CacheSource) -> None:
        self._connection = connection
        self._message = source

    def _source(self, layer: int | None) -> pb.CacheSource:
        if layer is not None:
            raise InvalidArgument(f"layer is {layer!r}; an inline cache has no layers")
        return self._message
