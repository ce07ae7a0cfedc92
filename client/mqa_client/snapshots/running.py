"""Runs a transfer, blocking or with await.

A transfer is written once, as a generator that yields its slow actions: calls on a cache, and work
on a file. With asyncio, an action that blocks runs on a thread, so that the event loop goes on.
"""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Generator
from contextlib import closing
from functools import wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

from mqa_client.calling import typed_errors
from mqa_client.errors import InvalidArgument

P = ParamSpec("P")
T = TypeVar("T")
Transfer: TypeAlias = Generator[Callable[[], object], None, T]


def blocking_transfer(transfer: Callable[P, Transfer[T]]) -> Callable[P, T]:
    @wraps(transfer)
    def method(*args: P.args, **kwargs: P.kwargs) -> T:
        results: list[T] = []
        with typed_errors(), closing(_keeping(transfer(*args, **kwargs), results)) as actions:
            for action in actions:
                if inspect.iscoroutinefunction(action):
                    raise InvalidArgument("target is of an AsyncClient; it must be of a Client")
                action()
        return results[0]

    return method


def awaitable_transfer(transfer: Callable[P, Transfer[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    @wraps(transfer)
    async def method(*args: P.args, **kwargs: P.kwargs) -> T:
        results: list[T] = []
        with typed_errors(), closing(_keeping(transfer(*args, **kwargs), results)) as actions:
            for action in actions:
                await (action() if inspect.iscoroutinefunction(action) else _on_thread(action))
        return results[0]

    return method


def _keeping(transfer: Transfer[T], results: list[T]) -> Transfer[None]:
    results.append((yield from transfer))


async def _on_thread(action: Callable[[], object]) -> None:
    """A thread cannot be cancelled. It must be done with the file before that is closed."""
    running = asyncio.ensure_future(asyncio.to_thread(action))
    try:
        await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise
