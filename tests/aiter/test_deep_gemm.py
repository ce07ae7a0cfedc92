import pytest
import torch

from mqa_kernels import Device, deep_gemm
from tests.aiter.engines.index import pack
from tests.aiter.support import assert_refused, everywhere, ints
from tests.support import FN, Golden, assert_logits, golden_names

BF16 = torch.bfloat16


def paged_case(name="fp8_paged_lens2d", device="cpu"):
    g = Golden(name, device)
    if g.preshuffle:
        g.kv_cache = pack(g.k_values, g.k_scales.view(torch.uint8))[:, :, None]
    return g.expected, {
        "q": g.q.view(g.fp8_dtype) if g.fp8_dtype else (g.q.view(torch.int8), g.q_scale),
        "kv_cache": g.kv_cache,
        "weights": g.weights,
        "context_lens": g.context_lens,
        "block_table": g.block_tables,
        "schedule_meta": deep_gemm.get_paged_mqa_logits_metadata(g.context_lens, g.block_size, 4),
        "max_context_len": g.max_model_len,
    }


def ragged_case(name="fp8_ragged", device="cpu"):
    """The FP4 case lays the two sequences of a paged golden file end to end."""
    g = Golden(name, device)
    if g.fp8_dtype:
        q, kv = g.q.view(g.fp8_dtype), (g.kv.view(g.fp8_dtype), g.kv_scales)
        return g.expected, [q, kv, g.weights, g.cu_starts, g.cu_ends]
    keys, scales = (x[g.block_tables].flatten(0, 2) for x in (g.k_codes, g.k_e8m0))
    q = g.q.view(torch.int8).flatten(0, 1), g.q_scale.flatten(0, 1)
    kv = keys.view(torch.int8), scales.view(torch.int32)[:, 0]
    starts = ints([0, 0, 256, 256], device)
    expected = torch.full((4, 512), -torch.inf, device=device)
    expected[:2, :256], expected[2:, 256:] = g.expected.split(2)
    return expected, [q, kv, g.weights, starts, starts + g.context_lens.flatten()]


def compressed(logits, starts, width):
    padded = torch.nn.functional.pad(logits, (0, width), value=-torch.inf)
    return padded.gather(1, starts[:, None] + torch.arange(width, device=starts.device))


def assert_inside(actual, expected, tolerance):
    """For logits that were not cleaned."""
    assert_logits(actual.masked_fill(expected.isinf(), -torch.inf), expected, tolerance)


@pytest.mark.parametrize("name", golden_names("fp8_paged_*"))
def test_paged_golden(device, fp8_tolerance, name):
    expected, arguments = paged_case(name, device)
    actual = deep_gemm.fp8_paged_mqa_logits(**arguments, clean_logits=True)
    assert_logits(actual, expected, fp8_tolerance)
    assert (actual.dtype, actual.stride(0) % 256) == (torch.float32, 0)
    assert_inside(deep_gemm.fp8_paged_mqa_logits(**arguments), actual, 0)
    pair = {"q": (arguments["q"], None)}
    assert_inside(deep_gemm.fp8_fp4_paged_mqa_logits(**arguments | pair), actual, 0)


@everywhere
def test_paged_fp4_golden(device):
    expected, arguments = paged_case("fp4_decode_deepgemm", device)
    assert_logits(deep_gemm.fp8_fp4_paged_mqa_logits(*arguments.values(), True), expected, 1e-5)


def test_bfloat16_logits_are_the_rounded_ones(device):
    _, arguments = paged_case(device=device)
    exact = deep_gemm.fp8_fp4_paged_mqa_logits(*arguments.values(), True)
    rounded = deep_gemm.fp8_fp4_paged_mqa_logits(*arguments.values(), True, BF16)
    assert (rounded.dtype, rounded.stride(0) % 512) == (BF16, 0)
    assert torch.equal(rounded, exact.to(BF16))


@pytest.mark.parametrize(("asked", "dtype"), [(None, BF16), (torch.float32, torch.float32)])
def test_bfloat16_weights_give_bfloat16_logits_by_default(asked, dtype):
    _, (q, kv, weights, *bounds) = ragged_case()
    exact = deep_gemm.fp8_mqa_logits(q, kv, weights.to(BF16).float(), *bounds)
    actual = deep_gemm.fp8_fp4_mqa_logits(q, kv, weights.to(BF16), *bounds, logits_dtype=asked)
    assert actual.dtype == dtype
    assert torch.equal(actual, exact.to(dtype))


