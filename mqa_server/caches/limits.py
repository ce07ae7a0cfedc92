"""What the server refuses to exceed."""

from dataclasses import dataclass

from mqa_kernels import MAX_CONTEXT, MAX_K, MAX_SPLIT_KV
from mqa_server.errors import check_limit


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_request_bytes: int
    max_reply_bytes: int
    max_rows: int
    max_cache_bytes: int
    max_caches: int
    max_scratch_bytes: int
    max_queue: int
    max_queue_bytes: int
    max_streams: int
    lane_bytes: int
    max_split_kv: int = MAX_SPLIT_KV
    max_k: int = MAX_K
    max_context: int = MAX_CONTEXT

    def check_reply(self, size: int) -> int:
        check_limit("the reply's size in bytes", size, "max_reply_bytes", self.max_reply_bytes)
        return size

    def check_scratch(self, size: int) -> None:
        what = "the call's working memory in bytes"
        check_limit(what, size, "max_scratch_bytes", self.max_scratch_bytes)
