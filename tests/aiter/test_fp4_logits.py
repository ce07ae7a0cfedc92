import pytest
import torch

from mqa_kernels import IndexLayout, aiter, quantize_queries
from tests.aiter.engines.index import shuffled_scales
from tests.aiter.support import UNTOUCHED, assert_refused, ints, strided, untouched
from tests.support import Golden, assert_logits

CASES = ["fp4_decode", "fp4_decode_next2", "fp4_prefill"]


def case(name, device="cpu"):
    """The function that serves a golden file, its arguments, and the expected logits."""
    g = Golden(name, device)
    shared = ("q_scale", "kv_cache", "kv_scale", "block_tables", "weights", "max_seq_len")
    function, own = aiter.flydsl_pa_mqa_logits_fp4, ("context_lens", "next_n")
    if name == "fp4_prefill":
        function = aiter.flydsl_pa_mqa_logits_fp4_prefill
        own = ("row_to_batch", "local_starts", "local_ends")
    arguments = {key: getattr(g, key) for key in (*shared, *own, "weight_scale")}
    return function, arguments | {"q_fp4": g.q}, g.expected


def schedule(arguments):
    width = arguments["max_seq_len"]
    if "context_lens" in arguments:
        lens, next_n = arguments["context_lens"], arguments["next_n"]
        _, cta_info, count = aiter.compute_varctx_schedule(lens, 256, None, width, next_n)
        return {"cta_info": cta_info, "total_ctas": count}
    windows = (arguments[key] for key in ("row_to_batch", "local_starts", "local_ends"))
    _, cta_info, count = aiter.compute_prefill_schedule(*windows, 256, 512, width)
    return {"cta_info": cta_info, "n_ctas": count}


@pytest.mark.parametrize("name", CASES)
def test_golden(device, name):
    function, arguments, expected = case(name, device)
    actual = function(**arguments)
    assert_logits(actual, expected, 1e-5)
    spread = {key: strided(arguments[key]) for key in ("q_fp4", "q_scale", "weights")}
    assert torch.equal(function(**arguments | spread, **schedule(arguments)), actual)


def test_deepgemms_golden_once_it_is_rearranged(device):
    g = Golden("fp4_decode_deepgemm", device)
    actual = aiter.flydsl_pa_mqa_logits_fp4(
        g.q,
        shuffled_scales(g.q_scale[..., None].view(torch.uint8)),
        g.k_codes.view(-1, 1, 64, 4, 16).transpose(2, 3).contiguous(),
        g.k_e8m0.view(-1, 4, 16, 4).transpose(1, 3).reshape(-1, 1, 4, 64),
        g.block_tables,
        g.weights,
        g.context_lens,
        g.max_model_len,
        next_n=2,
    )
    assert_logits(actual, g.expected, 1e-5)


@pytest.mark.parametrize("heads", [16, 80, 128])
def test_every_head_finds_its_scale(heads):
    function, arguments, _ = case("fp4_decode")
    q = torch.randn(3, heads, 128) * 2.0 ** torch.randint(-3, 4, (3, heads, 1))
    codes, scales = (x[:, None] for x in quantize_queries(q, IndexLayout(format="mxfp4")))
    weights = torch.randn(3, heads)

    def run(part):
        own = {"q_fp4": codes[:, :, part], "q_scale": shuffled_scales(scales[:, :, part])}
        return function(**arguments | own | {"weights": weights[:, part]})

    by_head = sum(run(slice(head, head + 1)) for head in range(heads))
    assert_logits(run(slice(None)), by_head, 1e-5)


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("name", ["fp4_decode", "fp4_prefill"])
def test_out_is_cleaned_unless_it_comes_with_a_schedule(device, name, scheduled):
    function, arguments, expected = case(name, device)
    out = strided(untouched(*expected.shape, device=device))
    assert function(**arguments, out=out, **(schedule(arguments) if scheduled else {})) is out
    outside = expected.isinf()
    assert (out[outside] == (UNTOUCHED if scheduled else -torch.inf)).all()
    assert_logits(out[~outside], expected[~outside], 1e-5)


@pytest.mark.gpu
def test_a_stream_of_the_callers():
    function, arguments, expected = case("fp4_decode", "cuda")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    actual = function(**arguments, stream=stream)
    stream.synchronize()
    assert_logits(actual, expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("fp4_decode", {"next_n": 2}, "next_n is 2; it must be one of 1"),
        ("fp4_decode", {"cta_info": ints([[0, 0, 1, 0]])}, "cta_info and total_ctas"),
        ("fp4_decode", {"total_ctas": 4}, "cta_info and total_ctas"),
        ("fp4_decode", {"kv_block_size": 16}, "kv_block_size is 16"),
        ("fp4_decode", {"max_seq_len": 4}, "max_seq_len is 4"),
        ("fp4_decode", {"q_scale": torch.ones(3, 1, 64, 4).byte()}, "q_scale has shape"),
        ("fp4_decode", {"q_fp4": torch.ones(3, 1, 64, 128).byte()}, "q_fp4 has shape"),
        ("fp4_decode", {"weight_scale": float("nan")}, "weight_scale is nan"),
        ("fp4_decode", {"stream": 0}, "stream is 0"),
        ("fp4_prefill", {"n_ctas": 4}, "cta_info and n_ctas"),
        ("fp4_prefill", {"row_to_batch": ints([2] * 10)}, "is 2; it must be from 0 to 1"),
    ],
)
def test_refusals(name, change, message):
    function, arguments, expected = case(name)
    assert_refused(function, arguments | {"out": untouched(*expected.shape)} | change, message)
