"""Sends a transfer's requests on two lanes: one moves bytes while the server runs the other's.

After an error no request starts, and the first error is raised once the other lane has finished.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator

from mqa_client.calling import Rpc


def send_overlapped(rpcs: Iterator[Rpc], send: Callable[[Rpc], object]) -> None:
    errors: list[BaseException] = []
    lock = threading.Lock()

    def following() -> Rpc | None:
        with lock:
            return None if errors else next(rpcs, None)

    def work() -> None:
        try:
            for rpc in iter(following, None):
                send(rpc)
        except BaseException as error:
            errors.append(error)

    (other := threading.Thread(target=work, name="mqa-transfer", daemon=True)).start()
    work()
    other.join()
    if errors:
        raise errors[0]


async def send_overlapped_async(
    rpcs: Iterator[Rpc], send: Callable[[Rpc], Awaitable[object]]
) -> None:
    errors: list[Exception] = []

    async def work() -> None:
        try:
            while not errors and (rpc := next(rpcs, None)) is not None:
                await send(rpc)
        except Exception as error:
            errors.append(error)

    await asyncio.gather(work(), work())
    if errors:
        raise errors[0]
