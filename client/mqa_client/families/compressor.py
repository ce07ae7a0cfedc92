"""Compressor caches, which hold the state of DeepSeek V4's compressors."""

from mqa_client.calling import Call, Connected, awaitable, blocking
from mqa_client.calls import server
from mqa_client.calls.blocks import AsyncCache, Cache
from mqa_client.handles import Family, returning
from mqa_client.results import CacheInfo, CompressorCacheSpec

FAMILY = Family(CompressorCacheSpec, dtype_field="dtype", converts_layouts=False)


def create_compressor_cache(
    client: Connected,
    name: str,
    *,
    layers: int,
    num_blocks: int,
    ratio: int,
    head_dim: int = 512,
    speculative_tokens: int = 0,
    exist_ok: bool = False,
    idle_seconds: float | None = None,
    timeout: float | None = None,
) -> Call[CacheInfo]:
    """Allocates the state of a compressor. Each sequence takes one block, and need not clear it.

    Args:
        ratio: the tokens to an entry, 4 or 128.
        head_dim: 512, or 128 for the indexer's compressor.
        speculative_tokens: how many of a sequence's last tokens the next step may replace.
        exist_ok: if a cache has this name and matches, return it with its contents.
        idle_seconds: the server frees the cache once no call has used it for this long.
    """
    spec = FAMILY.message(ratio=ratio, head_dim=head_dim, speculative_tokens=speculative_tokens)
    return server.create_cache(
        FAMILY, name, spec, layers, num_blocks, (), exist_ok, idle_seconds, timeout
    )


def compressor_cache(
    client: Connected, name: str, *, timeout: float | None = None
) -> Call[CacheInfo]:
    """The compressor cache that has this name now."""
    return server.get_cache(FAMILY, name, timeout)


class CompressorCache(Cache):
    _family = FAMILY


class Methods:
    create_compressor_cache = blocking(returning(CompressorCache, create_compressor_cache))
    compressor_cache = blocking(returning(CompressorCache, compressor_cache))


class AsyncCompressorCache(AsyncCache):
    _family = FAMILY


class AsyncMethods:
    create_compressor_cache = awaitable(returning(AsyncCompressorCache, create_compressor_cache))
    compressor_cache = awaitable(returning(AsyncCompressorCache, compressor_cache))
