"""The client of mqa-server. It needs neither torch nor Triton."""

from mqa_client.access import Tls
from mqa_client.blocks import Blocks
from mqa_client.calls.indexer import IndexerArguments
from mqa_client.client import AsyncClient, Client
from mqa_client.errors import (
    AlreadyExists,
    DeadlineExceeded,
    InvalidArgument,
    MqaError,
    NotFound,
    ResourceExhausted,
    StaleHandle,
    Unauthenticated,
    Unavailable,
    Unsupported,
)
from mqa_client.families.attention import (
    AsyncInlineKVCache,
    AsyncKVCache,
    AsyncKVStep,
    InlineKVCache,
    KVCache,
    KVStep,
)
from mqa_client.families.indexer import (
    AsyncIndexCache,
    AsyncIndexStep,
    AsyncInlineIndexCache,
    IndexCache,
    IndexStep,
    InlineIndexCache,
)
from mqa_client.merging import MergedAttention, MergedTopK, merge_attention, merge_top_k
from mqa_client.overlap import Pending
from mqa_client.placement import place_sequence, rank_pods
from mqa_client.results import (
    AttendResult,
    AttentionKernel,
    CacheInfo,
    CallShape,
    Exclusion,
    IndexCacheSpec,
    IndexFormat,
    KVCacheSpec,
    Limits,
    LogitsResult,
    SelectResult,
    ServerInfo,
    Timings,
)
from mqa_client.splitting import ContextSplit

__all__ = [
    "AlreadyExists",
    "AsyncClient",
    "AsyncIndexCache",
    "AsyncIndexStep",
    "AsyncInlineIndexCache",
    "AsyncInlineKVCache",
    "AsyncKVCache",
    "AsyncKVStep",
    "AttendResult",
    "AttentionKernel",
    "Blocks",
    "CacheInfo",
    "CallShape",
    "Client",
    "ContextSplit",
    "DeadlineExceeded",
    "Exclusion",
    "IndexCache",
    "IndexCacheSpec",
    "IndexFormat",
    "IndexStep",
    "IndexerArguments",
    "InlineIndexCache",
    "InlineKVCache",
    "InvalidArgument",
    "KVCache",
    "KVCacheSpec",
    "KVStep",
    "Limits",
    "LogitsResult",
    "MergedAttention",
    "MergedTopK",
    "MqaError",
    "NotFound",
    "Pending",
    "ResourceExhausted",
    "SelectResult",
    "ServerInfo",
    "StaleHandle",
    "Timings",
    "Tls",
    "Unauthenticated",
    "Unavailable",
    "Unsupported",
    "merge_attention",
    "merge_top_k",
    "place_sequence",
    "rank_pods",
]
