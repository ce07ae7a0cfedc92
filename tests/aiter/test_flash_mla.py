"""FlashMLA's functions."""

import pytest
import torch

from mqa_kernels import flash_mla
from tests.aiter.engines.latent import BF16, SCALE, Dense, Lists, Sparse
from tests.aiter.support import assert_refused, everywhere, ints, same_bytes, strided
from tests.support import Golden, assert_attention


def assert_golden(g, out, lse):
    assert out.dtype == BF16
    assert out.shape == g.expected.shape
    assert_attention(out.flatten(0, -3), g.expected.flatten(0, -3))
    torch.testing.assert_close(lse, g.expected_lse, rtol=1e-5, atol=1e-4)


@everywhere
def test_golden_dense(device):
    """The vector has the default scale."""
    g = Golden("mla_dense_bf16", device)
    results = flash_mla.flash_mla_with_kvcache(
        g.q, g.k_cache, g.block_table, g.cache_seqlens, 512, *flash_mla.get_mla_metadata(),
        causal=True,
    )  # fmt: skip
    assert_golden(g, *results)


@everywhere
@pytest.mark.parametrize(
    "name", ["mla_sparse_decode_656", "mla_v4_decode_ratio4", "mla_v4_decode_ratio128"]
)
def test_golden_sparse_decode(device, name):
    def declared(blocks, size):
        return size and blocks.flatten(1)[:, : size * g.token_bytes].unflatten(1, (size, 1, -1))

    g = Golden(name, device)
    results = flash_mla.flash_mla_with_kvcache(
        g.q, declared(g.k_cache, g.block_size), None, None, 512, *flash_mla.get_mla_metadata(),
        g.softmax_scale, False, True, g.indices, g.attn_sink,
        declared(g.extra_k_cache, g.extra_block_size), g.extra_indices, g.topk_length,
        g.extra_topk_length,
    )  # fmt: skip
    assert_golden(g, *results)


@everywhere
@pytest.mark.parametrize("wants_logs", [None, False])
def test_golden_sparse_prefill(device, wants_logs):
    g = Golden("mla_sparse_prefill_bf16", device)
    out, peaks, lse = flash_mla.flash_mla_sparse_fwd(
        g.q, g.kv, g.indices, g.sm_scale, g.d_v, g.attn_sink, g.topk_length,
        return_log2_lse=wants_logs,
    )  # fmt: skip
    if wants_logs is False:
        assert_attention(out, g.expected)
        assert (peaks, lse) == (None, None)
    else:
        assert_golden(g, out, lse)
        torch.testing.assert_close(peaks, g.expected_max_logits, rtol=1e-5, atol=1e-4)


@everywhere
@pytest.mark.parametrize("causal", [False, True])
def test_dense_takes_any_heads_block_size_and_strides_and_a_sink(device, causal):
    batch, sinks = Dense([3] * 3, block_size=24, heads=5), torch.randn(5) + 2

    def call(t):
        q, out = (strided(x).unflatten(0, (3, 3)) for x in (t.q, t.out))
        _, lse = flash_mla.flash_mla_with_kvcache(
            q, batch.pool.declared(t.blocks), t.tables, t.lens, 512, None, None, SCALE, causal,
            attn_sink=t.sinks, out=out,
        )  # fmt: skip
        return out.flatten(0, 1), lse.mT.flatten(0, 1)

    keys = batch.keys(causal)
    output = batch.attention(keys, sinks=sinks).output
    case = batch.case(call, output, batch.flash_lse(keys), sinks=sinks)
    case.check(call(case.on(device)))


@everywhere
def test_metadata_may_be_reused_with_other_lengths(device):
    metadata, _ = flash_mla.get_mla_metadata()
    cache = torch.arange(64, device=device).to(BF16).view(1, 64, 1, 1).repeat(1, 1, 1, 576)
    for length in (5, 63):
        out, _ = flash_mla.flash_mla_with_kvcache(
            cache.new_zeros(1, 1, 16, 576), cache, ints([[0]], device), ints([length], device), 512,
            metadata, out=torch.empty(1, 1, 16, 512, device=device),
        )  # fmt: skip
        torch.testing.assert_close(out, torch.full_like(out, (length - 1) / 2))


@everywhere
def test_an_invariant_row_is_the_same_alone_as_in_a_batch(device):
    batch = Sparse(Lists("fp8_656", 64, rows=3, k=200))
    q, blocks, indices = (x.to(device) for x in (batch.q, batch.blocks, batch.indices))

    def first_row(rows):
        return flash_mla.flash_mla_with_kvcache(
            q[:rows, None].float(), batch.declared(blocks), None, None, 512, None,
            indices=indices[:rows, None], enable_batch_invariant=True,
        )[0][0]  # fmt: skip

    assert same_bytes(first_row(1), first_row(3))


DENSE = {"indices": None, "block_table": ints([[0]] * 4), "cache_seqlens": ints([1] * 4)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head_dim_v": 576}, "head_dim_v is 576"),
        ({"causal": True}, "causal, with indices, is True"),
        ({"kv_format": "V41"}, "kv_format is 'V41'"),
        ({"kv_format": "V4"}, r"k_cache has shape \[2, 64, 1, 656\]; .* 1, 584\]"),
        ({"k_cache": torch.zeros(2, 64, 1, 528).byte()}, "last dimension of k_cache.* is 528"),
        ({"k_cache": torch.zeros(2, 64, 1, 584).byte()}, r"q has shape .* 512\]"),
        ({"indices": ints([[[128]]] * 4)}, r"indices\[0, 0\] is 128; .* from 0 to 127"),
        ({"topk_length": ints([1, 1])}, r"topk_length has shape \[2\]; it must be \[4\]"),
        ({"extra_indices_in_kvcache": ints([[[0]]] * 4)}, "extra_k_cache is None"),
        ({"extra_topk_length": ints([1] * 4)}, "extra_k_cache is None"),
        ({"indices": None}, "block_table or cache_seqlens is None"),
        (DENSE | {"topk_length": ints([1] * 4)}, "indices is None"),
        (DENSE | {"block_table": ints([[2]] * 4)}, r"block_tables\[0, 0\] is 2"),
    ],
)
def test_refusals(changes, message):
    batch = Sparse(Lists("fp8_656", 64))
    arguments = {
        "q": batch.q[:, None],
        "k_cache": batch.declared(batch.blocks),
        "block_table": None,
        "head_dim_v": 512,
        "cache_seqlens": None,
        "tile_scheduler_metadata": None,
        "indices": batch.padded[:, None],
        "out": batch.out[:, None],
    }
    assert_refused(flash_mla.flash_mla_with_kvcache, arguments | changes, message)
