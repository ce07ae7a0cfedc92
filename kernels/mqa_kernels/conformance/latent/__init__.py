"""The latent family: dense and sparse attention over a latent cache."""

import torch

from mqa_kernels import IndexLayout, LatentLayout
from mqa_kernels.conformance.family import Family, Sweep
from mqa_kernels.conformance.latent.checks import dense_check, latent_workload, sparse_check
from mqa_kernels.conformance.latent.faults import known_faults
from mqa_kernels.conformance.latent.fused import (
    FusedIndexVariant,
    FusedWriteVariant,
    fused_index_check,
    fused_write_check,
)
from mqa_kernels.conformance.latent.transforms import (
    CompressVariant,
    IndexCompressVariant,
    RotateVariant,
    compress_check,
    rotate_check,
)
from mqa_kernels.conformance.latent.variants import LatentVariant, SparseVariant
from mqa_kernels.conformance.latent.writes import LatentWriteVariant, QuantizedLatentWriteVariant
from mqa_kernels.conformance.quantized import quantized_write_check
from mqa_kernels.conformance.variants import Variant
from mqa_kernels.conformance.writes import write_check
from mqa_kernels.formats.floats import FP8_BY_DTYPE
from mqa_kernels.formats.index_layout import FORMAT_BY_DTYPE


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
    return Sweep(
        [v3, LatentVariant(layout=fast, heads=16)],
        [v32, v4, rare],
        large_pool=v3,
        other_writes=_other_writes(fast),
    )


def _other_writes(fp8: LatentLayout) -> list[Variant]:
    v4 = LatentLayout(format="fp8_584")
    index = IndexLayout(format=FORMAT_BY_DTYPE[fp8.token.dtype], shuffled=True)
    return [
        LatentWriteVariant(layout=v4),
        RotateVariant(layout=v4, rotated_heads=16),
        CompressVariant(layout=v4, compress_ratio=4, ape=True, speculative_tokens=1),
        CompressVariant(
            layout=LatentLayout(format="bfloat16_512", block_size=2), compress_ratio=128
        ),
        IndexCompressVariant(layout=IndexLayout(format="mxfp4"), compress_ratio=4, hadamard=True),
        FusedWriteVariant(layout=fp8, fused_heads=16),
        FusedIndexVariant(layout=index, fused_heads=32),
    ]


FAMILY = Family(
    checks={
        LatentVariant: dense_check,
        SparseVariant: sparse_check,
        LatentWriteVariant: write_check,
        QuantizedLatentWriteVariant: quantized_write_check,
        RotateVariant: rotate_check,
        CompressVariant: compress_check,
        IndexCompressVariant: compress_check,
        FusedWriteVariant: fused_write_check,
        FusedIndexVariant: fused_index_check,
    },
    write_variant=LatentWriteVariant,
    workload=latent_workload,
    sweep=_sweep,
    known_faults=known_faults,
)
