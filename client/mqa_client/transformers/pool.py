"""An attached model's caches on the server, and the sequences that hold their blocks."""

import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Any, TypeVar
from uuid import uuid4

from mqa_client.calls.blocks import Cache
from mqa_client.client import Client
from mqa_client.errors import InvalidArgument, MqaError, NotFound, OutOfBlocks
from mqa_client.families.compressor import CompressorCache
from mqa_client.sequences import Sequences, SequenceStep

C = TypeVar("C", bound=Cache)


@dataclass(frozen=True)
class Sizes:
    """`attach`'s arguments of the same names."""

    max_tokens: int
    max_sequences: int
    chunk_tokens: int
    speculative_tokens: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 0 if name == "speculative_tokens" else 1
            if type(value) is not int or value < least:
                raise InvalidArgument(f"{name} is {value!r}; it must be an integer from {least} up")

    def blocks(self, block_tokens: int, window: int | None) -> int:
        blocks = ceil(self.max_tokens / block_tokens)
        if window is None:
            return blocks
        # A window that starts in mid-block takes one block more, and so do a step's new tokens.
        for_each = ceil((window + self.speculative_tokens) / block_tokens) + 2
        return min(blocks, self.max_sequences * for_each + ceil(self.chunk_tokens / block_tokens))


class Pool:
    """Add all the caches first, and then use `sequences`."""

    def __init__(
        self, client: Client, sizes: Sizes, prefix: str, idle_seconds: float | None
    ) -> None:
        self.client, self.sizes = client, sizes
        self.lock = threading.RLock()
        """Held during a pass, so that threads take turns with the model."""
        self._prefix, self._idle_seconds = f"{prefix}-{uuid4().hex[:12]}", idle_seconds
        self._caches: list[Cache] = []
        self._names: list[str] = []
        """Of the caches to delete. One whose creation got no reply may exist too."""
        self._windows: dict[Cache, int] = {}
        self._ratios: dict[Cache, int] = {}
        self._released: list[int] = []

    def add_cache(
        self,
        create: Callable[..., C],
        *,
        block_tokens: int = 64,
        window: int | None = None,
        ratio: int = 1,
        **spec: Any,
    ) -> C:
        """A cache with a key for every `ratio` tokens, which keeps only the `window` if given."""
        blocks = self.sizes.blocks(block_tokens, window)
        cache = self._create(create, num_blocks=blocks, block_size=block_tokens // ratio, **spec)
        if window is not None:
            self._windows[cache] = window
        if ratio > 1:
            self._ratios[cache] = ratio
        return cache

    def add_state(self, **spec: int) -> CompressorCache:
        return self._create(
            self.client.create_compressor_cache,
            num_blocks=2 * self.sizes.max_sequences,  # A long step works on a copy of the state.
            speculative_tokens=self.sizes.speculative_tokens,
            **spec,
        )

    def _create(self, create: Callable[..., C], **spec: Any) -> C:
        self._names.append(name := f"{self._prefix}-{len(self._caches)}")
        self._caches.append(cache := create(name, **spec, idle_seconds=self._idle_seconds))
        return cache

    def delete(self) -> None:
        """If it fails, another call goes on where it stopped."""
        self._caches.clear()
        while self._names:
            with suppress(NotFound):  # The server has restarted, or has freed it as idle.
                self.client.delete_cache(self._names[-1])
            self._names.pop()

    @cached_property
    def sequences(self) -> Sequences:
        return Sequences(
            *self._caches,
            windows=self._windows,
            ratios=self._ratios,
            speculative_tokens=self.sizes.speculative_tokens,
        )

    def release(self, sequences: Iterable[int]) -> None:
        """Frees them before the next step. A finalizer may call this, as it takes no lock."""
        self._released.extend(sequences)

    @contextmanager
    def step(self, new_tokens: Mapping[int, int]) -> Iterator[SequenceStep]:
        if not self._caches:
            raise MqaError("the model was detached while this pass waited for its turn")
        self._free_released()
        try:
            with ExitStack() as stack:
                yield self._enter_step(stack, new_tokens)
        except OutOfBlocks as error:
            limits = f"max_tokens={self.sizes.max_tokens}, max_sequences={self.sizes.max_sequences}"
            error.add_note(f"attach has {limits}. Raise them, or drop the caches that you hold.")
            raise

    def _enter_step(self, stack: ExitStack, new_tokens: Mapping[int, int]) -> SequenceStep:
        with suppress(OutOfBlocks):
            return stack.enter_context(self.sequences.step(new_tokens))
        gc.collect()  # A reference cycle may be all that keeps a finished batch alive.
        self._free_released()
        return stack.enter_context(self.sequences.step(new_tokens))

    def _free_released(self) -> None:
        while self._released:
            with suppress(InvalidArgument):  # An interrupt has left its step open.
                self.sequences.free(self._released.pop())
