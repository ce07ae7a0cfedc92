import torch

from mqa_kernels import aiter, deep_gemm
from tests.aiter.engines import index, kv
from tests.aiter.engines.case import case
from tests.aiter.engines.index import WIDTH, K
from tests.aiter.engines.kv import BF16
from tests.aiter.support import UNTOUCHED, untouched
from tests.support import FN


def joint(k, v, heads_first=False):
    """One tensor `[num_blocks, kv_heads, block_size, key and value]`, of bytes if it is FP8."""
    k, v = (x.view(torch.uint8) if x.dtype == FN else x for x in (k, v))
    both = torch.cat([k, v], dim=3).transpose(1, 2)
    return (both.transpose(0, 1) if heads_first else both).contiguous()


def split(cache, head_dim=64, heads_first=False):
    cache = cache.view(FN) if cache.dtype == torch.uint8 else cache
    cache = (cache.transpose(0, 1) if heads_first else cache).transpose(1, 2)
    return cache.split([head_dim, cache.shape[3] - head_dim], dim=-1)


def attend(t, k, v, max_seqlen_q, **options):
    usual = dict.fromkeys(["q_descale", "k_descale", "v_descale", "alibi_slopes", "sinks"])
    aiter.unified_attention(
        q=t.q, k=k, v=v, out=t.out, cu_seqlens_q=t.offsets, max_seqlen_q=max_seqlen_q,
        seqused_k=t.lens, max_seqlen_k=kv.MAX_KEYS, softmax_scale=kv.SOFTMAX_SCALE, causal=True,
        block_table=t.tables, **usual | {"window_size": (-1, -1), "softcap": 0} | options,
    )  # fmt: skip
    return t.out


@case(blocks_first=(False, 16, (64, 64)), heads_first=(True, 16, (64, 64)),
      narrow_values=(False, 48, (192, 128)))  # fmt: skip
def attention_over_a_joint_cache(heads_first, block_size, dims):
    """The unified back end passes its scales of 1 for a BF16 cache too."""
    batch, sinks = kv.Batch([1, 2, 19], block_size=block_size, dims=dims), torch.randn(8)

    def call(t):
        options = {"k_descale": t.one, "v_descale": t.one, "window_size": (19, 0), "sinks": t.sinks}
        return attend(t, *split(t.cache, dims[0], heads_first), 19, **options)

    tensors = {"cache": joint(batch.k, batch.v, heads_first), "one": torch.ones(()), "sinks": sinks}
    return batch.case(call, batch.attention(20, sinks=sinks), **tensors)


@case()
def attention_at_capture():
    """Every length is 1, which is below some sequences' number of queries."""
    batch = kv.Batch([1, 2, 19])
    batch.lens[:3] = 1

    def call(t):
        return attend(t, *split(t.cache), 19)

    return batch.case(call, batch.attention(), cache=joint(batch.k, batch.v))


@case()
def decode_with_expanded_descales():
    batch, scales, slopes = kv.Batch([1, 1, 1], dtype=FN), torch.rand(2) + 0.5, torch.rand(8)

    def call(t):
        descales = {"k_descale": t.scales[0].expand(4, 2), "v_descale": t.scales[1].expand(4, 2)}
        return attend(t, *split(t.cache), 1, alibi_slopes=t.slopes, softcap=5.0, **descales)

    descales = {"k_descale": scales[0], "v_descale": scales[1]}
    expected = batch.attention(alibi_slopes=slopes, softcap=5.0, **descales)
    return batch.case(call, expected, cache=joint(batch.k, batch.v), scales=scales, slopes=slopes)


@case()
def attention_all_in_fp8():
    batch, scales = kv.Batch([1, 2, 19], dtype=FN), torch.rand(4) / 2 + 0.5
    batch.q, batch.out = batch.q.to(FN), batch.out.to(FN)
    names = ("q_descale", "k_descale", "v_descale", "output_scale")

    def call(t):
        return attend(t, *split(t.cache), 19, **{n: t.scales[i] for i, n in enumerate(names)})

    expected = batch.attention(
        q_descale=scales[0], k_descale=scales[1], v_descale=scales[2] / scales[3]
    )
    return batch.case(call, expected, cache=joint(batch.k, batch.v), scales=scales)