@pytest.mark.parametrize("name", ["fp8_ragged", "fp8_ragged_fnuz", "fp4_decode_deepgemm"])
def test_ragged_golden_whole_and_compressed(device, fp8_tolerance, name):
    expected, arguments = ragged_case(name, device)
    function = deep_gemm.fp8_mqa_logits if "fp8" in name else deep_gemm.fp8_fp4_mqa_logits
    actual = function(*arguments)
    assert_logits(actual, expected, fp8_tolerance if "fp8" in name else 1e-5)
    starts, ends = arguments[3:]
    width = int((ends - starts).max())
    assert starts.any()
    assert torch.equal(function(*arguments, True, width), compressed(actual, starts, width))


@pytest.mark.parametrize(
    ("options", "keywords", "dtype"),
    [
        pytest.param((False, 320), {}, torch.float32, id="upstream"),
        pytest.param((False, 320, BF16), {}, BF16, id="upstream-dtype"),
        pytest.param((320,), {"logits_dtype": BF16}, BF16, id="vllm"),
        pytest.param((320, BF16, ints([[0, 0]])), {}, BF16, id="vllm-by-position"),
        pytest.param((), {"max_seqlen_k": 320}, torch.float32, id="vllm-by-keyword"),
        pytest.param((320,), {"schedule_meta": None}, torch.float32, id="sglang"),
        pytest.param((320, ints([[0, 0]])), {}, torch.float32, id="sglang-by-position"),
    ],
)
def test_each_builds_signature_gives_compressed_columns(device, options, keywords, dtype):
    _, (q, *rest) = ragged_case(device=device)
    expected = compressed(deep_gemm.fp8_mqa_logits(q, *rest), rest[2], 320).to(dtype)
    actual = deep_gemm.fp8_fp4_mqa_logits((q, None), *rest, *options, **keywords)
    assert actual.dtype == dtype
    assert_inside(actual, expected, 0)


@everywhere
def test_a_width_of_1_is_not_taken_for_true(device, fp8_tolerance):
    expected, (q, kv, weights, starts, _) = ragged_case(device=device)
    actual = deep_gemm.fp8_fp4_mqa_logits(q, kv, weights, starts, starts + 1, 1)
    assert_inside(actual, compressed(expected, starts, 1), fp8_tolerance)


def test_the_metadata_fits_an_engines_buffer(device):
    sms = deep_gemm.get_num_sms()
    assert sms == Device.of("cuda" if torch.cuda.is_available() else "cpu").compute_units
    lens = ints([[5]], device)
    metadata = deep_gemm.get_paged_mqa_logits_metadata(lens, 64, sms // 2, indices=lens[0])
    assert (metadata.shape, metadata.dtype) == ((sms // 2 + 1, 2), torch.int32)
    assert metadata.device == lens.device


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": (torch.ones(2, 2, 64, 128).to(FN), torch.ones(2, 2, 64).int())}, "not MXFP8"),
        ({"q": torch.ones(2, 2, 64, 64).char()}, "q has no scales"),
        ({"q": torch.ones(2, 2, 64, 128)}, "the dtype of q is torch.float32"),
        ({"q": torch.ones(4, 64, 128).to(FN)}, "q has shape"),
        ({"max_context_len": -1}, "max_context_len is -1"),
        ({"max_context_len": 2**40}, "max_context_len is 1099511627776"),
        ({"max_context_len": 8}, "max_context_len is 8"),
        ({"logits_dtype": torch.float16}, "logits_dtype is torch.float16"),
        ({"context_lens": ints([[1] * 3] * 2)}, "context_lens has shape"),
    ],
)
def test_paged_refusals(change, message):
    assert_refused(deep_gemm.fp8_fp4_paged_mqa_logits, paged_case()[1] | change, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_seqlen_k": 2}, "max_seqlen_k is 2"),
        ({"max_seqlen_k": -1}, "max_seqlen_k is -1"),
        ({"kv": torch.ones(320, 128).to(FN)}, "kv has no scales"),
        ({"kv": (torch.ones(320, 128).to(FN), torch.ones(320).int())}, "not MXFP8"),
    ],
)
def test_ragged_refusals(change, message):
    names = ("q", "kv", "weights", "cu_seq_len_k_start", "cu_seq_len_k_end")
    arguments = dict(zip(names, ragged_case()[1], strict=True))
    assert_refused(deep_gemm.fp8_fp4_mqa_logits, arguments | change, message)
