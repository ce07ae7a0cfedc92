"""The variants that the self-test covers. Each costs a GPU back end seconds of compiling."""

from dataclasses import replace

import torch

from mqa_kernels.conformance.faults import fast_fp8
from mqa_kernels.conformance.variants import (
    AttentionVariant,
    IndexerVariant,
    Reader,
    Variant,
    WriteVariant,
)
from mqa_kernels.device import Device
from mqa_kernels.formats.floats import FP8_BY_DTYPE
from mqa_kernels.formats.index_layout import FORMAT_BY_DTYPE, IndexLayout
from mqa_kernels.formats.kv_layout import KVLayout

_GPT_OSS = AttentionVariant(
    layout=KVLayout(kv_heads=8, head_dim=64, block_size=64, order="shuffled"),
    heads=64,
    sinks=torch.float32,
)
_LLAMA = AttentionVariant(
    layout=KVLayout(kv_heads=8, head_dim=128, block_size=16, dtype=torch.float16),
    heads=32,
    q=torch.float16,
)


def timed_variants(device: Device) -> list[Reader]:
    """What models run, in the FP8 flavour that is fast on the device."""
    fp8 = fast_fp8(device).dtype
    return [
        _deepseek(fp8, shuffled=False),
        _deepseek(fp8, shuffled=True),
        _deepseek(torch.uint8, shuffled=True),
        _GPT_OSS,
        replace(_GPT_OSS, layout=replace(_GPT_OSS.layout, dtype=fp8, block_size=128)),
    ]


def checked_variants(device: Device) -> list[Variant]:
    """Those that are timed, the formats and options that they leave out, and all their writes."""
    (slow_fp8,) = FP8_BY_DTYPE.keys() - {fast_fp8(device).dtype}
    rare = KVLayout(
        kv_heads=2,
        head_dim=32,
        block_size=32,
        dtype=slow_fp8,
        order="shuffled_keys",
        token_scales=True,
    )
    readers: list[Reader] = [
        *timed_variants(device),
        _deepseek(slow_fp8, shuffled=False),
        replace(_GPT_OSS, kernel="paged_decode"),
        _LLAMA,
        AttentionVariant(layout=rare, heads=14, alibi_slopes=torch.float32, softcap=True),
    ]
    if device.is_amd:
        main: list[Reader] = [_deepseek(fast_fp8(device).dtype, shuffled=True), _GPT_OSS]
        readers += [replace(reader, placement="large_pool") for reader in main]
    writes = (WriteVariant(layout=r.layout, placement=r.placement) for r in readers)
    return [*readers, *dict.fromkeys(writes)]


def _deepseek(element: torch.dtype, *, shuffled: bool) -> IndexerVariant:
    layout = IndexLayout(format=FORMAT_BY_DTYPE[element], shuffled=shuffled)
    return IndexerVariant(layout=layout, heads=64)
