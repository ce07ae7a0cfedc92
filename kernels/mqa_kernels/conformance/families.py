"""The list of families, and their checks, workloads and faults."""

from dataclasses import replace

import torch

from mqa_kernels import Device
from mqa_kernels.conformance import attention, indexer, latent
from mqa_kernels.conformance.family import Fault, Sweep
from mqa_kernels.conformance.results import Check
from mqa_kernels.conformance.samples import Rng
from mqa_kernels.conformance.variants import ReadVariant, Variant
from mqa_kernels.conformance.workloads import Workload, make_batches
from mqa_kernels.formats.floats import E4M3FN, FP8_BY_DTYPE

FAMILIES = (indexer.FAMILY, attention.FAMILY, latent.FAMILY)

_FAMILY_OF = {kind: family for family in FAMILIES for kind in family.checks}
LABELS = tuple(dict.fromkeys(kind.label for kind in _FAMILY_OF))


def check_for(variant: Variant, device: Device) -> Check:
    """Makes the inputs and the right answers once, for any number of back ends."""
    return _FAMILY_OF[type(variant)].checks[type(variant)](variant, device)


def workloads(variant: ReadVariant, device: Device) -> list[Workload]:
    """In the order of `WORKLOADS`."""
    family, rng = _FAMILY_OF[type(variant)], Rng()
    return [family.workload(variant, batch, rng) for batch in make_batches(variant, device, rng)]


def known_faults(device: Device) -> list[Fault]:
    fp8 = _fast_fp8(device)
    return [fault for family in FAMILIES for fault in family.known_faults(fp8, device)]


def timed_variants(device: Device) -> list[ReadVariant]:
    return [variant for sweep in _sweeps(device) for variant in sweep.timed]


def checked_variants(device: Device) -> list[Variant]:
    """Every variant of every sweep, and then the writes that fill their caches."""
    reads = timed_variants(device) + [v for sweep in _sweeps(device) for v in sweep.untimed]
    if device.is_amd:
        reads += [replace(sweep.large_pool, placement="large_pool") for sweep in _sweeps(device)]
    writes = (
        _FAMILY_OF[type(read)].write_variant(layout=read.layout, placement=read.placement)
        for read in reads
    )
    others = [variant for sweep in _sweeps(device) for variant in sweep.other_writes]
    return [*reads, *dict.fromkeys([*writes, *others])]


def _sweeps(device: Device) -> list[Sweep]:
    (slow,) = FP8_BY_DTYPE.keys() - {_fast_fp8(device)}
    return [family.sweep(_fast_fp8(device), slow) for family in FAMILIES]


def _fast_fp8(device: Device) -> torch.dtype:
    return (device.native_fp8 or E4M3FN).dtype
