"""The attention family: unified and paged-decode attention over a KV cache."""

from dataclasses import replace

import torch

from mqa_kernels import KVLayout
from mqa_kernels.conformance.attention.checks import attention_check, attention_workload
from mqa_kernels.conformance.attention.faults import known_faults
from mqa_kernels.conformance.attention.variants import (
    AttentionVariant,
    KVWriteVariant,
    QuantizedKVWriteVariant,
)
from mqa_kernels.conformance.family import Family, Sweep
from mqa_kernels.conformance.quantized import quantized_write_check
from mqa_kernels.conformance.writes import write_check


def _sweep(fast_fp8: torch.dtype, slow_fp8: torch.dtype) -> Sweep:
    layout = KVLayout(kv_heads=8, head_dim=64, block_size=64, order="shuffled")
    gpt_oss = AttentionVariant(layout=layout, heads=64, sinks=torch.float32)
    gpt_oss_fp8 = replace(gpt_oss, layout=replace(layout, dtype=fast_fp8, block_size=128))
    layout = KVLayout(kv_heads=8, head_dim=128, block_size=16, dtype=torch.float16)
    llama = AttentionVariant(layout=layout, heads=32, q=torch.float16)
    layout = KVLayout(kv_heads=2, head_dim=32, block_size=32, dtype=slow_fp8, order="shuffled_keys")
    layout = replace(layout, token_scales=True)
    rare = AttentionVariant(layout=layout, heads=14, alibi_slopes=torch.float32, softcap=True)
    paged = replace(gpt_oss, kernel="paged_decode")
    return Sweep([gpt_oss, gpt_oss_fp8], [paged, llama, rare], large_pool=gpt_oss)


FAMILY = Family(
    checks={
        AttentionVariant: attention_check,
        KVWriteVariant: write_check,
        QuantizedKVWriteVariant: quantized_write_check,
    },
    write_variant=KVWriteVariant,
    workload=attention_workload,
    sweep=_sweep,
    known_faults=known_faults,
)
