"""The blocking client. It and its cache objects may be shared between threads."""

from typing import Self

from mqa_client.calling import blocking
from mqa_client.calls import attention, blocks, indexer, server
from mqa_client.connecting import Connecting
from mqa_client.handles import Inline, Resident, Step, opens
from mqa_client.inline import InlineCaches
from mqa_client.transport.blocking import BlockingTransport


class IndexStep(Step):
    logits = blocking(indexer.logits)
    select = blocking(indexer.select)


class KVStep(Step):
    attend = blocking(attention.attend)


class Cache(Resident):
    warm = blocking(blocks.warm)
    import_blocks = blocking(blocks.import_blocks)
    export_blocks = blocking(blocks.export_blocks)
    copy_blocks = blocking(blocks.copy_blocks)
    delete = blocking(blocks.delete)


class IndexCache(Cache):
    step = opens(IndexStep)
    write = blocking(indexer.write)
    logits = blocking(indexer.logits)
    select = blocking(indexer.select)


class KVCache(Cache):
    step = opens(KVStep)
    write = blocking(attention.write)
    attend = blocking(attention.attend)


class InlineIndexCache(Inline):
    logits = blocking(indexer.logits)
    select = blocking(indexer.select)


class InlineKVCache(Inline):
    attend = blocking(attention.attend)


class Client(InlineCaches[InlineIndexCache, InlineKVCache], Connecting[BlockingTransport]):
    """A connection to one server."""

    _opener = server.Opener(IndexCache, KVCache)
    _inline_index, _inline_kv = InlineIndexCache, InlineKVCache
    _transport_class = BlockingTransport

    info = blocking(server.info)
    create_index_cache = blocking(_opener.create_index_cache)
    create_kv_cache = blocking(_opener.create_kv_cache)
    index_cache = blocking(_opener.index_cache)
    kv_cache = blocking(_opener.kv_cache)
    list_caches = blocking(server.list_caches)
    delete_cache = blocking(server.delete_cache)

    def close(self) -> None:
        """Disconnects. Caches stay on the server."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
