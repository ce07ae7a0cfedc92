"""The families of caches. Each module has a description, cache classes and client methods."""

from mqa_client.families import attention, indexer, latent

FAMILIES = (indexer.FAMILY, attention.FAMILY, latent.FAMILY)


class Methods(indexer.Methods, attention.Methods, latent.Methods): ...


class AsyncMethods(indexer.AsyncMethods, attention.AsyncMethods, latent.AsyncMethods): ...
