"""One cache's kernel calls in a step of sequences."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from mqa_client.errors import MqaError
from mqa_client.overlap import Pending
from mqa_client.sequences.checks import integer


class Submitted(Pending[Any]):
    """A pending call that its step waits for, since it uses blocks that the step may release."""

    def __init__(self, pending: Pending[Any], uncollected: list["Submitted"]) -> None:
        self._pending: Pending[Any] | None = pending
        self._uncollected = uncollected
        uncollected.append(self)

    def result(self) -> Any:
        if self._pending is None:
            raise MqaError("the call was cancelled, because its step failed")
        with suppress(ValueError):  # It has been collected before.
            self._uncollected.remove(self)
        return self._pending.result()

    def cancel(self) -> None:
        """Drops the call, whose append may then be stored, but never after a later write."""
        self._pending = None


class CacheCalls:
    """The calls of the cache's own step. `window` defaults to the cache's, and cannot exceed it."""

    def __init__(self, calls: Any, window: int | None, uncollected: list[Submitted]) -> None:
        self._calls, self._window, self._uncollected = calls, window, uncollected

    @cached_property
    def submit(self) -> "CacheCalls":
        return _SubmittedCalls(self._calls.submit, self._window, self._uncollected)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        call = vars(self)[name] = self._adapt(getattr(self._calls, name))
        return call

    def _adapt(self, call: Callable[..., Any]) -> Callable[..., Any]:
        if (limit := self._window) is None:
            return call

        def windowed(*args: Any, window: int | None = None, **kwargs: Any) -> Any:
            window = limit if window is None else integer("window", window, 1, limit)
            return call(*args, window=window, **kwargs)

        return windowed


class _SubmittedCalls(CacheCalls):
    def _adapt(self, call: Callable[..., Any]) -> Callable[..., Any]:
        submit, uncollected = super()._adapt(call), self._uncollected
        return lambda *args, **kwargs: Submitted(submit(*args, **kwargs), uncollected)
