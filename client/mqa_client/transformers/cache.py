"""What transformers sees of a batch whose keys are on the server."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any, NoReturn

import numpy as np
from torch import Tensor, arange, as_tensor
from transformers import Cache, CacheLayerMixin, DynamicCache

from mqa_client.errors import InvalidArgument, MqaError
from mqa_client.transformers.pool import Pool
from mqa_client.wire.tensors import Array


class ServedLayer(CacheLayerMixin):  # type: ignore[misc]
    """Stands for all layers of a `Cache`, since they share one sequence for each row of the batch.

    transformers counts columns, padding included. The server stores only the real tokens.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self.pool = pool
        self.sequences: list[int] = []
        self.mask: Array = np.ones((0, 0), bool)
        """`[batch, columns]`, true where the server has a token."""

    @classmethod
    def of(cls, cache: Cache, pool: Pool) -> "ServedLayer":
        """Takes over an empty cache in place, because its owner may keep it for another turn."""
        first = next(iter(cache.layers), None)
        if isinstance(first, cls):
            if first.pool is not pool:
                raise InvalidArgument("the cache belongs to another call of attach")
            return first
        if type(cache) is not DynamicCache or cache.offloading:
            kind = "offloaded" if cache.offloading else f"a {type(cache).__name__}"
            raise NotImplementedError(f"the cache is {kind}; it must be a plain DynamicCache")
        if length := cache.get_seq_length():
            raise NotImplementedError(f"the cache holds {length} local tokens; it must start empty")
        layer = cls(pool)
        cache.layers, cache.layer_class_to_replicate = [layer], None
        return layer

    @contextmanager
    def extending(self, mask: Array) -> Iterator[None]:
        """Grows to `mask`, as the caller appends its new tokens. An error takes those back."""
        if not self.get_seq_length():
            self._replace([self.pool.sequences.new() for _ in mask], mask[:, :0])
        self._take_back_failed_pass()
        past = mask[:, : self.get_seq_length()]
        if not np.array_equal(past, self.mask):
            self._check_only_ends_are_masked(past)
            self._truncate(past)
        try:
            yield
        except BaseException:
            with suppress(MqaError):  # The next pass reports it.
                self._take_back_failed_pass()
            raise
        self.mask = mask

    def lengths(self) -> Array:
        """How many tokens the server has of each row."""
        return np.array([*map(self.pool.sequences.length, self.sequences)])

    def _take_back_failed_pass(self) -> None:
        if np.array_equal(self.lengths(), self.mask.sum(axis=1)):
            return
        try:
            self._truncate(self.mask)
        except InvalidArgument as error:
            raise MqaError(
                "an earlier pass failed, and has gone too far to be taken back; "
                "call the cache's reset(), and give the whole text again"
            ) from error

    def _check_only_ends_are_masked(self, past: Array) -> None:
        """A second turn may mask the filler that `generate` put after a row's end token."""
        if len(past) != len(self.mask):
            raise InvalidArgument(f"the batch has {len(past)} rows; its cache has {len(self.mask)}")
        kept = self.mask & (self.mask.cumsum(axis=1) <= past.sum(axis=1, keepdims=True))
        if len(changed := np.argwhere(past != kept)):
            raise NotImplementedError(
                f"attention_mask{changed[0].tolist()} has changed since that column was cached; "
                "only a row's last tokens can be masked afterwards"
            )

    def _truncate(self, mask: Array) -> None:
        """Cuts a copy, so that all rows stay as they were if one is refused."""
        cut = deepcopy(self)
        for sequence, length in zip(cut.sequences, mask.sum(axis=1).tolist(), strict=True):
            self.pool.sequences.truncate(sequence, length)
        self.sequences, cut.sequences, self.mask = cut.sequences, self.sequences, mask

    def _replace(self, sequences: list[int], mask: Array) -> None:
        self.pool.release(set(self.sequences).difference(sequences))
        self.sequences, self.mask = sequences, mask

    def crop(self, tokens_to_remove: int) -> None:
        """Drops the last `-tokens_to_remove` columns, such as rejected draft tokens."""
        if tokens_to_remove > 0:
            raise InvalidArgument(f"tokens_to_remove is {tokens_to_remove}; it must be 0 or less")
        if tokens_to_remove:
            self._truncate(self.mask[:, : int(tokens_to_remove)])

    def batch_select_indices(self, indices: Tensor) -> None:
        """A row that is chosen again is forked, so beams share their common blocks."""
        if not self.get_seq_length():
            return
        rows = np.arange(len(self.mask))[as_tensor(indices).tolist()]
        chosen: list[int] = []
        for sequence in (self.sequences[row] for row in rows):
            chosen.append(self.pool.sequences.fork(sequence) if sequence in chosen else sequence)
        self._replace(chosen, self.mask[rows])

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(arange(len(self.mask)).repeat_interleave(repeats))

    def __deepcopy__(self, _memo: object) -> "ServedLayer":
        """The copy shares its blocks, which is how transformers' users reuse a prompt."""
        copy = ServedLayer(self.pool)
        copy._replace([*map(self.pool.sequences.fork, self.sequences)], self.mask)
        return copy

    def reset(self) -> None:
        self._replace([], np.ones((0, 0), bool))

    def __del__(self) -> None:
        self.pool.release(self.sequences)

    def get_seq_length(self) -> int:
        return int(self.mask.shape[1])

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise MqaError("the cache's keys were stored on a server; it works only inside its attach")

    lazy_initialization = update
