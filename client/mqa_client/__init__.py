"""The client of mqa-server. It needs neither torch nor Triton."""

from mqa_client.async_client import (
    AsyncClient,
    AsyncIndexCache,
    AsyncInlineIndexCache,
    AsyncInlineKVCache,
    AsyncKVCache,
)
from mqa_client.calls.indexer import IndexerArguments
from mqa_client.client import Client, IndexCache, InlineIndexCache, InlineKVCache, KVCache
from mqa_client.errors import (
    AlreadyExists,
    DeadlineExceeded,
    InvalidArgument,
    MqaError,
    NotFound,
    ResourceExhausted,
    StaleHandle,
    Unavailable,
)
from mqa_client.results import (
    AttendResult,
    AttentionKernel,
    CacheInfo,
    IndexCacheSpec,
    IndexFormat,
    KVCacheSpec,
    Limits,
    LogitsResult,
    SelectResult,
    ServerInfo,
    Timings,
)

__all__ = [
    "AlreadyExists",
    "AsyncClient",
    "AsyncIndexCache",
    "AsyncInlineIndexCache",
    "AsyncInlineKVCache",
    "AsyncKVCache",
    "AttendResult",
    "AttentionKernel",
    "CacheInfo",
    "Client",
    "DeadlineExceeded",
    "IndexCache",
    "IndexCacheSpec",
    "IndexFormat",
    "IndexerArguments",
    "InlineIndexCache",
    "InlineKVCache",
    "InvalidArgument",
    "KVCache",
    "KVCacheSpec",
    "Limits",
    "LogitsResult",
    "MqaError",
    "NotFound",
    "ResourceExhausted",
    "SelectResult",
    "ServerInfo",
    "StaleHandle",
    "Timings",
    "Unavailable",
]
