"""The self-test's cases: graph replay, known faults, a sweep of variants, and timed workloads.

A case runs at most one back end, so that a crash points at it. Listing the cases does no work on
the device, so a supervising process can name each one before another process runs it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Literal, NamedTuple, TypeAlias

import torch

from mqa_kernels.backends import backends_for
from mqa_kernels.conformance import check_for
from mqa_kernels.conformance.compare import EXACT, Accuracy
from mqa_kernels.conformance.faults import Fault, known_faults
from mqa_kernels.conformance.race import contenders
from mqa_kernels.conformance.replay import check_graph_replay
from mqa_kernels.conformance.sweep import checked_variants, timed_variants
from mqa_kernels.conformance.timing import device_us, read_bandwidth
from mqa_kernels.conformance.variants import Reader, Variant
from mqa_kernels.conformance.verdicts import Verdict, verdict_on
from mqa_kernels.conformance.workloads import WORKLOADS, workloads
from mqa_kernels.device import Backend, Device

Group: TypeAlias = Literal["device", "fault", "sweep", "timed"]
Status: TypeAlias = Literal["passed", "failed", "no_memory"]
REPLAY = "graph replay"


@dataclass(frozen=True, kw_only=True)
class Speed:
    rows: int
    context: int
    bytes: int
    flops: int
    microseconds: float


class Outcome(NamedTuple):
    status: Status
    verdict: Verdict
    speed: Speed | None = None
    bandwidth: float | None = None
    """Bytes a second."""


class Case(NamedTuple):
    group: Group
    name: str
    backend: Backend | None
    """None for a case of the device itself."""
    check: Callable[[], Outcome]
    """Returns if the case passes, and raises otherwise."""

    def __str__(self) -> str:
        return f"{self.backend or self.group}: {self.name}"

    def run(self, device: Device) -> Outcome:
        """`device` must be current. Raises `DeviceLost` if the case breaks it."""
        try:
            outcome = self.check()
            if device.arch != "cpu":
                torch.cuda.synchronize()  # A late fault must not be blamed on the next case.
            return outcome
        except Exception as error:
            try:
                return Outcome("failed", verdict_on(error, repr(self.backend or self.name), device))
            except MemoryError as shortage:
                return Outcome("no_memory", Verdict(failure=str(shortage)))


def cases(device: Device, backends: Sequence[Backend]) -> Iterator[Case]:
    """Each case, for each of `backends` that serves its layout."""
    # Neighbouring cases differ only in the back end, and share their inputs and right answers.
    checks = lru_cache(1)(partial(check_for, device=device))
    batches = lru_cache(1)(partial(workloads, device=device))

    def tested(offered: Sequence[Backend]) -> list[Backend]:
        return [backend for backend in offered if backend in backends]

    def rule_out(fault: Fault, backend: Backend) -> Outcome:
        fault.rule_out(fault.layout, device, backend)
        return _passed()

    def sweep(variant: Variant, backend: Backend) -> Outcome:
        return _passed(checks(variant)(backend))

    def time(variant: Reader, name: str, backend: Backend) -> Outcome:
        work = batches(variant)[WORKLOADS.index(name)]
        run = work.plan(backend)
        accuracy = work.check(run())
        speed = Speed(
            rows=work.rows,
            context=work.context,
            bytes=work.bytes,
            flops=work.flops,
            microseconds=device_us(run, device),
        )
        return _passed(accuracy, speed=speed)

    if device.arch != "cpu":
        yield Case("device", REPLAY, None, lambda: _passed(check_graph_replay(device)))
    for fault in known_faults(device):
        for backend in tested(backends_for(device, fault.layout)):
            yield Case("fault", fault.name, backend, partial(rule_out, fault, backend))
    for variant in checked_variants(device):
        for backend in tested(backends_for(device, variant.layout)):
            yield Case("sweep", str(variant), backend, partial(sweep, variant, backend))
    yield Case("device", "read bandwidth", None, lambda: _passed(bandwidth=read_bandwidth(device)))
    for reader in timed_variants(device):
        for name in WORKLOADS:
            for backend in tested(contenders(device, reader.layout)):
                check = partial(time, reader, name, backend)
                yield Case("timed", f"{name}, {reader}", backend, check)


def _passed(
    accuracy: Accuracy = EXACT, speed: Speed | None = None, bandwidth: float | None = None
) -> Outcome:
    return Outcome("passed", Verdict(accuracy), speed, bandwidth)
