"""Runs the replicas' steps in turn from one queue, and moves the requests of any that is lost."""

import logging
from collections import deque
from collections.abc import Generator, Iterator

from examples.scheduler.replica import Replica, Request
from mqa_client import DeadlineExceeded, StaleHandle, Unavailable

log = logging.getLogger(__name__)

SERVER_LOST = (Unavailable, DeadlineExceeded, StaleHandle)
"""The server has died, hangs, or has restarted with no caches."""


class Scheduler:
    def __init__(self, replicas: list[Replica]) -> None:
        self.replicas = list(replicas)
        self.waiting: deque[Request] = deque()
        self._steps: dict[Replica, Generator[None, None, list[Request]]] = {}

    def submit(self, prompt: list[int], new_tokens: int) -> Request:
        """Requests may also be submitted while `run` is being read."""
        room = min(replica.capacity for replica in self.replicas)
        if not prompt or new_tokens < 1 or len(prompt) + new_tokens > room:
            raise ValueError(
                f"the request has {len(prompt)} prompt tokens and {new_tokens} new ones; "
                f"it must have at least 1 of each, and at most {room} in all"
            )
        self.waiting.append(request := Request(list(prompt), len(prompt) + new_tokens))
        return request

    def run(self) -> Iterator[Request]:
        """Yields each request as it finishes.

        Each replica advances by one layer at a time, so the model works on one's batch while the
        other servers attend. That overlap needs no threads.
        """
        while self.waiting or any(replica.running for replica in self.replicas):
            if not self.replicas:
                raise Unavailable(f"every server is lost, with {len(self.waiting)} requests left")
            for replica in list(self.replicas):
                yield from self._advance(replica)

    def _advance(self, replica: Replica) -> list[Request]:
        step = self._steps.pop(replica, None) or replica.step(self.waiting)
        try:
            next(step)
            self._steps[replica] = step
        except StopIteration as ended:
            return ended.value
        except SERVER_LOST as error:
            # Only keys are lost. Another server makes them again from the requests' tokens.
            log.warning(
                "Lost %s (%s). Moving %d requests.", replica.name, error, len(replica.running)
            )
            self.waiting.extendleft(reversed(replica.running.values()))
            self.replicas.remove(replica)
        return []
