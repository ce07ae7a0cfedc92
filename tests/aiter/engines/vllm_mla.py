import math

import torch

from mqa_kernels import aiter, flash_mla
from mqa_kernels.aiter import triton_mla
from tests.aiter.engines.case import case
from tests.aiter.engines.latent import BF16, SCALE, Dense, Lists, Sparse, prefix_sums, scheduled
from tests.support import FN, FNUZ


@case(bf16=("bfloat16", BF16, 1, True), fp8=("fp8_e4m3fn", FN, 4, True),
      fnuz=("fp8_e4m3fnuz", FNUZ, 1, True), draft=("fp8_e4m3fn", BF16, 3, False))  # fmt: skip
def decode(format, q_dtype, n, causal):
    batch = Dense([n] * 4, format, q_dtype=q_dtype)

    def call(t):
        aiter.mla_decode_fwd(
            *batch.packed(t), n, sm_scale=SCALE, logit_cap=0.0, q_scale=t.scales[0],
            kv_scale=t.scales[1], causal=causal, **scheduled(t, n),
        )  # fmt: skip
        return t.out

    return batch.case(call, batch.attention(batch.keys(causal), **batch.descales).output)


@case()
def decode_with_lse():
    batch = Dense([1] * 4, heads=64)

    def call(t):
        splits, indptr = aiter.get_meta_param(None, 4, t.kv_indices.numel(), 64, 1, t.q.dtype)
        _, lse = aiter.mla_decode_fwd(
            *batch.packed(t), 1, sm_scale=SCALE, return_lse=True,
            num_kv_splits=splits, num_kv_splits_indptr=indptr,
        )  # fmt: skip
        return t.out, lse

    return batch.case(call, *batch.attention(batch.keys()))


@case()
def context_parallel_verify():
    """SGLang's and ATOM's call is the same. This is rank 1 of 3."""
    batch = Dense([4] * 4, "fp8_e4m3fn", q_dtype=FN)
    totals = 3 * batch.lens + torch.randint(-1, 2, (4,)) * (batch.lens > 0)

    def call(t):
        _, lse = aiter.mla_decode_fwd(
            *batch.packed(t), 4, sm_scale=SCALE, return_lse=True, causal=True, q_scale=t.scales[0],
            kv_scale=t.scales[1], g_kv_indptr=t.global_indptr, cp_world_size=3, cp_rank=1,
            num_kv_splits=16, intra_batch_mode=False, **scheduled(t, 4, is_cp_round_robin=True),
        )  # fmt: skip
        return t.out, lse

    expected = batch.attention(batch.shard_keys(totals, 3, 1), **batch.descales)
    return batch.case(call, *expected, global_indptr=prefix_sums(totals))


@case()
def verify_in_segments():
    """Each row is a sequence, and vLLM merges the segments itself."""
    batch = Dense([1] * 4, "fp8_e4m3fn", block_size=16)

    def call(t):
        sums, maxima, weights = triton_mla.mla_decode_fwd(
            t.q, batch.pool.declared(t.blocks), None, t.qo_indptr, t.lens, 48, t.tables, SCALE,
            512, 64, causal=True, q_descale=None, kv_descale=t.scales[1], skip_reduce=True,
        )  # fmt: skip
        peak = maxima.amax(2, keepdim=True).clamp(min=-1e30)
        shares = (maxima - peak).exp2()
        total = (weights * shares).sum(2, keepdim=True)
        output = (sums * shares[..., None]).sum(2) / total.clamp(min=1e-30)
        return output, (peak + total.log2())[..., 0] * math.log(2)

    return batch.case(call, *batch.attention(batch.keys(), **batch.descales))


@case(bf16=("bfloat16", BF16), fp8=("fp8_e4m3fn", FN), v4_fp8=("fp8_512", FN))
def sparse_over_plain_rows(format, q_dtype):
    batch = Sparse(Lists(format), q_dtype=q_dtype, heads=8)

    def call(t):
        aiter.sparse_mla_fwd(
            t.q, batch.declared(t.blocks), t.indptr, t.entries, SCALE, kv_scale=t.scales[1],
            kv_lora_rank=512, qk_rope_head_dim=64, has_invalid=False, out=t.out, attn_sink=t.sinks,
            dot_precision="fp8" if q_dtype == FN else "bf16", q_scale=t.scales[0], out_mxfp8=None,
        )  # fmt: skip
        return t.out

    descales = (
        {"q_descale": batch.scales[0], "kv_descale": batch.scales[1]} if q_dtype == FN else {}
    )
    return batch.case(call, batch.output(sinks=batch.sinks, **descales))


@case()
def sparse_over_656_bytes():
    batch = Sparse(Lists("fp8_656", holes=True), heads=12)

    def call(t):
        cache = t.blocks.unsqueeze(1)
        return aiter.sparse_mla_fwd(
            t.q, cache, t.indptr, t.entries, SCALE, has_invalid=True, out=t.out, return_lse=True
        )

    return batch.case(call, *batch.attention(batch.keys))


