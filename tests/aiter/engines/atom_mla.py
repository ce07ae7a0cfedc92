import torch

from mqa_kernels import aiter
from tests.aiter.engines.case import case
from tests.aiter.engines.latent import BF16, SCALE, Dense, Lists, Sparse, scheduled
from tests.support import FN, FNUZ


@case(page1=(1,), page16=(16,))
def decode(page_size):
    batch = Dense([2] * 4, "fp8_e4m3fnuz", page_size, FNUZ)

    def call(t):
        _, lse = aiter.mla_decode_fwd(
            *batch.packed(t), 2, page_size=page_size, num_kv_splits=16, sm_scale=SCALE,
            q_scale=t.scales[0], kv_scale=t.scales[1], return_lse=True, g_kv_indptr=None,
            cp_world_size=1, cp_rank=0, causal=True, **scheduled(t, 2, page_size=page_size),
        )  # fmt: skip
        return t.out, lse

    return batch.case(call, *batch.attention(batch.keys(), **batch.descales))


@case()
def sparse_prefill():
    """Each row is a sequence of its selected slots."""
    batch = Sparse(Lists("bfloat16", rows=9))

    def call(t):
        aiter.mla_prefill_fwd(
            t.q, batch.declared(t.blocks), t.out, t.rows, t.indptr, t.entries, t.ones, 1, SCALE,
            0.0, None,
        )  # fmt: skip
        return t.out

    return batch.case(call, batch.output(), rows=torch.arange(10).int(), ones=torch.ones(9).int())


@case(bf16=("bfloat16_512", BF16), fp8=("fp8_544", FN), fnuz=("fp8_544_fnuz", FNUZ))
def v4_decode(format, dtype):
    """SGLang's call on gfx1250 is the same."""
    batch = Sparse(Lists(format))
    pool, scales = batch.blocks.tensor_split([512 * dtype.itemsize], dim=1)

    def call(t):
        return aiter.pa_decode_sparse(
            t.q, t.pool, t.entries, t.indptr, t.sinks, SCALE, has_invalid=False,
            kv_scales=None if dtype == BF16 else t.kv_scales,
        )  # fmt: skip

    parts = {"pool": pool.view(dtype).contiguous(), "kv_scales": scales.view(torch.float32).clone()}
    return batch.case(call, batch.output(sinks=batch.sinks), **parts)


@case()
def v4_prefill():
    """The cached prefix and this step's keys. SGLang's call is the same."""
    batch = Sparse(Lists("bfloat16_512", holes=True), Lists("bfloat16_512", k=8))

    def call(t):
        return aiter.pa_prefill_sparse(
            t.q, t.blocks.view(BF16), t.entries, t.indptr, t.extra_blocks.view(BF16),
            t.extra_entries, t.extra_indptr, t.sinks, SCALE,
        )  # fmt: skip

    return batch.case(call, batch.output(sinks=batch.sinks))
