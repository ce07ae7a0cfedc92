import torch

from mqa_kernels import aiter
from tests.aiter.engines import index, kv
from tests.aiter.engines.case import case
from tests.aiter.engines.index import WIDTH, K
from tests.aiter.engines.kv import BF16
from tests.aiter.support import UNTOUCHED
from tests.support import FN


def attend(t, q, k, v, max_seqlen_q, shuffled):
    aiter.unified_attention(
        q, k, v, t.out, cu_seqlens_q=t.offsets, seqused_k=t.lens, max_seqlen_q=max_seqlen_q,
        max_seqlen_k=kv.MAX_KEYS, softmax_scale=kv.SOFTMAX_SCALE, causal=True, alibi_slopes=None,
        window_size=(-1, -1), block_table=t.tables, softcap=0, q_descale=None,
        k_descale=t.scale, v_descale=t.scale, sinks=None, shuffled_kv_cache=shuffled,
    )  # fmt: skip
    return t.out


@case(decode=([1, 1, 1], FN), prefill=([1, 2, 19], BF16))
def attention_over_a_shuffled_cache(queries, dtype):
    batch, scale = kv.Batch(queries, dtype=dtype), torch.rand(()) + 0.5

    def call(t):
        return attend(t, t.q, t.k, t.v, queries[-1], True)

    caches = {"k": kv.shuffled_keys(batch.k), "v": kv.shuffled_values(batch.v)}
    expected = batch.attention(k_descale=scale, v_descale=scale)
    return batch.case(call, expected, **caches, scale=scale)


@case()
def prefill_with_nothing_cached():
    """The new keys are the cache, one to a block. Unused entries of a table point past it."""
    batch = kv.Batch([1, 2, 19])
    qkv = torch.randn(len(batch.q), 12 * 64).to(BF16)
    batch.q, k, v = kv.split_qkv(qkv)
    batch.k, batch.v = k[:, None].contiguous(), v[:, None].contiguous()
    batch.lens, batch.tables = batch.offsets.diff(), batch.offsets[:-1, None] + torch.arange(19)

    def call(t):
        q, k, v = kv.split_qkv(t.qkv)
        return attend(t, q, k.unsqueeze(1), v.unsqueeze(1), 19, False)

    tensors = {"qkv": qkv, "scale": torch.ones(()), "tables": batch.tables.int()}
    return batch.case(call, batch.attention(), **tensors)


@case(bf16=(1, BF16, 16, -1), fp8_speculative=(2, FN, 16, 12), block1024=(1, BF16, 1024, -1))
def paged_decode_as_an_operator(queries, dtype, block_size, window):
    batch = kv.Batch([queries] * 2, dtype=dtype, block_size=block_size)
    scales = kv.powers_of_two(2, *batch.k.shape[:3], 1) if dtype == FN else torch.ones(2, 1)

    def call(t):
        torch.ops.mqa_kernels.pa_decode_gluon(
            t.out, t.q, t.k, t.v, t.lens, t.tables, kv.SOFTMAX_SCALE, queries,
            aiter.get_recommended_splits(3, 2), 128, dtype, None,
            *(t.scales.unbind() if dtype == FN else (None, None)),
            exp_sums=None, max_logits=None, temporary_output=None, alibi_slopes=None, sinks=None,
            sliding_window=window, ps=True,
        )  # fmt: skip
        return t.out

    expected = batch.attention(window - queries if window > 0 else None, *scales)
    v = kv.shuffled_values(batch.v) if dtype == FN else kv.transposed_values(batch.v)
    scales = scales.transpose(2, 3).contiguous() if dtype == FN else scales
    return batch.case(call, expected, k=kv.shuffled_keys(batch.k), v=v, scales=scales)


@case(asm=(True,), not_asm=(False,))
def write(asm_layout):
    tokens = kv.Tokens()
    values = kv.shuffled_values if asm_layout else kv.transposed_values
    k = kv.shuffled_keys(tokens.stored(tokens.k).to(BF16))
    v = values(tokens.stored(tokens.v).to(BF16))

    def call(t):
        aiter.reshape_and_cache(
            *kv.split_qkv(t.qkv)[1:], t.k, t.v, t.slots,
            kv_cache_dtype="auto", k_scale=None, v_scale=None, asm_layout=asm_layout,
        )  # fmt: skip
        return t.k, t.v

    return tokens.case(call, [k, v], k=kv.blank_like(k), v=kv.blank_like(v))


@case(asm=(True, -1), not_asm=(False, -1), under_sglang=(True, 0))
def write_with_token_scales(asm_layout, padding_slot):
    """The scales are declared `[num_blocks, kv_heads, block_size]` for either layout."""
    tokens = kv.Tokens(padding_slot)
    (k, k_scales), (v, v_scales) = tokens.per_token(tokens.k), tokens.per_token(tokens.v)
    k, v = kv.shuffled_keys(k), (kv.shuffled_values if asm_layout else kv.transposed_values)(v)
    v = v.view(4, 2, 64, 16) if padding_slot == 0 else v
    scales = torch.stack([k_scales, v_scales])
    scales = (scales.mT if asm_layout else scales.flatten(1, 2).mT).reshape(2, 4, 2, 16)

    def call(t):
        aiter.reshape_and_cache_with_pertoken_quant(
            *kv.split_qkv(t.qkv)[1:], t.k, t.v, t.scales[0], t.scales[1], t.slots,
            asm_layout=asm_layout,
        )  # fmt: skip
        return t.k, t.v, t.scales

    after = {"k": k, "v": v, "scales": scales}
    return tokens.case(call, [*after.values()], **{n: kv.blank_like(x) for n, x in after.items()})


