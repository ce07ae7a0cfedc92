"""Proving a back end on the device at hand.

A compiler's bug is specific to what was compiled, so the unit of proof is a variant (`variants`).
Its check runs on a scratch cache (`samples`) and is held against the reference, which is worked out
on the host (`indexer`, `attention`, `writes`). `judge` turns a check into a verdict, and `race`
times the back ends that passed. `selftest` adds the known faults and lists it all as cases.
"""

from mqa_kernels.conformance.attention import attention_check
from mqa_kernels.conformance.indexer import indexer_check
from mqa_kernels.conformance.race import Lap, contenders, fastest_first, race
from mqa_kernels.conformance.variants import (
    AttentionVariant,
    IndexerVariant,
    Placement,
    Reader,
    Variant,
    WriteVariant,
)
from mqa_kernels.conformance.verdicts import Check, DeviceLost, Verdict, judge
from mqa_kernels.conformance.workloads import workloads
from mqa_kernels.conformance.writes import write_check
from mqa_kernels.device import Device

__all__ = [
    "AttentionVariant",
    "Check",
    "DeviceLost",
    "IndexerVariant",
    "Lap",
    "Placement",
    "Reader",
    "Variant",
    "Verdict",
    "WriteVariant",
    "check_for",
    "contenders",
    "fastest_first",
    "judge",
    "race",
    "workloads",
]


def check_for(variant: Variant, device: Device) -> Check:
    """Makes the inputs and the right answers once, for any number of back ends."""
    match variant:
        case IndexerVariant():
            return indexer_check(variant, device)
        case AttentionVariant():
            return attention_check(variant, device)
        case WriteVariant():
            return write_check(variant, device)