@case(bf16=(BF16, False), fp8_heads_first=(FN, True))
def write_to_a_joint_cache(dtype, heads_first):
    tokens, scales = kv.Tokens(), kv.powers_of_two(2) if dtype == FN else torch.ones(2)
    after = tokens.stored(tokens.k / scales[0]), tokens.stored(tokens.v / scales[1])

    def call(t):
        new, caches = kv.split_qkv(t.qkv)[1:], split(t.cache, 64, heads_first)
        kind = "fp8" if dtype == FN else "auto"
        aiter.reshape_and_cache_flash(*new, *caches, t.slots, kind, t.scales[0], t.scales[1])
        return t.cache

    after = [x.to(dtype) for x in after]
    cache = joint(*map(kv.blank_like, after), heads_first)
    return tokens.case(call, [joint(*after, heads_first)], cache=cache, scales=scales)


def interleave(k, v):
    """One buffer, in which each block of keys is followed by its values."""
    return torch.stack([x.flatten(1).view(torch.uint8) for x in (k, v)], 1).flatten(0, 1)


@case()
def write_to_overlapping_views():
    """V is the same buffer from one page on, so it has fewer blocks than K."""
    tokens = kv.Tokens()
    k, v = tokens.stored(tokens.k).to(BF16), tokens.stored(tokens.v).to(BF16)
    k, v = kv.shuffled_keys(k), kv.shuffled_values(v)
    tokens.slots += tokens.slots.clamp(min=0) // 16 * 16

    def call(t):
        caches = t.pages.view(8, 2, 8, 16, 8), t.pages[1:].view(7, 2, 2, 64, 8)
        aiter.reshape_and_cache(
            *kv.split_qkv(t.qkv)[1:], *caches, t.slots,
            kv_cache_dtype="auto", k_scale=t.one, v_scale=t.one, asm_layout=True,
        )  # fmt: skip
        return t.pages

    after = interleave(k, v).view(BF16)
    return tokens.case(call, [after], pages=kv.blank_like(after), one=torch.ones(()))


@case()
def paged_decode_with_heads_folded_into_blocks():
    """K and V overlap as above. The scales keep their two heads to a page."""
    batch = kv.Batch([1, 1, 1], dtype=FN, kv_heads=1)
    scales = kv.powers_of_two(2, len(batch.k), 16)
    expected = batch.attention(None, *scales[..., None, None])
    pages = interleave(kv.shuffled_keys(batch.k), kv.shuffled_values(batch.v)).view(FN)

    def call(t):
        splits = aiter.get_recommended_splits(4, 1)
        aiter.pa_decode_gluon(
            output=t.out, query=t.q, key_cache=t.pages.view(-1, 1, 4, 16, 16),
            value_cache=t.pages[1:].view(-1, 1, 1, 64, 16), context_lengths=t.lens,
            block_tables=t.tables, softmax_scale=kv.SOFTMAX_SCALE, query_length=1,
            max_context_partition_num=splits, context_partition_size=256, compute_type=FN,
            key_scale=t.scales[0], value_scale=t.scales[1], sliding_window=-1, ps=True,
        )  # fmt: skip
        return t.out

    scales = torch.stack([scales, scales * torch.nan], dim=2)[..., None]
    return batch.case(call, expected, pages=pages, scales=scales, tables=2 * batch.tables)


@case()
def paged_logits_with_hints():
    batch = index.Batch(next_n=2)

    def call(t):
        aiter.deepgemm_fp8_paged_mqa_logits(
            t.q, t.cache, t.weights, t.out, t.ends, t.tables, WIDTH,
            ChunkK=256, Preshuffle=True, KVBlockSize=64, WavePerEU=2,
        )  # fmt: skip
        return t.out

    return batch.case(call, batch.logits(-torch.inf), cache=batch.cache(shuffled=True))


@case(block1=(1,), block1024=(1024,))
def paged_logits(block_size):
    batch, shuffled = index.Batch(block_size=block_size), block_size > 1

    def call(t):
        aiter.paged_mqa_logits(
            t.q, t.cache, t.weights, t.out, t.ends, t.tables, WIDTH,
            Preshuffle=shuffled, KVBlockSize=block_size,
        )  # fmt: skip
        return t.out

    return batch.case(call, batch.logits(UNTOUCHED), cache=batch.cache(shuffled))


