"""The indexer family: logits and top-k over an index cache."""

import torch

from mqa_kernels import IndexLayout
from mqa_kernels.conformance.family import Family, Sweep
from mqa_kernels.conformance.indexer.checks import indexer_check, logits_workload
from mqa_kernels.conformance.indexer.faults import known_faults
from mqa_kernels.conformance.indexer.variants import (
    IndexerVariant,
    IndexWriteVariant,
    QuantizedIndexWriteVariant,
)
from mqa_kernels.conformance.quantized import quantized_write_check
from mqa_kernels.conformance.writes import write_check
from mqa_kernels.formats.index_layout import FORMAT_BY_DTYPE


def _deepseek(element: torch.dtype, *, shuffled: bool = False) -> IndexerVariant:
    layout = IndexLayout(format=FORMAT_BY_DTYPE[element], shuffled=shuffled)
    return IndexerVariant(layout=layout, heads=64)


def _sweep(fast_fp8: torch.dtype, slow_fp8: torch.dtype) -> Sweep:
    fp8, fp4 = _deepseek(fast_fp8, shuffled=True), _deepseek(torch.uint8, shuffled=True)
    return Sweep(
        [_deepseek(fast_fp8), fp8, fp4],
        [_deepseek(slow_fp8)],
        large_pool=fp8,
        other_writes=[QuantizedIndexWriteVariant(layout=fp8.layout)],
    )


FAMILY = Family(
    checks={
        IndexerVariant: indexer_check,
        IndexWriteVariant: write_check,
        QuantizedIndexWriteVariant: quantized_write_check,
    },
    write_variant=IndexWriteVariant,
    workload=logits_workload,
    sweep=_sweep,
    known_faults=known_faults,
)
