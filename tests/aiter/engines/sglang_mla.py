import math

import torch

from mqa_kernels import aiter, flash_mla
from mqa_kernels.aiter import triton_mla
from tests.aiter.engines.case import case
from tests.aiter.engines.latent import BF16, SCALE, Dense, Lists, Sparse, scheduled
from tests.support import FN


@case()
def verify():
    """Its metadata is made with other options, and its scales have no dimensions."""
    batch = Dense([3] * 3, "fp8_e4m3fn", q_dtype=FN, spare=3)

    def call(t):
        aiter.mla_decode_fwd(
            *batch.packed(t), 3, sm_scale=SCALE, logit_cap=0.0, q_scale=t.scales[0, 0],
            kv_scale=t.scales[1, 0], intra_batch_mode=True, num_kv_splits=32,
            **scheduled(t, 3, fast_mode=False, intra_batch_mode=True, max_split_per_batch=32),
        )  # fmt: skip
        return t.out

    return batch.case(call, batch.attention(batch.keys(), **batch.descales).output)


@case()
def extend():
    batch = Dense([1, 2, 19, 5])

    def call(t):
        out, lse = aiter.mla_prefill_fwd(*batch.packed(t), 19, SCALE, 0.0)
        return out, lse

    output, lse = batch.attention(batch.keys())
    return batch.case(call, output, lse[:, None, :, None])


@case()
def sparse_as_decode():
    """`kv_indptr` is a whole buffer with a stale end, and the last-page lengths are offsets."""
    batch = Sparse(Lists("bfloat16"))

    def call(t):
        aiter.mla_decode_fwd(
            t.q, batch.declared(t.blocks), t.out, t.rows, t.buffer, t.entries, t.rows, 1,
            sm_scale=SCALE, logit_cap=0.0, q_scale=None, kv_scale=None,
        )  # fmt: skip
        return t.out

    buffer = torch.cat([batch.indptr, batch.indptr[1:3]])
    return batch.case(call, batch.output(), rows=torch.arange(5).int(), buffer=buffer)


@case()
def decode_through_block_tables():
    batch = Dense([1] * 4, "fp8_e4m3fn", block_size=8, heads=8)

    def call(t):
        triton_mla.mla_decode_fwd(
            q=t.q, kv_buffer=batch.pool.declared(t.blocks), out=t.out, cu_seqlens_q=t.qo_indptr,
            seqused_k=t.lens.long(), max_seqlen_kv=0, block_tables=t.tables, softmax_scale=SCALE,
            kv_lora_rank=512, qk_rope_head_dim=64, causal=True, q_descale=None,
            kv_descale=t.scales[1],
        )  # fmt: skip
        return t.out

    return batch.case(call, batch.attention(batch.keys(), **batch.descales).output)


@case(adaptive=(None,), deterministic=(4,))
def v4_decode(kv_splits):
    """It asks for partial results, and takes a finished one as well."""
    batch = Sparse(Lists("fp8_584", 64), Lists("fp8_584", 2))

    def call(t):
        return aiter.pa_decode_sparse(
            t.q, batch.declared(t.blocks).squeeze(2), t.padded.reshape(-1), t.uniform, t.sinks,
            SCALE, skip_reduce=True, extra_cache=batch.extra_declared(t.extra_blocks).squeeze(2),
            extra_indices=t.extra_padded.reshape(-1), extra_indptr=t.uniform, kv_splits=kv_splits,
        )  # fmt: skip

    uniform = torch.arange(5).int() * batch.padded.shape[1]
    return batch.case(call, batch.output(sinks=batch.sinks), uniform=uniform)


def flash_mla_decode(t, **arguments):
    """SGLang makes the schedule outside its graph, and puts it on a new object for each call."""
    schedule = flash_mla.get_mla_decoding_metadata(
        arguments["cache_seqlens"], 16, 1, None, True, None, use_legacy=True
    )
    assert [x.shape for x in schedule] == [(1, 8), (len(t.q) + 1,)]
    metadata = flash_mla.FlashMLASchedMeta(
        tile_scheduler_metadata=schedule[0], num_splits=schedule[1]
    )
    out, _ = flash_mla.flash_mla_with_kvcache(
        q=t.q[:, None], head_dim_v=512, tile_scheduler_metadata=metadata, softmax_scale=SCALE,
        is_fp8_kvcache=True, use_legacy=True, **arguments,
    )  # fmt: skip
    return out.view(-1, 16, 512)


@case()
def flash_mla_dense_fp8():
    batch = Dense([1] * 3, "fp8_e4m3fn", 64, FN)

    def call(t):
        return flash_mla_decode(
            t, k_cache=batch.pool.declared(t.blocks), block_table=t.tables, cache_seqlens=t.lens,
            causal=True, descale_q=t.scales[0], descale_k=t.scales[1],
        )  # fmt: skip

    return batch.case(call, batch.attention(batch.keys(), **batch.descales).output)


@case()
def flash_mla_sparse_decode():
    batch = Sparse(Lists("fp8_656", 64))

    def call(t):
        return flash_mla_decode(
            t, k_cache=batch.declared(t.blocks).view(FN), block_table=t.indices[:, :0],
            cache_seqlens=t.lengths, indices=t.padded[:, None], kv_format="V32",
        )  # fmt: skip

    return batch.case(call, batch.output())


@case()
def flash_mla_prefill_in_base_2():
    batch = Sparse(Lists("bfloat16"))

    def call(t):
        kv = t.blocks.view(BF16)[:, None]
        return flash_mla.flash_mla_sparse_fwd(
            t.q, kv, t.padded[:, None], SCALE, 512, None, None, use_legacy=True,
            return_log2_lse=True,
        )  # fmt: skip

    logs = batch.peaks(), batch.flash_lse(batch.keys)
    return batch.case(call, batch.output(), *(x / math.log(2) for x in logs))