@case(v32=(2, 16, 144), v4=(1, 64, 132))
def paged_logits(next_n, block_size, last_dim):
    batch = index.Batch(next_n, block_size)

    def call(t):
        aiter.deepgemm_fp8_paged_mqa_logits(
            t.q, t.cache, t.weights, t.out, t.lens, t.tables, WIDTH,
            KVBlockSize=block_size, Preshuffle=True,
        )  # fmt: skip
        return t.out

    cache = batch.cache(True, last_dim).view(FN if last_dim == 144 else torch.uint8)
    return batch.case(call, batch.logits(-torch.inf), cache=cache)


@case()
def ragged_logits():
    batch = index.Ragged()

    def call(q, _, k, k_scales, weights, starts, ends):
        return aiter.fp8_mqa_logits(
            Q=q, KV=k, kv_scales=k_scales, weights=weights, cu_starts=starts, cu_ends=ends
        )

    return batch.case(call, batch.logits(-torch.inf))


@case()
def fp4_decode():
    batch = index.Batch(fp4=True)
    tensors = batch.fp4_for_aiter() | {"cta_info": torch.ones(16, 4).int()}

    def call(t):
        aiter.compute_varctx_schedule(t.lens, 256, 16, WIDTH, next_n=1, cta_info_out=t.cta_info)
        aiter.flydsl_pa_mqa_logits_fp4(
            t.q, t.q_scales, t.codes, t.scales, t.tables, t.weights, t.lens, WIDTH,
            weight_scale=0.5, next_n=1, block_k=256, kv_block_size=64,
            out=t.out, cta_info=t.cta_info, total_ctas=16,
        )  # fmt: skip
        return t.out

    return batch.case(call, (batch.logits() / 2).nan_to_num(UNTOUCHED), **tensors)


@case()
def fp4_ragged_decode():
    """The padding's two rows belong to no sequence."""
    batch = index.Batch(next_n=2, fp4=True)
    tensors = batch.fp4_for_aiter() | {"cta_info": torch.ones(16, 6).int()}
    tensors |= {"offsets": torch.tensor([0, 2, 4, 4]).int(), "windows": torch.ones(3, 6).int()}

    def call(t):
        rows = t.windows[0], t.windows[1], t.windows[2]
        aiter.compute_varqlen_windows(t.offsets, t.lens, 6, out=rows)
        aiter.compute_prefill_schedule(*rows, 256, 16, WIDTH, cta_info_out=t.cta_info)
        aiter.flydsl_pa_mqa_logits_fp4_prefill(
            t.q.flatten(0, 1), t.q_scales.flatten(0, 1), t.codes, t.scales, t.tables, t.weights,
            *rows, WIDTH, block_k=256, kv_block_size=64, out=t.out, cta_info=t.cta_info, n_ctas=16,
        )  # fmt: skip
        return t.out

    return batch.case(call, batch.logits(UNTOUCHED), **tensors)


@case()
def top_k_decode():
    """The padding's length of 0 gives its first row a negative end."""

    def call(t):
        aiter.top_k_per_row_decode(t.logits, 2, t.lens, t.buffer[1:, :K], 6, WIDTH, 1, K)
        return t.buffer

    return index.top_k_case(call, index.Batch(next_n=2, heads=1))


@case()
def top_k_prefill():
    def call(t):
        aiter.top_k_per_row_prefill(
            logits=t.logits, rowStarts=t.starts, rowEnds=t.ends, indices=t.buffer[1:, :K],
            values=t.values, numRows=9, stride0=WIDTH, stride1=1, k=K,
        )  # fmt: skip
        return t.buffer, t.values

    return index.top_k_case(call, index.Batch(next_n=3, heads=1).with_starts(), 0.0)


@case(padded=(8,), under_vllm=(5,))
def index_write(slot_count):
    """The vLLM plugin passes more keys than slots."""

    def call(t):
        aiter.indexer_k_quant_and_cache(t.k, t.cache.view(FN), t.slots, 128, "ue8m0", True)
        return t.cache

    slots = torch.cat([torch.randperm(32)[:5], torch.full((3,), -1)])[:slot_count]
    return index.write_case(call, slots, True, 16, last_dim=144)


@case()
def gather():
    def call(t):
        aiter.cp_gather_indexer_k_quant_cache(
            t.cache.view(FN), t.dst_k.view(FN), t.dst_scale.view(FN), t.tables, t.offsets, True
        )
        return t.dst_k, t.dst_scale

    return index.gather_case(call, index.Batch(block_size=16, heads=1), last_dim=144)
