"""One cache's kernel calls in a step of sequences."""

from collections.abc import Callable
from typing import Any

from mqa_client.errors import MqaError
from mqa_client.overlap import Pending
from mqa_client.sequences.checks import integer


class Submitted(Pending[Any]):
    """A pending call that its step waits for, since it uses blocks that the step may release."""

    def __init__(self, pending: Pending[Any], uncollected: dict["Submitted", None]) -> None:
        self._pending, self._uncollected = pending, uncollected
        uncollected[self] = None

    def result(self) -> Any:
        self._uncollected.pop(self, None)
        return self._pending.result()

    def cancel(self) -> None:
        """As dropping it would: its append may be stored, but never after a later write."""
        self._uncollected.pop(self, None)
        pending = self._pending
        with pending._lock:
            if (call := pending._call) is not None:
                pending._call, pending._error = None, MqaError("the call's step failed")
                call.close()


class CacheCalls:
    """The calls of the cache's own step. `window` defaults to the cache's, and cannot exceed it."""

    def __init__(
        self,
        calls: Any,
        window: int | None,
        uncollected: dict[Submitted, None],
        is_submitter: bool = False,
    ) -> None:
        self._calls, self._window = calls, window
        self._uncollected, self._is_submitter = uncollected, is_submitter

    @property
    def submit(self) -> "CacheCalls":
        return CacheCalls(self._calls.submit, self._window, self._uncollected, is_submitter=True)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        call: Callable[..., Any] = getattr(self._calls, name)
        if self._window is not None:
            call = _within(self._window, call)
        if self._is_submitter:
            return lambda *args, **kwargs: Submitted(call(*args, **kwargs), self._uncollected)
        return call


def _within(limit: int, call: Callable[..., Any]) -> Callable[..., Any]:
    def windowed(*args: Any, window: int | None = None, **kwargs: Any) -> Any:
        window = limit if window is None or window is limit else integer("window", window, 1, limit)
        return call(*args, window=window, **kwargs)

    return windowed
