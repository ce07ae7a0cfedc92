"""The families of caches. Each module has a description, cache classes and client methods."""

from mqa_client.families import attention, indexer

FAMILIES = (indexer.FAMILY, attention.FAMILY)


class Methods(indexer.Methods, attention.Methods): ...


class AsyncMethods(indexer.AsyncMethods, attention.AsyncMethods): ...
