"""SGLang's padding has a length of 1 and writes to slot 0. Its attention lengths are int64."""

import torch

from mqa_kernels import aiter, deep_gemm
from tests.aiter.engines import index, kv
from tests.aiter.engines.case import case
from tests.aiter.engines.index import WIDTH
from tests.aiter.support import UNTOUCHED, untouched
from tests.support import FN


def attend(t, q, max_seqlen_q, window_size=(-1, -1), descales=(None, None, None), sinks=None):
    aiter.unified_attention(
        q=q, k=t.k, v=t.v, out=t.out, cu_seqlens_q=t.offsets, seqused_k=t.lens,
        max_seqlen_q=max_seqlen_q, max_seqlen_k=kv.MAX_KEYS, softmax_scale=kv.SOFTMAX_SCALE,
        causal=True, window_size=window_size, block_table=t.tables, softcap=0,
        q_descale=descales[0], k_descale=descales[1], v_descale=descales[2], sinks=sinks,
    )  # fmt: skip
    return t.out


@case()
def extend_with_a_page_size_of_1():
    batch, sinks = kv.Batch([1, 2, 19], 1, block_size=1), torch.randn(8)
    qkv = torch.cat([batch.q, 0 * batch.q[:, :4]], dim=1).flatten(1)

    def call(t):
        return attend(t, kv.split_qkv(t.qkv)[0], 19, (7, 0), sinks=t.sinks)

    expected = batch.attention(8, sinks=sinks)
    return batch.case(call, expected, qkv=qkv, sinks=sinks, lens=batch.lens.long())


@case()
def verify_with_narrower_values():
    batch = kv.Batch([3, 3, 3], 3, dims=(96, 80))
    return batch.case(lambda t: attend(t, t.q, 3), batch.attention(), lens=batch.lens.long())


@case()
def decode_in_fp8():
    batch, scales = kv.Batch([1, 1, 1], 1, dtype=FN), torch.rand(3, 1) / 2 + 0.5
    batch.q = batch.q.to(FN)

    def call(t):
        return attend(t, t.q, 1, descales=t.scales.unbind())

    expected = batch.attention(q_descale=scales[0], k_descale=scales[1], v_descale=scales[2])
    return batch.case(call, expected, scales=scales, lens=batch.lens.long())


@case(whole=(0, None), window=(9, 8))
def paged_decode(sliding_window, keys):
    batch, scales, sinks = kv.Batch([1, 1, 1], 1, dtype=FN), torch.rand(2, 1) + 0.5, torch.randn(8)

    def call(t):
        splits = aiter.get_recommended_splits(4, 2)
        sums = t.sinks.new_empty(4, 2, splits, 4)
        aiter.pa_decode_gluon(
            output=t.out, query=t.q, key_cache=t.k, value_cache=t.v, context_lengths=t.lens,
            block_tables=t.tables, softmax_scale=kv.SOFTMAX_SCALE, query_length=1,
            max_context_partition_num=splits, compute_type=FN, key_scale=t.scales[0],
            value_scale=t.scales[1], exp_sums=sums, max_logits=torch.empty_like(sums),
            temporary_output=t.q.new_empty(4, 2, splits, 4, 64), sinks=t.sinks,
            sliding_window=sliding_window, ps=True,
        )  # fmt: skip
        return t.out

    expected = batch.attention(keys, sinks=sinks, k_descale=scales[0], v_descale=scales[1])
    caches = {"k": kv.shuffled_keys(batch.k), "v": kv.shuffled_values(batch.v)}
    return batch.case(call, expected, **caches, scales=scales, sinks=sinks, lens=batch.lens.long())


@case()
def paged_logits_with_a_persistent_schedule():
    batch = index.Batch(padding_length=1)

    def call(t):
        schedule = aiter.deepgemm_fp8_paged_mqa_logits_persistent_schedule(3, 1, t.lens, WIDTH)
        aiter.deepgemm_fp8_paged_mqa_logits(
            t.q, t.cache, t.weights, t.out, t.lens, t.tables, WIDTH,
            Preshuffle=True, KVBlockSize=64, PersistentSchedule=schedule,
        )  # fmt: skip
        return t.out

    return batch.case(call, batch.logits(-torch.inf), cache=batch.cache(shuffled=True))


@case(verify=(3, 64), block1=(1, 1))
def paged_logits(next_n, block_size):
    batch, shuffled = index.Batch(next_n, block_size, padding_length=1), block_size > 1

    def call(t):
        aiter.deepgemm_fp8_paged_mqa_logits(
            t.q, t.cache, t.weights, t.out, t.lens, t.tables, WIDTH,
            Preshuffle=shuffled, KVBlockSize=block_size, WavePerEU=4,
        )  # fmt: skip
        return t.out

    return batch.case(call, batch.logits(-torch.inf), cache=batch.cache(shuffled))


@case(triton=(aiter.fp8_mqa_logits,), gfx950=(aiter.flydsl_fp8_mqa_logits,))
def ragged_logits(function):
    batch = index.Ragged(keys=192)

    def call(q, _, k, k_scales, *rest):
        return function(q, k, k_scales[:, 0], *rest, clean_logits=False)

    return batch.case(call, batch.logits())


