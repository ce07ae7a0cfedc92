"""Callers pass these arguments by position and by name, so neither may drift from AITER's."""

import inspect

import pytest

from mqa_kernels import aiter

FP4 = "q_fp4 q_scale kv_cache kv_scale block_tables weights"
KV = "key value key_cache value_cache"
RAGGED = "Q KV kv_scales weights cu_starts cu_ends clean_logits=True"
PACKED = "q kv_buffer o qo_indptr kv_indptr kv_indices kv_last_page_lens max_seqlen_q"
SIGNATURES = {
    "deepgemm_fp8_paged_mqa_logits": """q_fp8 kv_cache weights out_logits context_lens kv_indices
        max_model_len Preshuffle=False KVBlockSize=1 ChunkK=256 TotalCuCount=None WavePerEU=2
        VarCtxSchedule=None SplitKV=None * clean_logits=True PersistentSchedule=None""",
    "paged_mqa_logits": """q_fp8 kv_cache weights out_logits context_lens kv_indices max_model_len
        Preshuffle=False KVBlockSize=1""",
    "deepgemm_fp8_paged_mqa_logits_stage1": """q_fp8 kv_cache_fp8 weights out_qk context_lens
        kv_indices max_model_len ChunkQ=64 ChunkK=256 TotalCuCount=None WavePerEU=2""",
    "deepgemm_fp8_paged_mqa_logits_persistent_schedule": """batch_size next_n context_lens
        max_model_len""",
    "deepgemm_fp8_paged_mqa_logits_schedule": """batch_size next_n context_lens max_model_len
        ChunkK=256 TotalCuCount=None WavePerEU=2""",
    "fp8_mqa_logits": RAGGED,
    "mqa_logits": RAGGED,
    "flydsl_fp8_mqa_logits": f"{RAGGED} stream=None variant=None",
    "get_recommended_splits": "num_sequences num_kv_heads split_kv_blocks=1",
    "flydsl_pa_mqa_logits_fp4": f"""{FP4} context_lens max_seq_len * weight_scale=1.0 next_n=1
        block_k=256 kv_block_size=64 num_warps=4 parallel_unit_num=None out=None cta_info=None
        total_ctas=None stream=None""",
    "flydsl_pa_mqa_logits_fp4_prefill": f"""{FP4} row_to_batch local_starts local_ends max_seq_len
        * weight_scale=1.0 block_k=256 kv_block_size=64 num_warps=4 parallel_unit_num=512 out=None
        cta_info=None n_ctas=None stream=None""",
    "compute_varctx_schedule": """context_lens block_k parallel_unit_num max_seq_len next_n=1
        cta_info_out=None""",
    "compute_prefill_schedule": """row_to_batch local_starts local_ends block_k parallel_unit_num
        max_seq_len cta_info_out=None""",
    "compute_varqlen_windows": "cu_seq_q context_lens total_q * out=None",
    "top_k_per_row_decode": """logits next_n seqLens indices numRows stride0 stride1 k=2048
        stable=False * values=None""",
    "top_k_per_row_prefill": """logits rowStarts rowEnds indices values numRows stride0 stride1
        k=2048 stable=False""",
    "unified_attention": """q k v out cu_seqlens_q max_seqlen_q seqused_k max_seqlen_k softmax_scale
        causal window_size block_table softcap q_descale k_descale v_descale q_scales=None
        alibi_slopes=None output_scale=None qq_bias=None sinks=None shuffled_kv_cache=False
        skip_reduce=False""",
    "pa_decode_gluon": """output query key_cache value_cache context_lengths block_tables
        softmax_scale query_length max_context_partition_num context_partition_size=256
        compute_type=torch.bfloat16 query_scale=None key_scale=None value_scale=None exp_sums=None
        max_logits=None temporary_output=None alibi_slopes=None sinks=None sliding_window=0
        ps=True""",
    "mla_decode_fwd": f"""{PACKED} page_size=1 nhead_kv=1 sm_scale=None logit_cap=0.0
        num_kv_splits=None num_kv_splits_indptr=None work_meta_data=None work_indptr=None
        work_info_set=None reduce_indptr=None reduce_final_map=None reduce_partial_map=None
        q_scale=None kv_scale=None intra_batch_mode=False return_logits=False return_lse=False
        g_kv_indptr=None cp_world_size=1 cp_rank=0 causal=True""",
    "mla_prefill_fwd": f"{PACKED} sm_scale=None logit_cap=0.0 num_kv_splits=None",
    "get_mla_metadata_info_v1": """batch_size max_seqlen_qo num_head_qo q_dtype kv_dtype is_sparse
        fast_mode=True num_kv_splits=32 intra_batch_mode=False max_split_per_batch=-1""",
    "get_mla_metadata_v1": """seqlens_qo_indptr seqlens_kv_indptr kv_last_page_lens
        num_heads_per_head_k num_heads_k is_causal work_metadata_ptrs work_info_set work_indptr
        reduce_indptr reduce_final_map reduce_partial_map page_size=1 kv_granularity=16
        max_seqlen_qo=-1 uni_seqlen_qo=-1 fast_mode=True topk=-1
        max_split_per_batch=-1 intra_batch_mode=False is_cp_round_robin=False mla_version=0
        dtype_q_nope=None dtype_q_rope=None dtype_kv_nope=None dtype_kv_rope=None dtype_q=None
        dtype_kv=None""",
    "get_meta_param": """num_kv_splits bs total_kv nhead max_seqlen_q dtype tg_factor=1
        ignore_total_kv=0""",
    "unified_attention_sparse_mla": """q kv out cu_seqlens_q max_seqlen_q seqused_k max_seqlen_k
        softmax_scale topk_indices block_table kv_lora_rank""",
    "pa_decode_sparse": """q unified_kv kv_indices kv_indptr attn_sink softmax_scale kv_scales=None
        block_h=None kv_splits=None has_invalid=True skip_reduce=False USE_EXP2=None *
        extra_cache=None extra_indices=None extra_indptr=None""",
    "pa_prefill_sparse": """q unified_kv kv_indices_prefix kv_indptr_prefix kv kv_indices_extend
        kv_indptr_extend attn_sink softmax_scale has_invalid=None * out=None""",
    "sparse_mla_fwd": """q kv_buffer kv_indptr kv_indices softmax_scale * kv_scale=None
        kv_lora_rank=512 qk_rope_head_dim=64 kv_splits=None has_invalid=False dot_precision='bf16'
        q_scale=None out=None return_lse=False attn_sink=None extra_kv=None extra_indptr=None
        extra_indices=None inv_rope_positions=None inv_rope_cos_sin_cache=None out_mxfp8=None""",
    "indexer_k_quant_and_cache": """k kv_cache slot_mapping quant_block_size scale_fmt
        preshuffle=False""",
    "cp_gather_indexer_k_quant_cache": """kv_cache dst_k dst_scale block_table cu_seq_lens
        preshuffle=False""",
    "concat_and_cache_mla": "kv_c k_pe kv_cache slot_mapping kv_cache_dtype scale",
    "fused_qk_rope_concat_and_cache_mla": """q_nope q_pe kv_c k_pe kv_cache q_out slot_mapping
        k_scale q_scale positions cos_cache sin_cache is_neox is_nope_first
        compute_all_q_rope=False""",
    "indexer_qk_rope_quant_and_cache": """q q_out weights weights_out k kv_cache slot_mapping
        norm_weight norm_bias positions cos_cache sin_cache epsilon quant_block_size scale_fmt
        weights_scale preshuffle=False is_neox=True * compute_all_q_rope=False""",
    "reshape_and_cache": f"""{KV} slot_mapping kv_cache_dtype k_scale=None v_scale=None
        asm_layout=False""",
    "reshape_and_cache_flash": f"{KV} slot_mapping kv_cache_dtype k_scale v_scale",
    "reshape_and_cache_with_pertoken_quant": f"""{KV} k_dequant_scales v_dequant_scales
        slot_mapping asm_layout""",
}


@pytest.mark.parametrize("name", sorted({*SIGNATURES, *aiter.__all__}))
def test_signature(name):
    parameters = inspect.signature(getattr(aiter, name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare)[1:-1].split(", ") == SIGNATURES[name].split()
