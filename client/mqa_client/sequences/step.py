"""A step of sequences. Its `with` block is a transaction: all new tokens are kept, or none."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from mqa_client.calls.blocks import AsyncCache
from mqa_client.errors import InvalidArgument, MqaError
from mqa_client.handles import Resident
from mqa_client.sequences.batch import Batch
from mqa_client.sequences.calls import CacheCalls, Submitted
from mqa_client.sequences.checks import not_one_of
from mqa_client.sequences.ledger import Ledger, Reservation
from mqa_client.wire.tensors import Array


class _Routed:
    """Passes each kernel call to the one cache that has it."""

    _caches: list[Any]

    def __getitem__(self, cache: Resident) -> CacheCalls:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Callable[..., Any]:
        owners = [] if name.startswith("_") else [x for x in self._caches if hasattr(x, name)]
        if not owners:
            raise AttributeError(f"none of the step's caches has a call named {name!r}")
        if len(owners) > 1:
            raise InvalidArgument(f"{owners} all have {name}; choose one with step[cache].{name}")
        call: Callable[..., Any] = getattr(self[owners[0]], name)
        vars(self)[name] = call  # Later layers find it without this search.
        return call


class _Submitter(_Routed):
    def __init__(self, step: "SequenceStep") -> None:
        self._step, self._caches = step, step._caches

    def __getitem__(self, cache: Resident) -> CacheCalls:
        return self._step[cache].submit


class SequenceStep(_Routed):
    """Has the calls of its caches' steps: `attend`, `select`, `select_attend` and so on.

    `step[cache]` has those of one cache, for when several have the same call.
    """

    def __init__(self, ledger: Ledger, new_tokens: Mapping[int, int]) -> None:
        self._ledger, self._new_tokens, self._caches = ledger, new_tokens, ledger.with_steps
        self._reservation: Reservation | None = None
        self._calls: dict[Resident, CacheCalls] = {}
        self._cache_steps: list[Any] = []
        self._uncollected: list[Submitted] = []
        self._has_ended = False

    @property
    def positions(self) -> Array:
        """Of each row's token in its sequence, as RoPE needs them."""
        return self._batch().positions.copy()

    @property
    def cu_seqlens_q(self) -> Array:
        """Each sequence's first row, and then the number of rows."""
        return self._batch().cu_seqlens_q

    @property
    def submit(self) -> _Routed:
        """`step.submit.attend(...)` starts `step.attend(...)`, and returns a `Pending`."""
        return _Submitter(self)

    def batch(self, cache: Resident | None = None) -> dict[str, Array]:
        """The tables, lengths and slots of a cache, by default the first, for calls of your own."""
        arguments = self._arguments(self._caches[0] if cache is None else cache)
        return arguments | {"context_lens": arguments["context_lens"].copy()}

    def __getitem__(self, cache: Any) -> CacheCalls:
        if not isinstance(cache, Resident) or cache not in self._calls:
            arguments = self._arguments(cache)
            self._cache_steps.append(step := cache.step(**arguments))
            window = getattr(self._ledger.tables_of[cache], "window", None)
            self._calls[cache] = CacheCalls(step, window, self._uncollected)
        return self._calls[cache]

    def __enter__(self) -> Self:
        reservation = self._reserve(is_async=False)
        try:
            for cache, ids in reservation.copies():
                cache.copy_blocks(**ids)
        except BaseException:
            self._end(self._ledger.roll_back)
            raise
        return self

    async def __aenter__(self) -> Self:
        reservation = self._reserve(is_async=True)
        try:
            for cache, ids in reservation.copies():
                await cache.copy_blocks(**ids)
        except BaseException:
            self._end(self._ledger.roll_back)
            raise
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        outcome = self._ledger.roll_back
        try:
            if error_type is None:
                for pending in list(self._uncollected):
                    pending.result()
                outcome = self._ledger.commit
        finally:
            self._end(outcome)

    async def __aexit__(self, *error: object) -> None:
        self.__exit__(*error)

    def _reserve(self, is_async: bool) -> Reservation:
        if is_async != isinstance(self._caches[0], AsyncCache):
            statement = "with" if is_async else "async with"
            raise MqaError(f"a step of {self._caches[0]!r} must be opened by `{statement}`")
        if self._reservation is not None or self._has_ended:
            raise MqaError("the step has been opened before; ask `Sequences` for another")
        self._reservation = self._ledger.reserve(self._new_tokens)
        return self._reservation

    def _end(self, outcome: Callable[[Reservation], None]) -> None:
        """`outcome` commits the step or rolls it back."""
        self._has_ended = True
        while self._uncollected:
            self._uncollected.pop().cancel()
        while self._cache_steps:
            self._cache_steps.pop().__exit__()
        self._calls.clear()
        reservation, self._reservation = self._reservation, None
        if reservation is not None:
            outcome(reservation)

    def _batch(self) -> Batch:
        if self._reservation is None:
            raise MqaError("the step is not open; use it inside its `with` block")
        return self._reservation.batch

    def _arguments(self, cache: Resident) -> dict[str, Array]:
        if cache not in self._caches:
            raise not_one_of("cache", cache, self._caches)
        return self._ledger.arguments(self._batch(), cache)
