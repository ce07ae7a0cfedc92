"""The blocking client. It and its cache objects may be shared between threads."""

from typing import Self

import grpc

from mqa_client.calling import DEFAULT_TIMEOUT, Connection, blocking
from mqa_client.calls import attention, blocks, indexer, server
from mqa_client.handles import Inline, Resident
from mqa_client.inline import InlineCaches


class Cache(Resident):
    import_blocks = blocking(blocks.import_blocks)
    export_blocks = blocking(blocks.export_blocks)
    copy_blocks = blocking(blocks.copy_blocks)
    delete = blocking(blocks.delete)


class IndexCache(Cache):
    write = blocking(indexer.write)
    logits = blocking(indexer.logits)
    select = blocking(indexer.select)


class KVCache(Cache):
    write = blocking(attention.write)
    attend = blocking(attention.attend)


class InlineIndexCache(Inline):
    logits = blocking(indexer.logits)
    select = blocking(indexer.select)


class InlineKVCache(Inline):
    attend = blocking(attention.attend)


class Client(InlineCaches[InlineIndexCache, InlineKVCache]):
    """A connection to one server. `timeout` is the seconds that a call may take by default."""

    _opener = server.Opener(IndexCache, KVCache)
    _inline_index, _inline_kv = InlineIndexCache, InlineKVCache

    def __init__(
        self, address: str = "localhost:50051", *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        self._connection = Connection(grpc.insecure_channel, address, timeout)

    info = blocking(server.info)
    create_index_cache = blocking(_opener.create_index_cache)
    create_kv_cache = blocking(_opener.create_kv_cache)
    index_cache = blocking(_opener.index_cache)
    kv_cache = blocking(_opener.kv_cache)
    list_caches = blocking(server.list_caches)
    delete_cache = blocking(server.delete_cache)

    def close(self) -> None:
        """Disconnects. Caches stay on the server."""
        if (channel := self._connection.detach()) is not None:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
