"""When a cache was last used, and whether its idle time has run out."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from time import monotonic, time


class Usage:
    def __init__(self, idle_seconds: float | None) -> None:
        self.idle_seconds = idle_seconds
        """The cache is freed after so long without a call. None means never."""
        self.last_call = monotonic()
        self.calls_under_way: set[object] = set()
        """Many threads change it. Unlike a counter, a set needs no lock for that."""
        self.is_shared = False
        """Whether a later caller has got the cache through `exist_ok`."""

    @property
    def last_used(self) -> float:
        """As a Unix time."""
        return time() - (0 if self.calls_under_way else monotonic() - self.last_call)

    def has_expired_by(self, moment: float) -> bool:
        if self.idle_seconds is None or self.calls_under_way:
            return False
        return self.last_call + self.idle_seconds <= moment


@contextmanager
def in_use(usages: Collection[Usage]) -> Iterator[None]:
    """Around a call, which may wait or compile for longer than its caches' idle time."""
    call = object()
    for usage in usages:
        usage.calls_under_way.add(call)
    try:
        yield
    finally:
        for usage in usages:
            usage.last_call = monotonic()
            usage.calls_under_way.discard(call)
