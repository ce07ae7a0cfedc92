import math

import ml_dtypes
import numpy as np
import pytest
import torch

from mqa_client import Client, InvalidArgument
from mqa_server.config.settings import ATOM_TOGGLES
from tests.support import Golden, assert_attention, golden_names


@pytest.fixture
def kv(client):
    return client.create_kv_cache(
        "kv", layers=2, num_blocks=2, kv_heads=1, head_dim=64, block_size=16
    )


def mean_call(*values, **changes):
    """Appends these values. The query is zero, so a row's output is the mean of what it sees."""
    new = torch.tensor(values, dtype=torch.float32)[:, None, None].expand(-1, 1, 64)
    tokens = {"keys": new, "values": new, "slots": range(len(values))}
    batch = {"block_tables": [[0]], "context_lens": [len(values)]}
    return {"layer": 0, "q": torch.zeros(1, 8, 64).bfloat16(), **tokens, **batch, **changes}


@pytest.mark.parametrize("name", golden_names("attn_*"))
def test_golden_on_a_resident_and_an_inline_cache(client, name):
    g = Golden(name)
    keys, values = g.k_cache.view(g.kv_dtype), g.v_cache.view(g.kv_dtype)
    cache = client.create_kv_cache(
        name,
        layers=1,
        num_blocks=len(keys),
        kv_heads=keys[0].numel() // (64 * g.block_size),
        head_dim=64,
        block_size=g.block_size,
        dtype=g.kv_dtype,
        layout="shuffled" if g.shuffled_kv_cache else "plain",
    )
    cache.import_blocks(
        layer=0,
        block_ids=range(len(keys)),
        blocks=torch.cat([g.k_cache.flatten(1), g.v_cache.flatten(1)], dim=1),
    )
    call = {
        "q": g.q.view(g.q_dtype),
        "block_tables": g.block_table,
        "context_lens": g.seqused_k,
        "cu_seqlens_q": g.cu_seqlens_q,
        "window": g.window_size[0] + 1 or None,
        **{
            n: getattr(g, n)
            for n in ("softmax_scale", "softcap", "sinks", "q_descale", "k_descale", "v_descale")
        },
    }
    output = cache.attend(layer=0, **call).output
    assert output.dtype == ml_dtypes.bfloat16
    assert_attention(output, g.expected)
    np.testing.assert_array_equal(
        client.inline_kv_cache(keys, values).attend(**call).output, output
    )


@pytest.mark.parametrize("name", golden_names("paged_attn_*"))
def test_paged_golden(client, name):
    g = Golden(name)
    cache = client.inline_kv_cache(
        g.k_cache.view(g.kv_dtype),
        g.v_cache.view(g.kv_dtype),
        k_scales=g.k_scale,
        v_scales=g.v_scale,
    )
    batch = {"block_tables": g.block_tables, "context_lens": g.context_lens}
    result = cache.attend(
        q=g.q, **batch, sinks=g.sinks, window=g.window_keys or None, kernel="paged_decode"
    )
    assert result.kernel == "paged_decode"
    assert_attention(result.output, g.expected)


def test_write_golden(client):
    g = Golden("write_kv_shuffled")
    cache = client.create_kv_cache(
        "kv", layers=1, num_blocks=3, kv_heads=2, head_dim=64, layout="shuffled"
    )
    cache.import_blocks(
        layer=0, block_ids=range(3), blocks=torch.stack([g.k_cache_before, g.v_cache_before], 1)
    )
    cache.write(layer=0, keys=g.key, values=g.value, slots=g.slot_mapping)
    expected = torch.stack([g.expected_k_cache, g.expected_v_cache], 1).flatten(1).view(torch.uint8)
    np.testing.assert_array_equal(cache.export_blocks(layer=0, block_ids=range(3)), expected)


