"""AITER's functions, under their own names and signatures, over this library's kernels.

No call waits for the device, so each can be captured in a graph or compiled by `torch.compile`.
"""

from mqa_kernels.aiter.attention import pa_decode_gluon, unified_attention
from mqa_kernels.aiter.fp4_logits import flydsl_pa_mqa_logits_fp4, flydsl_pa_mqa_logits_fp4_prefill
from mqa_kernels.aiter.fp8_logits import (
    deepgemm_fp8_paged_mqa_logits,
    deepgemm_fp8_paged_mqa_logits_stage1,
    flydsl_fp8_mqa_logits,
    fp8_mqa_logits,
    paged_mqa_logits,
)
from mqa_kernels.aiter.index_cache import cp_gather_indexer_k_quant_cache, indexer_k_quant_and_cache
from mqa_kernels.aiter.indexer_inputs import indexer_qk_rope_quant_and_cache
from mqa_kernels.aiter.kv_cache import (
    reshape_and_cache,
    reshape_and_cache_flash,
    reshape_and_cache_with_pertoken_quant,
)
from mqa_kernels.aiter.latent_cache import concat_and_cache_mla, fused_qk_rope_concat_and_cache_mla
from mqa_kernels.aiter.mla import mla_decode_fwd, mla_prefill_fwd
from mqa_kernels.aiter.mla_metadata import (
    get_meta_param,
    get_mla_metadata_info_v1,
    get_mla_metadata_v1,
)
from mqa_kernels.aiter.schedules import (
    compute_prefill_schedule,
    compute_varctx_schedule,
    compute_varqlen_windows,
    deepgemm_fp8_paged_mqa_logits_persistent_schedule,
    deepgemm_fp8_paged_mqa_logits_schedule,
    get_recommended_splits,
)
from mqa_kernels.aiter.sparse_mla import (
    pa_decode_sparse,
    pa_prefill_sparse,
    sparse_mla_fwd,
    unified_attention_sparse_mla,
)
from mqa_kernels.aiter.top_k import top_k_per_row_decode, top_k_per_row_prefill

mqa_logits = fp8_mqa_logits
"""AITER's later name for it."""

__all__ = [
    "compute_prefill_schedule",
    "compute_varctx_schedule",
    "compute_varqlen_windows",
    "concat_and_cache_mla",
    "cp_gather_indexer_k_quant_cache",
    "deepgemm_fp8_paged_mqa_logits",
    "deepgemm_fp8_paged_mqa_logits_persistent_schedule",
    "deepgemm_fp8_paged_mqa_logits_schedule",
    "deepgemm_fp8_paged_mqa_logits_stage1",
    "flydsl_fp8_mqa_logits",
    "flydsl_pa_mqa_logits_fp4",
    "flydsl_pa_mqa_logits_fp4_prefill",
    "fp8_mqa_logits",
    "fused_qk_rope_concat_and_cache_mla",
    "get_meta_param",
    "get_mla_metadata_info_v1",
    "get_mla_metadata_v1",
    "get_recommended_splits",
    "indexer_k_quant_and_cache",
    "indexer_qk_rope_quant_and_cache",
    "mla_decode_fwd",
    "mla_prefill_fwd",
    "mqa_logits",
    "pa_decode_gluon",
    "pa_decode_sparse",
    "pa_prefill_sparse",
    "paged_mqa_logits",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "reshape_and_cache_with_pertoken_quant",
    "sparse_mla_fwd",
    "top_k_per_row_decode",
    "top_k_per_row_prefill",
    "unified_attention",
    "unified_attention_sparse_mla",
]
