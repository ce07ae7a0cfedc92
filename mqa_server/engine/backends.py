"""Which back end serves a call: the fastest that has passed its self-check on this device.

Preparing a call only looks up earlier results. A kernel that has not been checked on this device is
checked first, through the device queue, and the call is then prepared again.
"""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from statistics import geometric_mean
from typing import Generic, NamedTuple, TypeVar

import torch

from mqa_kernels import Backend, Device, backends_for
from mqa_kernels.backends import choose_backend
from mqa_kernels.conformance.families import check_for, workloads
from mqa_kernels.conformance.race import fastest_first, race, timed_backends
from mqa_kernels.conformance.results import Check, CheckResult, run_check
from mqa_kernels.conformance.variants import ReadVariant, Variant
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
    """Those still to run. While there are any, `backend` may be used only to validate the call."""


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
        self._results = _Recent[tuple[Variant, Backend], CheckResult]()
        # Keyed by layout and heads alone, so that no option of a call changes its rounding.
        self._rankings = _Recent[Hashable, Sequence[Backend]]()
        self.exclusion_count = 0
        """An earlier choice stays valid until this changes."""
        metrics.declare_backends(device.backends)

    def choose(self, variant: Variant, requested: Backend | None) -> Choice:
        """Only looks up earlier results, so any thread may call it. Raises if all have failed."""
        check = SelfCheck(variant, requested or self.forced)
        unchecked = Choice(choose_backend(self._device, variant.layout, check.forced), (check,))
        if (order := self._order(check)) is None:
            return unchecked
        failures = []
        for backend in order:
            if (result := self._results.get((variant, backend))) is None:
                return unchecked
            if not result.failure:
                return Choice(backend)
            failures.append(f"{backend!r} failed its check ({result.failure})")
        who = f"backend is {check.forced!r}, which is" if check.forced else "every back end is"
        raise Excluded(
            f"{who} excluded on {self._device.name} for {variant}: {'; '.join(failures)}"
        )

    def run(self, check: SelfCheck) -> None:
        """Checks no more than `choose` needs. Only the call that holds the device may do this."""
        variant, checks = check.variant, cache(partial(check_for, device=self._device))
        if (order := self._order(check)) is None:
            assert variant.timed is not None
            order = self._rank(variant.timed, checks)
        for backend in order:
            if self._passes(variant, backend, checks):
                log.info("back end chosen", extra={"backend": backend, "variant": str(variant)})
                break
        torch.cuda.empty_cache()

    def exclusions(self) -> list[Exclusion]:
        return [
            Exclusion(backend, str(variant), result.failure)
            for (variant, backend), result in self._results.items()
            if result.failure
        ]

    def _order(self, check: SelfCheck) -> Sequence[Backend] | None:
        """The back ends to try, or None if they must be timed first."""
        variant, forced = check
        if forced:
            return [forced]
        if (timed := variant.timed) is None or len(timed_backends(self._device, timed.layout)) < 2:
            return backends_for(self._device, variant.layout)
        return self._rankings.get((timed.layout, timed.heads))

    def _passes(self, variant: Variant, backend: Backend, checks: Callable[..., Check]) -> bool:
        if (result := self._results.get((variant, backend))) is None:
            name, crashes = f"{backend} on {variant}", self._crashes
            if crash := crashes.earlier_crash(name) or crashes.earlier_crash(f"timing {name}"):
                result = CheckResult(failure=crash)
            else:
                with crashes.checking(name):
                    result = run_check(checks(variant), backend, self._device)
            self._metrics.backend_checks.labels(backend, variant.label).inc()
            self._remember(variant, backend, result)
        return not result.failure

    def _remember(self, variant: Variant, backend: Backend, result: CheckResult) -> None:
        self._results.put((variant, backend), result)
        if result.failure:
            self.exclusion_count += 1
            self._metrics.backend_exclusions.labels(backend, variant.label).inc()
            fields = {"backend": backend, "variant": str(variant), "error": result.failure}
            log.error("back end excluded", extra=fields)

    def _rank(self, variant: ReadVariant, checks: Callable[..., Check]) -> list[Backend]:
        """Those that pass, by speed. The rest follow: they may yet pass for another variant."""
        candidates = timed_backends(self._device, variant.layout)
        if passed := [backend for backend in candidates if self._passes(variant, backend, checks)]:
            passed = fastest_first(self._times(variant, passed))
        order = list(dict.fromkeys([*passed, *backends_for(self._device, variant.layout)]))
        self._rankings.put((variant.layout, variant.heads), order)
        return order

    def _times(self, variant: ReadVariant, backends: list[Backend]) -> dict[Backend, float]:
        """The geometric mean of decode and prefill, for those that get both right."""

        def running(backend: Backend) -> AbstractContextManager[None]:
            # Entered for each round of timing, which is too often for the usual log.
            return self._crashes.checking(f"timing {backend} on {variant}", logging.DEBUG)

        times: dict[Backend, list[float]] = {backend: [] for backend in backends}
        for workload in workloads(variant, self._device):
            measured, failures = race(workload, [*times], self._device, running)
            times = {backend: [*times[backend], time] for backend, time in measured.items()}
            for backend, failure in failures.items():
                self._remember(variant, backend, CheckResult(failure=failure))
        for backend, (decode, prefill) in times.items():
            fields = {"variant": str(variant), "decode_us": decode, "prefill_us": prefill}
            log.info("back end timed", extra={"backend": backend, **fields})
        return {backend: geometric_mean(both) for backend, both in times.items()}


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
