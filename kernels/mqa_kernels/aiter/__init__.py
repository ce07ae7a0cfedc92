"""AITER's functions, under their own names and signatures, over this library's kernels.

Every call plans on the host, so it waits for the device and cannot be captured in a graph.
`plan_logits`, `plan_select` and `plan_attention` do that work once for all layers.
"""

from mqa_kernels.aiter.attention import pa_decode_gluon, unified_attention
from mqa_kernels.aiter.fp4_logits import flydsl_pa_mqa_logits_fp4, flydsl_pa_mqa_logits_fp4_prefill
from mqa_kernels.aiter.fp8_logits import deepgemm_fp8_paged_mqa_logits, fp8_mqa_logits
from mqa_kernels.aiter.index_cache import cp_gather_indexer_k_quant_cache, indexer_k_quant_and_cache
from mqa_kernels.aiter.kv_cache import (
    reshape_and_cache,
    reshape_and_cache_flash,
    reshape_and_cache_with_pertoken_quant,
)
from mqa_kernels.aiter.schedules import (
    compute_prefill_schedule,
    compute_varctx_schedule,
    compute_varqlen_windows,
    deepgemm_fp8_paged_mqa_logits_schedule,
)
from mqa_kernels.aiter.top_k import top_k_per_row_decode, top_k_per_row_prefill

__all__ = [
    "compute_prefill_schedule",
    "compute_varctx_schedule",
    "compute_varqlen_windows",
    "cp_gather_indexer_k_quant_cache",
    "deepgemm_fp8_paged_mqa_logits",
    "deepgemm_fp8_paged_mqa_logits_schedule",
    "flydsl_pa_mqa_logits_fp4",
    "flydsl_pa_mqa_logits_fp4_prefill",
    "fp8_mqa_logits",
    "indexer_k_quant_and_cache",
    "pa_decode_gluon",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "reshape_and_cache_with_pertoken_quant",
    "top_k_per_row_decode",
    "top_k_per_row_prefill",
    "unified_attention",
]
