"""The engines' calls of the latent and fused writers. A case's name starts with its engine."""

import torch

from mqa_kernels import IndexCache, IndexLayout, Rotation, aiter, reference_rotate, write_index_keys
from tests.aiter.engines.case import Case, case, exact
from tests.support import FN, FORMATS

BF16 = torch.bfloat16
TOKENS, HEADS, POSITIONS = 6, 3, 40


def halves(*shape):
    return torch.randn(shape).bfloat16()


def step(capacity):
    """With bfloat16 tables RoPE's products are exact, so every device rounds its sums alike."""
    slots, positions = torch.randperm(capacity)[:TOKENS], torch.randint(POSITIONS, (TOKENS,))
    slots[2], positions[2] = -1, 7
    angles = torch.rand(POSITIONS, 32) * 7
    table = torch.cat([angles.cos(), angles.sin()], dim=1).bfloat16()
    return {"slots": slots, "positions": positions, "table": table}


def rotated(x, t, is_neox):
    cos, sin = t["table"].chunk(2, dim=1)
    rotation = Rotation(t["positions"], cos=cos, sin=sin, is_neox=is_neox)
    return reference_rotate(x, rotation).float()


def stored(values, dtype, scale):
    if dtype not in FORMATS:
        return values.to(dtype).float()
    largest = torch.finfo(dtype).max
    return (values.float() * scale.reciprocal()).clamp(-largest, largest).to(dtype).float()


