import pytest
import torch

from mqa_kernels.aiter import pa_decode_gluon
from tests.aiter.support import assert_refused, ints, strided, untouched
from tests.support import FN, Golden, assert_attention, golden_names

PER_TOKEN = "paged_attn_fp8_per_token"


def case(name="paged_attn_bf16", device="cpu", values="v_cache_shuffled"):
    g = Golden(name, device)
    return g.expected, {
        "output": untouched(*g.expected.shape, device=device, dtype=torch.bfloat16),
        "query": g.q,
        "key_cache": g.k_cache.view(g.kv_dtype),
        "value_cache": getattr(g, values).view(g.kv_dtype),
        "context_lengths": g.context_lens,
        "block_tables": g.block_tables,
        "softmax_scale": g.softmax_scale,
        "query_length": g.query_length,
        "max_context_partition_num": 8,
        "key_scale": g.k_scale,
        "value_scale": g.v_scale,
        "sinks": g.sinks,
        "sliding_window": g.peer_sliding_window,
    }


def run(arguments, **changes):
    arguments = arguments | {"output": arguments["output"].clone()} | changes
    pa_decode_gluon(**arguments)
    return arguments["output"]


@pytest.mark.parametrize("values", ["v_cache", "v_cache_shuffled"])
@pytest.mark.parametrize("name", golden_names("paged_attn_*"))
def test_golden(device, name, values):
    expected, arguments = case(name, device, values)
    assert_attention(run(arguments), expected)


def test_strided_tensors(device):
    expected, arguments = case(PER_TOKEN, device)
    names = ("output", "query", "context_lengths", "block_tables", "key_scale", "value_scale")
    assert_attention(run(arguments, **{name: strided(arguments[name]) for name in names}), expected)


@pytest.mark.parametrize(
    ("queries", "options", "keys"),
    [
        (1, {"sliding_window": 8}, 7),
        (3, {"sliding_window": 8}, 5),
        (6, {"sliding_window": 8}, 2),
        (3, {"sliding_window": 8, "ps": False}, 8),
        (3, {"sliding_window": 8, "ps": False, "context_partition_size": 16}, 5),
        (3, {"sliding_window": -1}, 32),
    ],
)
def test_which_keys_each_query_sees(device, queries, options, keys):
    # Equal scores over one-hot values leave a mark in the output for each key that is seen.
    caches = torch.zeros(1, 1, 4, 32, 8), torch.eye(32)[None, None]
    query, output = torch.ones(2, queries, 1, 32, dtype=torch.bfloat16, device=device)
    caches = (x.to(device, torch.bfloat16) for x in caches)
    batch = ints([20], device), ints([[0]], device)
    pa_decode_gluon(output, query, *caches, *batch, 1.0, queries, 1, **options)
    ends = range(21 - queries, 21)
    seen = [row.nonzero().flatten().tolist() for row in output[:, 0]]
    assert seen == [list(range(end))[-keys:] for end in ends]


def test_one_element_scales_equal_the_same_scale_for_every_token():
    _, arguments = case(PER_TOKEN)
    scales = {name: arguments[name].mean()[None] for name in ("key_scale", "value_scale")}
    repeated = {name: scale.repeat(5, 2, 64, 1) for name, scale in scales.items()}
    assert_attention(run(arguments, **scales), run(arguments, **repeated))
    repeated["key_scale"] = scales["key_scale"].expand(5, 2, 64, 1)
    assert_attention(run(arguments, **scales), run(arguments, **repeated))


@pytest.mark.parametrize("shape", [(1,), (4, 16, 1)])
def test_query_scales(device, shape):
    _, arguments = case(PER_TOKEN, device)
    scale = 2.0 ** torch.randint(-3, 0, shape).to(device)
    codes = (arguments["query"] / scale).to(FN)
    expected = run(arguments, query=(codes.float() * scale).bfloat16())
    assert_attention(run(arguments, query=codes, query_scale=scale), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alibi_slopes": torch.ones(16)}, "alibi_slopes is set"),
        ({"sliding_window": 2}, "sliding_window is 2, which shows a query no key"),
        ({"query_length": 1}, r"query has shape \[4, 16, 128\]"),
        ({"query_scale": torch.ones(4, 1, 1)}, "query_scale has shape"),
        ({"value_scale": torch.ones(1)}, "value_scale has shape"),
        ({"value_scale": torch.ones(())}, "value_scale has shape"),
        ({"value_scale": None}, "key_scale has shape"),
        ({"output": untouched(4, 16, 128, dtype=FN)}, "the dtype of output"),
        ({"context_lengths": ints([1, 193])}, "block_tables covers 192"),
    ],
)
def test_refusals(change, message):
    assert_refused(pa_decode_gluon, case(PER_TOKEN)[1] | change, message)
