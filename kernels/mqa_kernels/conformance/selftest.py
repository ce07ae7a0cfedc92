"""Every case on every back end of a device: known faults, a sweep of variants, timed workloads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import torch

from mqa_kernels.backends import backends_for
from mqa_kernels.conformance import check_for
from mqa_kernels.conformance.compare import EXACT, Accuracy
from mqa_kernels.conformance.faults import Fault, known_faults
from mqa_kernels.conformance.race import contenders, race
from mqa_kernels.conformance.sweep import checked_variants, timed_variants
from mqa_kernels.conformance.variants import (
    Layout,
    Reader,
)
from mqa_kernels.conformance.verdicts import Check, DeviceLost, Verdict, judge
from mqa_kernels.conformance.workloads import Workload, workloads
from mqa_kernels.device import Backend, Device

Group: TypeAlias = Literal["fault", "sweep", "timed"]
Status: TypeAlias = Literal["passed", "failed", "no_memory"]


@dataclass(frozen=True, kw_only=True)
class Speed:
    rows: int
    context: int
    bytes: int
    flops: int
    microseconds: float


@dataclass(frozen=True)
class Result:
    group: Group
    name: str
    backend: Backend
    status: Status
    verdict: Verdict
    speed: Speed | None = None


def selftest(device: Device, backends: Sequence[Backend]) -> Iterator[Result]:
    """Each case's result on each of `backends` that serves its layout. `device` must be current.

    Raises `DeviceLost` if a case breaks the device.
    """

    def serving(layout: Layout) -> list[Backend]:
        return [backend for backend in backends_for(device, layout) if backend in backends]

    for fault in known_faults(device):
        for backend in serving(fault.layout):
            yield _judged("fault", fault.name, partial(_rule_out, fault, device), backend, device)
    for variant in checked_variants(device):
        check = check_for(variant, device)
        for backend in serving(variant.layout):
            yield _judged("sweep", str(variant), check, backend, device)
    for reader in timed_variants(device):
        if racing := [name for name in contenders(device, reader.layout) if name in backends]:
            yield from _raced(reader, racing, device)


def _rule_out(fault: Fault, device: Device, backend: Backend) -> Accuracy:
    fault.rule_out(fault.layout, device, backend)
    return EXACT


def _judged(group: Group, name: str, check: Check, backend: Backend, device: Device) -> Result:
    try:
        verdict = judge(check, backend, device)
    except MemoryError as error:
        return Result(group, name, backend, "no_memory", Verdict(failure=str(error)))
    except DeviceLost as error:
        raise DeviceLost(f"{name}: {error}") from error
    return Result(group, name, backend, _status(verdict), verdict)


def _raced(variant: Reader, backends: Sequence[Backend], device: Device) -> Iterator[Result]:
    try:
        for workload in workloads(variant, device):
            for backend, (verdict, time) in race(workload, backends, device).items():
                speed = None if time is None else _speed(workload, time)
                name = f"{workload.name}, {variant}"
                yield Result("timed", name, backend, _status(verdict), verdict, speed)
    except (MemoryError, torch.OutOfMemoryError) as error:
        for backend in backends:
            yield Result("timed", str(variant), backend, "no_memory", Verdict(failure=str(error)))


def _status(verdict: Verdict) -> Status:
    return "passed" if verdict.passed else "failed"


def _speed(work: Workload, microseconds: float) -> Speed:
    return Speed(
        rows=work.rows,
        context=work.context,
        bytes=work.bytes,
        flops=work.flops,
        microseconds=microseconds,
    )