def latent_case(call, dtype, block_size, is_neox=None, every_query=False, rope_first=False):
    """Without `is_neox` there is no RoPE, and the only result is the cache."""
    t = step(32) | {"kv": halves(TOKENS, 576), "q_nope": halves(HEADS, TOKENS, 512)}
    t |= {"q": halves(TOKENS, HEADS, 192), "k_scale": torch.rand(1) / 50 + 1e-3}
    t |= {"q_scale": torch.rand(()) + 0.1, "q_out": halves(TOKENS, 4, 576).to(dtype)}
    t["cache"], live = halves(32 // block_size, block_size, 576).to(dtype), t["slots"] >= 0
    keys = t["kv"] if is_neox is None else rotated(t["kv"], t, is_neox)
    cache, q_out = t["cache"].float(), t["q_out"].float()
    keys = stored(keys, dtype, t["k_scale"]).roll(64 * rope_first, dims=-1)
    cache.view(-1, 576)[t["slots"][live]] = keys[live]
    if is_neox is None:
        return Case(call, t, [cache])
    q = rotated(torch.cat([t["q_nope"].transpose(0, 1), t["q"][..., 128:]], dim=2), t, is_neox)
    q, live = stored(q, dtype, t["q_scale"]).roll(64 * rope_first, dims=-1), live | every_query
    q_out[live, :HEADS] = q[live]
    return Case(call, t, [cache, q_out])


@case(bf16=(BF16, "auto"), fp8=(FN, "fp8"))
def atom_concat(dtype, kv_cache_dtype):
    def call(t):
        kv_c, k_pe = t.kv.split([512, 64], dim=1)
        aiter.concat_and_cache_mla(
            kv_c, k_pe, t.cache, t.slots, kv_cache_dtype=kv_cache_dtype, scale=t.k_scale
        )
        return t.cache

    return latent_case(call, dtype, 16)


@case(bf16=(BF16, 16, False), fp8_context_parallel=(FN, 1, True))
def atom_fused(dtype, block_size, every_query):
    """The keys have a dimension for their head, and the tables two more."""

    def call(t):
        kv_c, k_pe = t.kv[:, None].split([512, 64], dim=2)
        cos, sin = t.table[:, None, None].chunk(2, dim=3)
        aiter.fused_qk_rope_concat_and_cache_mla(
            t.q_nope.transpose(0, 1), t.q[..., 128:], kv_c, k_pe, t.cache, t.q_out[:, :HEADS],
            t.slots, t.k_scale, t.q_scale, t.positions, cos, sin,
            is_neox=False, is_nope_first=True, compute_all_q_rope=every_query,
        )  # fmt: skip
        return t.cache, t.q_out

    return latent_case(call, dtype, block_size, is_neox=False, every_query=every_query)


def fused(t, is_nope_first=True):
    aiter.fused_qk_rope_concat_and_cache_mla(
        t.q_nope.transpose(0, 1).contiguous(), t.q[..., 128:], *t.kv.split([512, 64], dim=1),
        t.cache, t.q_out[:, :HEADS], t.slots, t.k_scale, t.q_scale, t.positions,
        *t.table.chunk(2, dim=1), is_neox=True, is_nope_first=is_nope_first,
    )  # fmt: skip
    return t.cache, t.q_out


@case()
def vllm_fused_into_padded_heads():
    return latent_case(fused, FN, 16, is_neox=True)


def index_case(call, block_size, *, pow2, is_neox, every_query=False, dtype=FN):
    t = step(32) | {"q": halves(TOKENS + 2, HEADS, 128), "kw": halves(TOKENS + 2, 128 + HEADS)}
    t |= {"weight": torch.rand(128) + 0.5, "bias": torch.randn(128)}
    t |= {"q_out": halves(*t["q"].shape).to(dtype), "weights_out": torch.randn(TOKENS + 2, HEADS)}
    layout = IndexLayout(format=FORMATS[dtype], block_size=block_size, shuffled=block_size > 1)
    t["cache"] = torch.zeros(32 // block_size, layout.block_bytes, dtype=torch.uint8)
    k, weights = t["kw"][:TOKENS].split([128, HEADS], dim=1)

    def rope_on_first_half(x):
        return rotated(x.roll(64, dims=-1), t, is_neox).roll(64, dims=-1).bfloat16().float()

    k = torch.nn.functional.layer_norm(k.double(), (128,), None, None, 1e-6)
    k, cache = rope_on_first_half((k * t["weight"] + t["bias"]).bfloat16()), t["cache"].clone()
    key_scales = "pow2" if pow2 else "exact"
    write_index_keys(IndexCache.from_blocks(layout, cache), k, t["slots"], key_scales=key_scales)

    q, live = rope_on_first_half(t["q"][:TOKENS]), (t["slots"] >= 0) | every_query
    scales = q.abs().amax(dim=2) * (1 / torch.finfo(dtype).max)
    scales = scales.double().log2().ceil().exp2().float() if pow2 else scales
    q_out, weights_out = t["q_out"].float(), t["weights_out"].clone()
    q_out[:TOKENS][live] = stored(q, dtype, scales[..., None])[live]
    weights_out[:TOKENS][live] = (weights * scales * 0.3)[live]
    return Case(call, t, [q_out, weights_out, cache], exact_but_for_the_norm)


def exact_but_for_the_norm(actual, expected, result):
    """A layer norm's last bit depends on the device, and may move a code by one step."""
    if result.dtype != torch.uint8:
        return exact(actual, expected, result)
    assert (actual - expected).abs().sum() <= 1
    return None


def indexer(t, block_size, scale_fmt, **options):
    aiter.indexer_qk_rope_quant_and_cache(
        t.q, t.q_out, t.kw[:, 128:], t.weights_out, t.kw[:, :128],
        t.cache.view(-1, block_size, 132).view(t.q_out.dtype), t.slots, t.weight, t.bias,
        t.positions, *t.table.chunk(2, dim=1), 1e-6, 128, scale_fmt, 0.3,
        preshuffle=block_size > 1, **options,
    )  # fmt: skip
    return t.q_out, t.weights_out, t.cache


@case(v32=(16, True), glm_5=(1, False))
def atom_indexer(block_size, is_neox):
    def call(t):
        return indexer(t, block_size, "ue8m0", is_neox=is_neox)

    return index_case(call, block_size, pow2=True, is_neox=is_neox)


@case()
def sglang_indexer():
    def call(t):
        return indexer(t, 16, None, is_neox=False, compute_all_q_rope=True)

    return index_case(call, 16, pow2=False, is_neox=False, every_query=True)
