"""Keeps a write whose caller gave up on it from landing after that caller's next one.

A deadline cannot do this: the server's clock for a call starts only when the call arrives.
"""

from typing import NamedTuple

from mqa_server.errors import Cancelled

_REMEMBERED = 2**16


class Fence(NamedTuple):
    id: int
    abandoned: tuple[int, ...]
    """The ids of the caller's earlier writes that got no reply."""


class Fences:
    """Only the call that holds the device may use this."""

    def __init__(self) -> None:
        self._abandoned: dict[int, None] = {}  # A set that knows which is oldest.

    def admit(self, fence: Fence) -> None:
        if fence.id and fence.id in self._abandoned:
            raise Cancelled("the caller gave up on this call, and has written since")
        self._abandoned.update(dict.fromkeys(fence.abandoned))
        while len(self._abandoned) > _REMEMBERED:
            del self._abandoned[next(iter(self._abandoned))]
