"""Timing back ends against each other, and putting them in order."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from statistics import median
from typing import Any

from mqa_kernels import Backend, Device, backends_for
from mqa_kernels.conformance.results import run_check
from mqa_kernels.conformance.timing import ROUNDS, Timer, make_timer
from mqa_kernels.conformance.workloads import Workload

MARGIN = 1.03
"""How much faster a back end must be to overtake an earlier one. Less could be noise."""


def timed_backends(device: Device, layout: Any) -> list[Backend]:
    """The back ends worth timing: a GPU's own kernels, or on a CPU those not interpreted."""
    on_cpu = device.arch == "cpu"
    return [name for name in backends_for(device, layout) if (name == "torch") == on_cpu]


def race(
    workload: Workload,
    backends: Sequence[Backend],
    device: Device,
    running: Callable[[Backend], AbstractContextManager[object]],
) -> tuple[dict[Backend, float], dict[Backend, str]]:
    """Returns the median microseconds of the back ends that are right, and why the others failed.

    All of a back end's work starts and ends inside `running(backend)`, so that a crash can be
    blamed on it. `device` must be current. Raises as `run_check` does.
    """
    timers: dict[Backend, Timer] = {}
    times: dict[Backend, list[float]] = {backend: [] for backend in backends}
    failures: dict[Backend, str] = {}

    def prepare(backend: Backend) -> None:
        run = workload.plan(backend)
        workload.check(run())
        timers[backend] = make_timer(run, on_cpu=device.arch == "cpu")

    def time_round(backend: Backend) -> None:
        times[backend] += timers[backend]()

    for step in (prepare, *[time_round] * ROUNDS):
        for backend in [*times]:
            with running(backend):
                if failure := run_check(step, backend, device).failure:
                    failures[backend] = failure
                    del times[backend]
    return {backend: median(each) for backend, each in times.items()}, failures


def fastest_first(times: Mapping[Backend, float]) -> list[Backend]:
    """`times` is in the default order, which holds among those within `MARGIN` of the fastest."""
    left, order = dict(times), []
    while left:
        level = min(left.values()) * MARGIN
        order.append(next(backend for backend, time in left.items() if time <= level))
        del left[order[-1]]
    return order
