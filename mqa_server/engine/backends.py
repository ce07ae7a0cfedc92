"""Which back end serves a call: the fastest that has passed its self-check on this device.

Preparing a call only looks up earlier results. A kernel that has not been checked on this device is
checked first, through the device queue, and the call is then prepared again.
"""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from statistics import geometric_mean
from typing import Generic, NamedTuple, TypeVar

import torch

from mqa_kernels import Backend, Device, backends_for
from mqa_kernels.backends import choose_backend
from mqa_kernels.conformance import (
    Check,
    Reader,
    Variant,
    Verdict,
    WriteVariant,
    check_for,
    contenders,
    fastest_first,
    judge,
    race,
    workloads,
)
from mqa_server.engine.crash_record import CrashRecord
from mqa_server.errors import Excluded
from mqa_server.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

MAX_REMEMBERED = 4096


class SelfCheck(NamedTuple):
    variant: Variant
    forced: Backend | None


class Choice(NamedTuple):
    backend: Backend
    self_checks: tuple[SelfCheck, ...] = ()
    """If any are left to run, the back end is a stand-in, good only to validate the call."""


class Exclusion(NamedTuple):
    backend: Backend
    variant: str
    reason: str


class Backends:
    def __init__(
        self, device: Device, forced: Backend | None, metrics: Metrics, record: CrashRecord
    ) -> None:
        self._crashes = record
        self.forced = forced and device.backend(forced)
        self._device = device
        self._metrics = metrics
        self._verdicts = _Recent[tuple[Variant, Backend], Verdict]()
        # Keyed by layout and heads alone, so that no option of a call changes its rounding.
        self._rankings = _Recent[Hashable, Sequence[Backend]]()
        self.exclusion_count = 0
        """A choice holds for as long as this stays the same."""
        metrics.declare_backends(device.backends)

    def choose(self, variant: Variant, requested: Backend | None) -> Choice:
        """From what is known, on any thread. Raises if no back end is left."""
        check = SelfCheck(variant, requested or self.forced)
        stand_in = Choice(choose_backend(self._device, variant.layout, check.forced), (check,))
        if (order := self._order(check)) is None:
            return stand_in
        failures = []
        for backend in order:
            if (verdict := self._verdicts.get((variant, backend))) is None:
                return stand_in
            if verdict.passed:
                return Choice(backend)
            failures.append(f"{backend!r} failed its check ({verdict.failure})")
        who = f"backend is {check.forced!r}, which is" if check.forced else "every back end is"
        raise Excluded(
            f"{who} excluded on {self._device.name} for {variant}: {'; '.join(failures)}"
        )

    def run(self, check: SelfCheck) -> None:
        """Checks no more than `choose` needs. Only the call that holds the device may do this."""
        variant = check.variant
        checks = cache(partial(check_for, device=self._device))
        if (order := self._order(check)) is None:
            assert not isinstance(variant, WriteVariant)
            order = self._rank(variant.timed, checks)
        for backend in order:
            if self._passes(variant, backend, checks):
                log.info("back end chosen", extra={"backend": backend, "variant": str(variant)})
                break
        torch.cuda.empty_cache()

    def exclusions(self) -> list[Exclusion]:
        return [
            Exclusion(backend, str(variant), verdict.failure)
            for (variant, backend), verdict in self._verdicts.items()
            if verdict.failure is not None
        ]

    def _order(self, check: SelfCheck) -> Sequence[Backend] | None:
        """The back ends to try, or None if they must be timed first."""
        variant, forced = check
        if forced:
            return [forced]
        # Writes store the same bytes on every back end, and take next to no time.
        if isinstance(variant, WriteVariant) or len(contenders(self._device, variant.layout)) < 2:
            return backends_for(self._device, variant.layout)
        return self._rankings.get((variant.layout, variant.heads))

    def _passes(self, variant: Variant, backend: Backend, checks: Callable[..., Check]) -> bool:
        if (verdict := self._verdicts.get((variant, backend))) is None:
            name = f"{backend} on {variant}"
            if crash := self._crashes.earlier_crash(name):
                verdict = Verdict(failure=crash)
            else:
                with self._crashes.checking(name):
                    verdict = judge(checks(variant), backend, self._device)
            self._metrics.backend_checks.labels(backend, variant.family).inc()
            self._record(variant, backend, verdict)
        return verdict.passed

    def _record(self, variant: Variant, backend: Backend, verdict: Verdict) -> None:
        self._verdicts.put((variant, backend), verdict)
        if not verdict.passed:
            self.exclusion_count += 1
            self._metrics.backend_exclusions.labels(backend, variant.family).inc()
            fields = {"backend": backend, "variant": str(variant), "error": verdict.failure}
            log.error("back end excluded", extra=fields)

    def _rank(self, variant: Reader, checks: Callable[..., Check]) -> list[Backend]:
        """Those that pass, by speed. The rest follow: they may yet pass for another variant."""
        racing = contenders(self._device, variant.layout)
        passed = [backend for backend in racing if self._passes(variant, backend, checks)]
        if passed:
            passed = fastest_first(self._times(variant, passed))
        order = list(dict.fromkeys([*passed, *backends_for(self._device, variant.layout)]))
        self._rankings.put((variant.layout, variant.heads), order)
        return order

    def _times(self, variant: Reader, backends: list[Backend]) -> dict[Backend, float]:
        """The geometric mean of decode and prefill, for those that get both right."""
        laps: dict[Backend, list[float]] = {backend: [] for backend in backends}
        for workload in workloads(variant, self._device):
            for backend, (verdict, time) in race(workload, [*laps], self._device).items():
                if time is None:
                    self._record(variant, backend, verdict)
                    del laps[backend]
                else:
                    laps[backend].append(time)
        for backend, times in laps.items():
            fields = dict(zip(("decode_us", "prefill_us"), times, strict=True))
            log.info(
                "back end timed", extra={"backend": backend, "variant": str(variant), **fields}
            )
        return {backend: geometric_mean(times) for backend, times in laps.items()}


class _Recent(Generic[K, V]):
    """Forgets what was used least recently, because callers can invent shapes without end."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[K, V] = OrderedDict()

    def get(self, key: K) -> V | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: K, value: V) -> None:
        with self._lock:
            self._entries[key] = value
            if len(self._entries) > MAX_REMEMBERED:
                self._entries.popitem(last=False)

    def items(self) -> list[tuple[K, V]]:
        with self._lock:
            return list(self._entries.items())