@case()
def fp4_decode():
    """The tables have spare columns, and `cta_info` comes from a kernel of SGLang's own."""
    batch = index.Batch(fp4=True, padding_length=1)
    tensors = batch.fp4_for_aiter() | {"tables": torch.nn.functional.pad(batch.tables, (0, 4))}

    def call(t):
        return aiter.flydsl_pa_mqa_logits_fp4(
            t.q, t.q_scales, t.codes, t.scales, t.tables, t.weights, t.lens, WIDTH,
            weight_scale=1.0, next_n=1, block_k=256, kv_block_size=64, num_warps=4,
            parallel_unit_num=512, out=t.out, cta_info=t.cta_info, total_ctas=512,
        )  # fmt: skip

    return batch.case(call, batch.logits(UNTOUCHED), **tensors, cta_info=torch.ones(512, 4).int())


@case()
def fp4_prefill_into_a_part_of_the_logits():
    batch = index.Batch(next_n=3, fp4=True).with_starts()
    tensors = batch.fp4_for_aiter()

    def call(t):
        rows = t.sequences, t.starts, t.ends.flatten()
        aiter.compute_prefill_schedule(
            *rows, block_k=256, parallel_unit_num=16, max_seq_len=WIDTH, cta_info_out=t.cta_info
        )
        aiter.flydsl_pa_mqa_logits_fp4_prefill(
            t.q.flatten(0, 1), t.q_scales.flatten(0, 1), t.codes, t.scales, t.tables, t.weights,
            *rows, WIDTH, num_warps=4, out=t.out[1:, 3:], cta_info=t.cta_info, n_ctas=16,
        )  # fmt: skip
        return t.out

    expected = torch.nn.functional.pad(batch.logits(UNTOUCHED), (3, 0, 1, 0), value=UNTOUCHED)
    tensors |= {"out": untouched(*expected.shape), "cta_info": torch.ones(16, 6).int()}
    return batch.case(call, expected, **tensors)


@case(shuffled=(64, "ue8m0"), block1024=(1024, None))
def index_write_with_padding_in_slot_0(block_size, scale_fmt):
    def call(t):
        cache = t.cache.view(FN)
        aiter.indexer_k_quant_and_cache(t.k, cache, t.slots, 128, scale_fmt, preshuffle=True)
        return t.cache

    slots = torch.cat([1 + torch.randperm(2 * block_size - 1)[:5], torch.zeros(3).long()])
    return index.write_case(call, slots, bool(scale_fmt), block_size)


@case()
def gather():
    def call(t):
        aiter.cp_gather_indexer_k_quant_cache(
            t.cache.view(FN), t.dst_k.view(FN), t.dst_scale, t.tables, t.offsets, preshuffle=True
        )
        return t.dst_k, t.dst_scale

    return index.gather_case(call, index.Batch(padding_length=1, heads=1))


@case(decode=(1,), verify=(2,))
def deep_gemm_paged(next_n):
    """In verify a sequence's rows all have its length, and each has a copy of its table."""
    batch = index.Batch(next_n, padding_length=1)
    batch.ends = batch.lens[:, None].repeat(1, next_n)

    def call(t):
        metadata = deep_gemm.get_paged_mqa_logits_metadata(t.ends, 64, deep_gemm.get_num_sms())
        return deep_gemm.fp8_paged_mqa_logits(
            t.q, t.cache, t.weights, t.ends, t.tables[::next_n], metadata, WIDTH, clean_logits=False
        )

    tables = batch.tables.repeat_interleave(next_n, 0)
    return batch.case(call, batch.logits(), cache=batch.cache(), tables=tables)


@case(fp32=(torch.float32,), bf16=(torch.bfloat16,))
def deep_gemm_paged_fp4(dtype):
    """With a schedule from a kernel of SGLang's own. BF16 weights ask for BF16 logits."""
    batch = index.Batch(fp4=True, padding_length=1)
    batch.weights = batch.weights.to(dtype)

    def call(t):
        q = t.q.view(torch.int8), t.q_scales.view(torch.int32)[..., 0]
        options = {"indices": t.sequences} if dtype == torch.bfloat16 else {"clean_logits": False}
        logits = deep_gemm.fp8_fp4_paged_mqa_logits(
            q, t.cache, t.weights, t.ends, t.tables, t.schedule, WIDTH, **options
        )
        assert logits.dtype == dtype
        return logits

    schedule = torch.randint(99, (133, 2)).int()
    return batch.case(call, batch.logits(), cache=batch.cache(), schedule=schedule)


@case(unclean=(False, 0), clean=(True, 0), compressed=(False, index.Ragged.LONGEST))
def deep_gemm_ragged(clean, width):
    batch = index.Ragged(keys=192)

    def call(q, _, k, k_scales, *rest):
        keys = k, k_scales[:, 0]
        return deep_gemm.fp8_mqa_logits(q, keys, *rest, clean_logits=clean, max_seqlen_k=width)

    whole = batch.logits(-torch.inf) if clean else batch.logits()
    return batch.case(call, batch.compressed() if width else whole)


@case(whole=(False,), width=(index.Ragged.LONGEST,), false_and_width=(False, index.Ragged.LONGEST))
def deep_gemm_ragged_fp4(*options):
    batch = index.Ragged(fp4=True, keys=192)

    def call(q, q_scales, k, k_scales, *rest):
        return deep_gemm.fp8_fp4_mqa_logits((q, q_scales), (k, k_scales[:, 0]), *rest, *options)

    return batch.case(call, batch.compressed() if options[-1] else batch.logits())
