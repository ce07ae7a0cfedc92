"""The families of caches. Each module has a description, cache classes and client methods."""

from mqa_client.families import attention, compressor, indexer, latent

FAMILIES = (indexer.FAMILY, attention.FAMILY, latent.FAMILY, compressor.FAMILY)


class Methods(indexer.Methods, attention.Methods, latent.Methods, compressor.Methods): ...


class AsyncMethods(
    indexer.AsyncMethods, attention.AsyncMethods, latent.AsyncMethods, compressor.AsyncMethods
): ...
