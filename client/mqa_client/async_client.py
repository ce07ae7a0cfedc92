"""The asyncio client: the blocking one, with await."""

from typing import Self

from mqa_client.calling import awaitable
from mqa_client.calls import attention, blocks, indexer, server
from mqa_client.connecting import Connecting
from mqa_client.handles import Inline, Resident, Step, opens
from mqa_client.inline import InlineCaches
from mqa_client.transport.asynchronous import AsyncTransport


class AsyncIndexStep(Step):
    logits = awaitable(indexer.logits)
    select = awaitable(indexer.select)


class AsyncKVStep(Step):
    attend = awaitable(attention.attend)


class AsyncCache(Resident):
    warm = awaitable(blocks.warm)
    import_blocks = awaitable(blocks.import_blocks)
    export_blocks = awaitable(blocks.export_blocks)
    copy_blocks = awaitable(blocks.copy_blocks)
    delete = awaitable(blocks.delete)


class AsyncIndexCache(AsyncCache):
    step = opens(AsyncIndexStep)
    write = awaitable(indexer.write)
    logits = awaitable(indexer.logits)
    select = awaitable(indexer.select)


class AsyncKVCache(AsyncCache):
    step = opens(AsyncKVStep)
    write = awaitable(attention.write)
    attend = awaitable(attention.attend)


class AsyncInlineIndexCache(Inline):
    logits = awaitable(indexer.logits)
    select = awaitable(indexer.select)


class AsyncInlineKVCache(Inline):
    attend = awaitable(attention.attend)


class AsyncClient(
    InlineCaches[AsyncInlineIndexCache, AsyncInlineKVCache], Connecting[AsyncTransport]
):
    """A connection to one server."""

    _opener = server.Opener(AsyncIndexCache, AsyncKVCache)
    _inline_index, _inline_kv = AsyncInlineIndexCache, AsyncInlineKVCache
    _transport_class = AsyncTransport

    info = awaitable(server.info)
    create_index_cache = awaitable(_opener.create_index_cache)
    create_kv_cache = awaitable(_opener.create_kv_cache)
    index_cache = awaitable(_opener.index_cache)
    kv_cache = awaitable(_opener.kv_cache)
    list_caches = awaitable(server.list_caches)
    delete_cache = awaitable(server.delete_cache)

    async def close(self) -> None:
        """Disconnects. Caches stay on the server."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
