"""Keeps a write whose caller gave up on it from landing after that caller's next one.

A deadline cannot do this: the server's clock for a call starts only when the call arrives.
"""

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.steps import MAX_ABANDONED
from mqa_kernels import InvalidArgument
from mqa_kernels.checks import check_int
from mqa_server.errors import Cancelled

_REMEMBERED = 2**16


class Fences:
    """Only the call that has the device may use this."""

    def __init__(self) -> None:
        self._abandoned: dict[int, None] = {}  # A set that knows which is oldest.

    def admit(self, fence: pb.Fence) -> None:
        if fence.id and fence.id in self._abandoned:
            raise Cancelled("the caller gave up on this call, and has written since")
        if fence.abandoned:
            check_int("the length of fence.abandoned", len(fence.abandoned), 0, MAX_ABANDONED)
            if fence.id and fence.id in fence.abandoned:  # It would stop itself half-way.
                raise InvalidArgument(f"fence.abandoned holds {fence.id}, the call's own fence.id")
            self._abandoned.update(dict.fromkeys(fence.abandoned))
            while len(self._abandoned) > _REMEMBERED:
                del self._abandoned[next(iter(self._abandoned))]
