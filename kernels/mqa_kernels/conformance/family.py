"""The description of a family. Shared code takes one, and never asks which family it has."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from mqa_kernels import Backend, Device
from mqa_kernels.conformance.results import Check
from mqa_kernels.conformance.samples import Rng
from mqa_kernels.conformance.variants import ReadVariant, Variant
from mqa_kernels.conformance.workloads import Batch, Workload
from mqa_kernels.conformance.writes import WriteVariant


class Fault(NamedTuple):
    """A bug that users of such kernels have met, with an input that has an exact answer."""

    name: str
    layout: Any
    check: Callable[[Any, Device, Backend], None]
    """Takes the layout. Raises `Mismatch` if the back end has the fault."""


class Sweep(NamedTuple):
    """The variants that the self-test checks. Each costs a GPU back end seconds of compiling."""

    timed: list[ReadVariant]
    """What models run."""
    untimed: list[ReadVariant]
    """The formats and options that those leave out."""
    large_pool: ReadVariant
    """On AMD GPUs, this one is also checked in a large pool."""
    other_writes: Sequence[Variant] = ()
    """Besides the plain writes that fill the caches above."""


class Family(NamedTuple):
    checks: Mapping[type[Variant], Callable[[Any, Device], Check]]
    """For each class of variant, what makes its self-check."""
    write_variant: type[WriteVariant]
    workload: Callable[[Any, Batch, Rng], Workload]
    """Takes the variant, and adds its queries and kernel to a batch."""
    sweep: Callable[[torch.dtype, torch.dtype], Sweep]
    """Takes the FP8 type that is fast on the device, and the other."""
    known_faults: Callable[[torch.dtype, Device], Iterable[Fault]]
    """Takes the fast FP8 type. Faults share layouts where they can, to save compiling."""