@case()
def paged_logits_by_head():
    batch = index.Batch(next_n=2, heads=2)

    def call(t):
        aiter.deepgemm_fp8_paged_mqa_logits_stage1(
            t.q, t.cache, t.weights, t.out, t.ends, t.tables, WIDTH, ChunkQ=2
        )
        return t.out

    return batch.case(
        call, batch.terms(-torch.inf), cache=batch.cache(), out=untouched(2, 6, WIDTH)
    )


@case(triton=(aiter.fp8_mqa_logits,), gfx950=(aiter.mqa_logits,))
def ragged_logits(function):
    batch = index.Ragged()
    return batch.case(lambda q, _, *rest: function(q, *rest, clean_logits=False), batch.logits())


@case()
def ragged_logits_on_gfx942():
    batch = index.Ragged()
    expected = batch.logits(-torch.inf)
    return batch.case(lambda q, _, *rest: aiter.flydsl_fp8_mqa_logits(q, *rest), expected)


@case()
def fp4_prefill():
    batch = index.Batch(next_n=3, fp4=True).with_starts()
    tensors = batch.fp4_for_aiter()

    def call(t):
        rows = t.sequences, t.starts, t.ends.flatten()
        _, cta_info, n_ctas = aiter.compute_prefill_schedule(*rows, 256, 512, WIDTH)
        aiter.flydsl_pa_mqa_logits_fp4_prefill(
            t.q.flatten(0, 1), t.q_scales.flatten(0, 1), t.codes, t.scales, t.tables, t.weights,
            *rows, WIDTH, weight_scale=0.5, cta_info=cta_info, n_ctas=n_ctas, out=t.out,
        )  # fmt: skip
        return t.out

    return batch.case(call, (batch.logits() / 2).nan_to_num(UNTOUCHED), **tensors)


@case(with_values=(True,), values_none=(False,))
def top_k_decode(with_values):
    def call(t):
        aiter.top_k_per_row_decode(
            t.logits, 1, t.lens, t.buffer[1:, :K], 3, *t.logits.stride(),
            k=K, stable=True, values=t.values if with_values else None,
        )  # fmt: skip
        return (t.buffer, t.values) if with_values else t.buffer

    return index.top_k_case(call, index.Batch(heads=1), -torch.inf if with_values else None)


@case()
def top_k_prefill():
    def call(t):
        aiter.top_k_per_row_prefill(
            t.logits, t.starts, t.ends, t.buffer[1:, :K], None, 9, *t.logits.stride(), k=K
        )
        return t.buffer

    return index.top_k_case(call, index.Batch(next_n=3, heads=1).with_starts())


@case(fp8=(1, False), speculative=(4, False), fp4=(1, True))
def deep_gemm_paged(next_n, fp4):
    """The metadata is copied into a buffer. A block holds all the layers, so its stride is long."""
    batch, sms = index.Batch(next_n, fp4=fp4), deep_gemm.get_num_sms()

    def call(t):
        metadata = deep_gemm.get_paged_mqa_logits_metadata(t.ends, 64, sms)
        t.schedule.copy_(metadata)
        q = (t.q.view(torch.int8), t.q_scales.view(torch.int32)[..., 0]) if fp4 else (t.q, None)
        return deep_gemm.fp8_fp4_paged_mqa_logits(
            q, t.layers[:, 1], t.weights, t.ends, t.tables, t.schedule, WIDTH,
            logits_dtype=torch.float32,
        )  # fmt: skip

    layers = torch.stack([0 * batch.cache(), batch.cache()], dim=1)
    return batch.case(call, batch.logits(), layers=layers, schedule=torch.zeros(sms + 1, 2).int())


@case(fp8=(False,), fp4=(True,))
def deep_gemm_ragged(fp4):
    batch = index.Ragged(fp4)

    def call(q, q_scales, k, k_scales, *rest):
        return deep_gemm.fp8_fp4_mqa_logits(
            (q, q_scales if fp4 else None), (k, k_scales[:, 0]), *rest, batch.LONGEST,
            logits_dtype=torch.float32,
        )  # fmt: skip

    return batch.case(call, batch.compressed())
