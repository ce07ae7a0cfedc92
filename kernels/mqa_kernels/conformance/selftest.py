"""The self-test's cases: graph replay, known faults, a sweep of variants, and timed workloads.

A case runs at most one back end, so that a crash points at it. Listing the cases does no work on
the device, so a supervising process can name each one before another process runs it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Literal, NamedTuple

import torch

from mqa_kernels import Backend, Device, backends_for
from mqa_kernels.conformance import families
from mqa_kernels.conformance.compare import EXACT, Accuracy
from mqa_kernels.conformance.family import Fault
from mqa_kernels.conformance.race import timed_backends
from mqa_kernels.conformance.replay import check_graph_replay
from mqa_kernels.conformance.results import result_of_error
from mqa_kernels.conformance.timing import Run, time_us
from mqa_kernels.conformance.variants import ReadVariant, Variant
from mqa_kernels.conformance.workloads import WORKLOADS

REPLAY = "graph replay"


class Speed(NamedTuple):
    rows: int
    context: int
    bytes: int
    flops: int
    microseconds: float


class Outcome(NamedTuple):
    accuracy: Accuracy | None = None
    failure: str | None = None
    status: Literal["passed", "failed", "no_memory"] = "passed"
    speed: Speed | None = None
    bandwidth: float | None = None
    """Bytes a second."""


class Case(NamedTuple):
    group: Literal["device", "fault", "sweep", "timed"]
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
                return Outcome(*result_of_error(error, self.backend or self.name, device), "failed")
            except MemoryError as shortage:
                return Outcome(None, str(shortage), "no_memory")


def cases(device: Device, backends: Sequence[Backend]) -> Iterator[Case]:
    """Each case, for each of `backends` that serves its layout."""
    on_cpu = device.arch == "cpu"
    # Neighbouring cases differ only in the back end, and share their inputs and right answers.
    checks = lru_cache(1)(partial(families.check_for, device=device))
    workloads = lru_cache(1)(partial(families.workloads, device=device))

    def tested(offered: Sequence[Backend]) -> list[Backend]:
        return [backend for backend in offered if backend in backends]

    def microseconds(run: Run) -> float:
        return time_us({"run": run}, on_cpu=on_cpu)["run"]

    def check_fault(fault: Fault, backend: Backend) -> Outcome:
        fault.check(fault.layout, device, backend)
        return Outcome(EXACT)

    def check_variant(variant: Variant, backend: Backend) -> Outcome:
        return Outcome(checks(variant)(backend))

    def read_bandwidth() -> Outcome:
        """The rate at which the device sums a buffer far larger than its caches."""
        buffer = torch.ones(2**26 if on_cpu else 2**29, device=device.torch_device)
        return Outcome(EXACT, bandwidth=buffer.nbytes / microseconds(buffer.sum) * 1e6)

    def time(variant: ReadVariant, index: int, backend: Backend) -> Outcome:
        work = workloads(variant)[index]
        run = work.plan(backend)
        accuracy = work.check(run())
        speed = Speed(len(work.rows), work.rows.longest, work.bytes, work.flops, microseconds(run))
        return Outcome(accuracy, speed=speed)

    if not on_cpu:
        yield Case("device", REPLAY, None, lambda: Outcome(check_graph_replay(device)))
    for fault in families.known_faults(device):
        for backend in tested(backends_for(device, fault.layout)):
            yield Case("fault", fault.name, backend, partial(check_fault, fault, backend))
    for variant in families.checked_variants(device):
        for backend in tested(backends_for(device, variant.layout)):
            yield Case("sweep", str(variant), backend, partial(check_variant, variant, backend))
    yield Case("device", "read bandwidth", None, read_bandwidth)
    for timed in families.timed_variants(device):
        for i, name in enumerate(WORKLOADS):
            for backend in tested(timed_backends(device, timed.layout)):
                yield Case("timed", f"{name}, {timed}", backend, partial(time, timed, i, backend))
