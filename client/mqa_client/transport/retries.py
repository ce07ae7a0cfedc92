"""Which calls are sent again, and when."""

import random
import time

import grpc

from mqa_client.calling import Rpc
from mqa_client.errors import Unavailable, from_rpc_error
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.steps import layer_tensor_owners

_WRITES = (pb.WriteRequest, pb.ImportBlocksRequest, pb.CopyBlocksRequest)
_PAUSES = (0.1, 0.3, 1.0)
"""Together they outlast the channel's longest wait between attempts to reconnect."""
_RANDOM = random.SystemRandom()


def is_write(rpc: Rpc) -> bool:
    if not rpc.tensors or isinstance(rpc.request, _WRITES):
        return isinstance(rpc.request, _WRITES)
    return "append" in map(layer_tensor_owners(rpc.request.DESCRIPTOR).get, rpc.tensors)


def _changes_the_caches(rpc: Rpc) -> bool:
    """Under `exist_ok`, a second attempt finds what the first has made."""
    if isinstance(rpc.request, pb.CreateCacheRequest):
        return not rpc.request.exist_ok
    return isinstance(rpc.request, pb.DeleteCacheRequest)


def deadline_after(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


class Retries:
    """A call that changes something is never repeated: its first attempt may have landed."""

    def __init__(self, rpc: Rpc, limit: int) -> None:
        self.rpc = rpc
        """The next attempt, with the time that is left for it."""
        self._limit = limit
        self._made = 0
        self._deadline = deadline_after(rpc.timeout)

    def pause_after(self, error: grpc.RpcError | Unavailable) -> float:
        """Seconds to wait before the next attempt. Raises `error` if there is to be none."""
        typed = from_rpc_error(error) if isinstance(error, grpc.RpcError) else error
        pause = _PAUSES[min(self._made, len(_PAUSES) - 1)] * _RANDOM.uniform(1, 1.2)
        left = None if self._deadline is None else self._deadline - time.monotonic() - pause
        if (
            not isinstance(typed, Unavailable)
            or is_write(self.rpc)
            or _changes_the_caches(self.rpc)
            or self._made == self._limit
            or (left is not None and left <= 0)
        ):
            raise error
        self._made += 1
        self.rpc = self.rpc._replace(timeout=left)
        return pause
