"""Timing back ends against each other, and putting them in order."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mqa_kernels.backends import backends_for
from mqa_kernels.conformance.compare import Accuracy
from mqa_kernels.conformance.timing import Captured, Run, capture, host_us, replay_us
from mqa_kernels.conformance.variants import Layout
from mqa_kernels.conformance.verdicts import Verdict, judge
from mqa_kernels.conformance.workloads import Workload
from mqa_kernels.device import Backend, Device

MARGIN = 1.03
"""How much faster a back end must be to pass an earlier one. Less could be noise."""


class Lap(NamedTuple):
    verdict: Verdict
    microseconds: float | None
    """None for a wrong answer, which is not timed."""


def contenders(device: Device, layout: Layout) -> list[Backend]:
    """The back ends worth timing: a GPU's own kernels, or on a CPU those not interpreted."""
    on_host = device.arch == "cpu"
    return [name for name in backends_for(device, layout) if (name == "torch") == on_host]


def race(workload: Workload, backends: Sequence[Backend], device: Device) -> dict[Backend, Lap]:
    """Checks each back end's answer, and times those that are right. `device` must be current."""
    runs: dict[Backend, Run] = {}
    graphs: dict[Backend, Captured] = {}

    def qualify(backend: Backend) -> Accuracy:
        run = workload.plan(backend)
        accuracy = workload.check(run())
        if device.arch == "cpu":
            runs[backend] = run
        else:
            graphs[backend] = capture(run)
        return accuracy

    verdicts = {backend: judge(qualify, backend, device) for backend in backends}
    times = replay_us(graphs) if graphs else {name: host_us(run) for name, run in runs.items()}
    return {backend: Lap(verdict, times.get(backend)) for backend, verdict in verdicts.items()}


def fastest_first(times: Mapping[Backend, float]) -> list[Backend]:
    """`times` is in the default order, which holds among those within `MARGIN` of the fastest."""
    left, order = dict(times), []
    while left:
        level = min(left.values()) * MARGIN
        order.append(next(backend for backend, time in left.items() if time <= level))
        del left[order[-1]]
    return order