@case()
def v4_decode():
    """The call also undoes the queries' rotation."""
    batch = Sparse(Lists("fp8_584", 64), Lists("fp8_584", 2))
    turns, positions = torch.polar(torch.ones(9, 32), 7 * torch.rand(9, 32)), torch.randint(9, (4,))

    def call(t):
        window, entries = batch.declared(t.blocks), batch.extra_declared(t.extra_blocks)
        aiter.sparse_mla_fwd(
            t.q, window[:, :, 0], t.indptr, t.entries, SCALE, out=t.out, attn_sink=t.sinks,
            extra_kv=entries[:, :, 0], extra_indptr=t.extra_indptr, extra_indices=t.extra_entries,
            inv_rope_positions=t.positions, inv_rope_cos_sin_cache=t.cos_sin,
        )  # fmt: skip
        return t.out

    expected = batch.output(sinks=batch.sinks)
    torch.view_as_complex(expected.unflatten(2, (-1, 2)))[..., -32:] /= turns[positions, None]
    cos_sin = torch.cat([turns.real, turns.imag], dim=1)
    return batch.case(call, expected, positions=positions, cos_sin=cos_sin)


@case()
def v4_prefill():
    batch = Sparse(Lists("bfloat16_512", holes=True))

    def call(t):
        return aiter.pa_prefill_sparse(
            t.q, t.blocks.view(BF16), t.entries, t.indptr, None, None, None, t.sinks, SCALE,
            out=t.out,
        )  # fmt: skip

    return batch.case(call, batch.output(sinks=batch.sinks))


@case(bf16=("bfloat16", BF16), fp8=("fp8_e4m3fn", FN))
def flash_mla_dense(format, q_dtype):
    """In FP8, vLLM calls its own extension with these arguments, and a cache of bytes."""
    batch = Dense([2] * 3, format, 64, q_dtype)

    def call(t):
        metadata, _ = flash_mla.get_mla_metadata(t.lens, 32, 1, is_fp8_kvcache=q_dtype == FN)
        cache = batch.pool.declared(t.blocks)
        descales = {"descale_q": t.scales[0], "descale_k": t.scales[1]} if q_dtype == FN else {}
        out, lse = flash_mla.flash_mla_with_kvcache(
            q=t.q.unflatten(0, (3, 2)), k_cache=cache.view(torch.uint8) if descales else cache,
            block_table=t.tables, cache_seqlens=t.lens, head_dim_v=512,
            tile_scheduler_metadata=metadata, softmax_scale=SCALE, causal=True, **descales,
        )  # fmt: skip
        return out.flatten(0, 1), lse.mT.flatten(0, 1)

    keys, descales = batch.keys(), batch.descales
    return batch.case(
        call, batch.attention(keys, **descales).output, batch.flash_lse(keys, **descales)
    )


@case()
def flash_mla_sparse_decode():
    """All rows are one sequence, with a table and a length that mean nothing."""
    batch = Sparse(Lists("fp8_656", 64, holes=True), heads=64)

    def call(t):
        out, lse = flash_mla.flash_mla_with_kvcache(
            q=t.q[None], k_cache=batch.declared(t.blocks), block_table=t.indices[:1, :1],
            head_dim_v=512, cache_seqlens=t.entries[-1:], is_fp8_kvcache=True,
            tile_scheduler_metadata=flash_mla.get_mla_metadata()[0], indices=t.padded[None],
            softmax_scale=SCALE, topk_length=None,
        )  # fmt: skip
        return out[0], lse[0].T

    return batch.case(call, batch.output(), batch.flash_lse(batch.keys))


@case()
def flash_mla_v4_decode():
    """SGLang's call is the same, without `out`."""
    batch = Sparse(Lists("fp8_584", 64), Lists("fp8_584", 2, holes=True))

    def call(t):
        _, lse = flash_mla.flash_mla_with_kvcache(
            q=t.q.unsqueeze(1), k_cache=batch.declared(t.blocks), block_table=None, head_dim_v=512,
            tile_scheduler_metadata=flash_mla.get_mla_metadata()[0], cache_seqlens=None,
            is_fp8_kvcache=True, indices=t.indices.unsqueeze(1), topk_length=t.lengths,
            softmax_scale=SCALE, attn_sink=t.sinks, out=t.out.unsqueeze(1),
            extra_k_cache=batch.extra_declared(t.extra_blocks), extra_topk_length=t.extra_lengths,
            extra_indices_in_kvcache=t.extra_indices.unsqueeze(1),
        )  # fmt: skip
        return t.out, lse[..., 0]

    return batch.case(call, batch.output(sinks=batch.sinks), batch.flash_lse(batch.keys))


@case(v32=("bfloat16",), v4=("bfloat16_512",))
def flash_mla_prefill(format):
    batch = Sparse(Lists(format, holes=True))

    def call(t):
        return flash_mla.flash_mla_sparse_fwd(
            q=t.q, kv=batch.declared(t.blocks)[:, 0], indices=t.indices.unsqueeze(1),
            sm_scale=SCALE, attn_sink=t.sinks, topk_length=t.lengths, out=t.out,
        )  # fmt: skip

    output = batch.output(sinks=batch.sinks)
    return batch.case(call, output, batch.peaks(), batch.flash_lse(batch.keys))
