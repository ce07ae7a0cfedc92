import pytest
import torch

from mqa_kernels import KVCache, KVLayout, Rows, Scoring, reference_attention
from mqa_kernels.aiter import unified_attention
from tests.aiter.support import UNTOUCHED, assert_refused, ints, same_bytes, strided, untouched
from tests.support import FN, Golden, assert_attention, golden_names

NAMED_ALIKE = [
    "cu_seqlens_q",
    "max_seqlen_q",
    "seqused_k",
    "max_seqlen_k",
    "softmax_scale",
    "window_size",
    "block_table",
    "softcap",
    "q_descale",
    "k_descale",
    "v_descale",
    "sinks",
    "shuffled_kv_cache",
]


def case(name="attn_bf16_plain", device="cpu"):
    g = Golden(name, device)
    return g.expected, {
        "q": g.q.view(g.q_dtype),
        "k": g.k_cache.view(g.kv_dtype),
        "v": g.v_cache.view(g.kv_dtype),
        "out": untouched(*g.expected.shape, device=device, dtype=torch.bfloat16),
        "causal": True,
    } | {key: getattr(g, key) for key in NAMED_ALIKE}


@pytest.mark.parametrize("name", golden_names("attn_*"))
def test_golden(device, name):
    expected, arguments = case(name, device)
    assert unified_attention(**arguments) is arguments["out"]
    assert_attention(arguments["out"], expected)


def test_strided_tensors_and_rows_past_the_last_sequence(device):
    expected, arguments = case("attn_mixed_softcap", device)
    arguments["q"] = torch.cat([arguments["q"], arguments["q"][:2]])
    arguments["out"] = untouched(33, 8, 64, device=device, dtype=torch.bfloat16)
    names = ("q", "out", "cu_seqlens_q", "seqused_k", "block_table")
    out = unified_attention(**arguments | {name: strided(arguments[name]) for name in names})
    assert_attention(out[:31], expected)
    assert (out[31:] == UNTOUCHED).all()


def test_with_one_query_at_most_token_b_belongs_to_sequence_b(device):
    expected, arguments = case(device=device)
    out = unified_attention(**arguments | {"cu_seqlens_q": ints([0] * 4, device)})
    assert_attention(out, expected)


@pytest.mark.parametrize(("left", "keys"), [(-1, None), (0, 1), (4, 5)])
def test_windows_and_alibi(left, keys):
    _, arguments = case("attn_mixed_softcap")
    slopes = torch.rand(8)
    layout = KVLayout(kv_heads=2, head_dim=64, block_size=16)
    cache = KVCache(layout, arguments["k"].flatten(1), arguments["v"].flatten(1))
    rows = Rows.prefill(*map(arguments.get, ("block_table", "seqused_k", "cu_seqlens_q")))
    scoring = Scoring(softmax_scale=0.125, softcap=5.0, alibi_slopes=slopes)
    expected = reference_attention(arguments["q"], cache, rows, scoring, window=keys).output
    out = unified_attention(**arguments | {"window_size": (left, 0), "alibi_slopes": slopes})
    assert_attention(out, expected)


def test_an_fp8_output_is_divided_by_its_scale_and_saturates(device):
    expected, arguments = case(device=device)
    arguments["output_scale"] = torch.tensor([2.0**-11], device=device)
    exact = unified_attention(**arguments | {"out": torch.empty_like(expected)})
    assert_attention(exact, expected * 2**11)
    assert exact.abs().max() > 500
    out = strided(untouched(*expected.shape, device=device, dtype=FN))
    unified_attention(**arguments | {"out": out})
    assert same_bytes(out, exact.cpu().clamp(-448, 448).to(FN))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"causal": False}, "causal is False"),
        ({"qq_bias": torch.zeros(1, 1)}, "qq_bias is set"),
        ({"skip_reduce": True}, "skip_reduce is set"),
        ({"q_scales": torch.ones(1)}, "NVFP4"),
        ({"k": torch.zeros(16, 16, 2, 64).byte()}, "NVFP4"),
        ({"shuffled_kv_cache": True}, "key_cache has shape"),
        ({"k_descale": torch.ones(3, 2)}, "k_descale has shape"),
        ({"output_scale": torch.zeros(1)}, "output_scale is 0.0"),
        ({"window_size": (1.5, 0)}, r"window_size\[0\] is 1.5"),
        ({"sinks": torch.ones(3)}, "sinks has shape"),
        ({"out": untouched(2, 16, 64)}, "out has shape"),
        ({"max_seqlen_q": 2, "cu_seqlens_q": ints([0, 2, 3, 4])}, r"cu_seqlens_q\[3\] is 4"),
        ({"block_table": ints([[16] * 10] * 3)}, "is 16; it must be from 0 to 15"),
    ],
)
def test_refusals(change, message):
    assert_refused(unified_attention, case()[1] | change, message)
