"""Continuous batching on one server, with chunked prefill, prefix reuse and preemption."""

from collections import Counter, deque
from collections.abc import Generator
from dataclasses import dataclass

from examples.scheduler.model import Model
from mqa_client import KVCache, Sequences


@dataclass(eq=False)
class Request:
    """It holds all that is needed to go on, so any server can take it over."""

    tokens: list[int]
    """The prompt, and then the generated tokens."""
    final_length: int


class Replica:
    """One server's cache, and the requests that are running on it."""

    def __init__(self, name: str, model: Model, cache: KVCache, token_budget: int) -> None:
        self.name, self.model, self.token_budget = name, model, token_budget
        self.sequences = Sequences(cache)
        self.capacity = cache.info.num_blocks * cache.info.spec.block_size
        self.running: dict[int, Request] = {}
        """By sequence, oldest first."""
        self.counts: Counter[str] = Counter()

    def step(self, waiting: deque[Request]) -> Generator[None, None, list[Request]]:
        """One forward pass. It yields while the server attends, and returns finished requests."""
        if not (batch := self._schedule(waiting)):
            return []
        model = self.model
        x = model.embeddings[[token for n in batch for token in self._uncached(n)[: batch[n]]]]
        with self.sequences.step(batch) as step:
            positions, last_rows = step.positions, step.cu_seqlens_q[1:] - 1
            for layer in range(model.layers):
                inputs = model.before_attention(layer, x, positions)
                pending = step.submit.attend(layer=layer, **inputs)
                yield
                x = model.after_attention(layer, x, pending.result().output)

        finished = []
        for sequence, token in zip(batch, model.logits(x[last_rows]).argmax(-1), strict=True):
            if self._uncached(sequence):  # More of its prompt is to come.
                continue
            (request := self.running[sequence]).tokens.append(int(token))
            self.counts["generated"] += 1
            if len(request.tokens) == request.final_length:
                finished.append(self._release(sequence))
        return finished

    def _schedule(self, waiting: deque[Request]) -> dict[int, int]:
        """The new tokens of each sequence. Running requests come first, then waiting ones."""
        while not self.sequences.fits(self._backlog()):
            waiting.appendleft(self._release(next(reversed(self.running))))
            self.counts["preempted"] += 1
        while waiting and sum(self._backlog().values()) < self.token_budget:
            if not self._admit(waiting[0]):
                break
            waiting.popleft()

        batch, budget = {}, self.token_budget
        for sequence, count in self._backlog().items():
            if count := min(count, budget):
                batch[sequence] = count
                budget -= count
        return batch

    def _admit(self, request: Request) -> bool:
        """Only if all its tokens fit, so that no prefill is preempted by its own next chunk."""
        sequence = self.sequences.new(request.tokens)
        self.running[sequence] = request
        if not self.sequences.fits(self._backlog()):
            self._release(sequence)
            return False
        self.counts["reused"] += self.sequences.length(sequence)
        return True

    def _release(self, sequence: int) -> Request:
        """Its blocks stay cached until they are needed, for when it resumes or has a next turn."""
        request = self.running.pop(sequence)
        self.sequences.set_tokens(sequence, request.tokens)
        self.sequences.free(sequence)
        return request

    def _backlog(self) -> dict[int, int]:
        """How many tokens each sequence has yet to store: 1 once it is decoding."""
        return {n: len(x.tokens) - self.sequences.length(n) for n, x in self.running.items()}

    def _uncached(self, sequence: int) -> list[int]:
        return self.running[sequence].tokens[self.sequences.length(sequence) :]