@pytest.mark.parametrize("kernel", ["unified", "paged_decode"])
def test_attend_appends_then_applies_window_and_sink(kv, kernel):
    sinks = np.full(8, math.log(2))
    result = kv.attend(
        **mean_call(100, 2, 10), window=2, sinks=sinks, return_lse=True, kernel=kernel, split_kv=3
    )
    assert (result.output == 3).all()
    np.testing.assert_allclose(result.lse, math.log(4), rtol=1e-5)
    assert (result.kernel, result.split_kv) == (kernel, 3)
    assert kv.attend(**mean_call(1)).lse is None


def test_an_fp8_cache_appends_under_the_calls_descales(client):
    cache = client.create_kv_cache(
        "fp8", layers=1, num_blocks=1, kv_heads=1, head_dim=64, dtype="fp8_e4m3fn"
    )
    assert cache.info.spec.block_size == 128
    assert (cache.attend(**mean_call(1024)).output == 448).all()
    assert (cache.attend(**mean_call(1024), v_descale=4).output == 1024).all()


@pytest.mark.parametrize(
    ("setting", "toggles", "expected"),
    [
        (None, (None, None), "unified"),
        (None, ("0", None), "paged_decode"),
        (None, (None, "0"), "paged_decode"),
        (None, ("1", "0"), "unified"),
        ("unified", ("0", "0"), "unified"),
        ("paged_decode", ("1", "1"), "paged_decode"),
    ],
)
def test_the_request_then_the_setting_then_atoms_variables_pick_the_kernel(
    serve, monkeypatch, setting, toggles, expected
):
    for name, value in zip(ATOM_TOGGLES, toggles, strict=True):
        monkeypatch.setenv(name, value or "")
    with serve(decode_kernel=setting) as server, Client(server.address) as client:
        cache = client.create_kv_cache("kv", layers=1, num_blocks=1, kv_heads=1, head_dim=64)
        assert cache.attend(**mean_call(1)).kernel == client.info().decode_kernel == expected
        for kernel in ("unified", "paged_decode"):
            assert cache.attend(**mean_call(1), kernel=kernel).kernel == kernel
        assert cache.attend(**mean_call(*range(5), q=torch.zeros(5, 8, 64))).kernel == "unified"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": 0}, "window is 0"),
        ({"split_kv": 0}, "split_kv is 0"),
        ({"split_kv": 1, "schedule": "balanced"}, "cannot be set with the balanced"),
        ({"schedule": "legacy"}, "it needs split_kv"),
        ({"softcap": -1}, "softcap is -1"),
        ({"softmax_scale": math.nan}, "softmax_scale is nan"),
        ({"k_descale": 0}, "k_descale is 0"),
        ({"v_descale": 2}, "a write to a torch.bfloat16 cache needs 1"),
        ({"sinks": np.zeros(4)}, r"sinks has shape \[4\]; it must be \[8\]"),
        ({"sinks": [0.0] * 7 + [math.nan]}, r"sinks\[7\] is nan"),
        ({"alibi_slopes": [math.inf] * 8}, r"alibi_slopes\[0\] is inf"),
        ({"q": np.zeros((1, 8, 128))}, r"q has shape \[1, 8, 128\]"),
        ({"q": np.zeros((5, 8, 64)), "kernel": "paged_decode"}, "the same 1 to 4 causal rows"),
        ({"values": None}, "values is missing"),
        ({"block_tables": [[-1]]}, r"block_tables\[0, 0\] is -1"),
    ],
)
def test_a_refused_call_names_the_field_and_appends_nothing(kv, change, message):
    with pytest.raises(InvalidArgument, match=message):
        kv.attend(**mean_call(1, 2, **change))
    assert not kv.export_blocks(layer=0, block_ids=[0, 1]).any()


def test_an_inline_cache_must_have_the_shapes_of_a_layout(client):
    with pytest.raises(InvalidArgument, match="the shapes of one layout"):
        client.inline_kv_cache(
            np.zeros((2, 1, 8, 16, 8), np.float16), np.zeros((2, 16, 1, 64), np.float16)
        )
