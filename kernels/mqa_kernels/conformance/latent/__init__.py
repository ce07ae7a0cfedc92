"""The latent family: dense and sparse attention over a latent cache."""

import torch

from mqa_kernels import LatentLayout
from mqa_kernels.conformance.family import Family, Sweep
from mqa_kernels.conformance.latent.checks import dense_check, latent_workload, sparse_check
from mqa_kernels.conformance.latent.faults import known_faults
from mqa_kernels.conformance.latent.variants import LatentVariant, SparseVariant
from mqa_kernels.conformance.latent.writes import LatentWriteVariant
from mqa_kernels.conformance.writes import write_check
from mqa_kernels.formats.floats import FP8_BY_DTYPE


def _sweep(fast_fp8: torch.dtype, slow_fp8: torch.dtype) -> Sweep:
    fast, slow = (
        LatentLayout(format=FP8_BY_DTYPE[dtype].name, block_size=size)  # type: ignore[arg-type]
        for dtype, size in ((fast_fp8, 64), (slow_fp8, 1))
    )
    v3 = LatentVariant(layout=LatentLayout(), heads=16)
    v32 = SparseVariant(layout=LatentLayout(format="fp8_656"), heads=128)
    v4 = SparseVariant(
        layout=LatentLayout(format="bfloat16_512"),
        heads=64,
        sinks=torch.float32,
        is_listed=False,
        extra_layout=LatentLayout(format="fp8_584", block_size=2),
        extra_is_listed=True,
    )
    rare = LatentVariant(layout=slow, heads=12, q=slow_fp8)
    return Sweep([v3, LatentVariant(layout=fast, heads=16)], [v32, v4, rare], large_pool=v3)


FAMILY = Family(
    checks={
        LatentVariant: dense_check,
        SparseVariant: sparse_check,
        LatentWriteVariant: write_check,
    },
    write_variant=LatentWriteVariant,
    workload=latent_workload,
    sweep=_sweep,
    known_faults=known_faults,
)
