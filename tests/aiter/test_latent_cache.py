"""The latent and fused writers, apart from the engines' own calls of them."""

import inspect
from functools import partial
from unittest import mock

import pytest
import torch

from mqa_kernels import Device, aiter
from tests.aiter.engines import CASES
from tests.aiter.engines.latent_writes import TOKENS, fused, index_case, indexer, latent_case
from tests.aiter.support import assert_refused, everywhere, in_kernels, same_bytes, strided
from tests.support import FN, FNUZ, Golden

OWN_CASES = [name for name in CASES if name.startswith("latent_writes-")]


@everywhere
@pytest.mark.parametrize("one_head", [False, True])
def test_concat_stores_aiters_bytes(device, one_head):
    g = Golden("mla_write_fp8", device)
    cache = g.cache_before.view(FN)
    aiter.concat_and_cache_mla(
        strided(g.kv_c), g.k_pe, cache[:, :, None] if one_head else cache, strided(g.slot_mapping),
        "fp8", g.scale,
    )  # fmt: skip
    assert same_bytes(cache, g.expected_cache)


def test_bytes_are_fp8_in_the_devices_flavour(device):
    keys, cache = torch.ones(1, 576, device=device), torch.zeros(1, 1, 576, device=device).byte()
    aiter.concat_and_cache_mla(*keys.split(512, dim=1), cache, torch.tensor([0]), "fp8", None)
    assert (cache.view(Device.of(device).native_fp8.dtype).float() == 1).all()


@in_kernels
@pytest.mark.parametrize("name", OWN_CASES)
def test_a_call_is_right_and_is_one_launch(device, name):
    from mqa_kernels.latent import write_triton

    case = CASES[name]()
    with mock.patch.object(write_triton, "launch", wraps=write_triton.launch) as launch:
        case.check(case.call(case.on(device)))
    assert launch.call_count == 1


@everywhere
@pytest.mark.parametrize("dtype", [torch.float16, FNUZ])
def test_rope_may_come_first(device, dtype):
    call = partial(fused, is_nope_first=False)
    case = latent_case(call, dtype, 4, is_neox=True, rope_first=True)
    case.check(case.call(case.on(device)))


def index_call(t):
    return indexer(t, 16, "ue8m0")


@everywhere
def test_the_indexer_takes_fnuz(device):
    case = index_case(index_call, 16, pow2=True, is_neox=True, dtype=FNUZ)
    case.check(case.call(case.on(device)))


@everywhere
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_indexers_head_that_is_not_finite_gets_a_nan_weight(device):
    t = index_case(index_call, 16, pow2=True, is_neox=True).on(device)
    t.q[0, 1, 100], t.q[3, 0, 5], t.q[4, 2] = torch.nan, torch.inf, 0
    q_out, weights, _ = index_call(t)
    assert weights.isnan().nonzero().tolist() == [[0, 1], [3, 0]]
    assert q_out.float().isfinite().all()


BOTH = pytest.mark.parametrize(
    "name", ["latent_writes-vllm_fused_into_padded_heads", "latent_writes-sglang_indexer"]
)


@everywhere
@BOTH
def test_a_skipped_token_may_have_a_stale_position(device, name):
    case = CASES[name]()
    t = case.on(device)
    t.table = torch.cat([t.table, t.table[t.positions[2:3]]])  # It takes the last row.
    t.positions[2] = 2**40
    case.check(case.call(t))


@in_kernels
@BOTH
def test_a_kernel_skips_slots_past_the_cache(device, name):
    case = CASES[name]()
    t = case.on(device)
    pool = torch.zeros(3, *t.cache.shape, dtype=torch.uint8, device=device)
    t.cache = pool[1].view(t.cache.dtype)
    t.slots.copy_(torch.tensor([32, 2**32, -2, 2**63 - 1, -(2**63), 47]))
    t.positions.copy_(t.slots)
    case.call(t)
    assert not pool.any()


def arguments_of(name, function):
    case = CASES[f"latent_writes-{name}"]()
    with mock.patch.object(aiter, function.__name__) as spy:
        case.call(case.on("cpu"))
    return inspect.signature(function).bind(*spy.call_args.args, **spy.call_args.kwargs).arguments


CONCAT = "atom_concat-fp8", aiter.concat_and_cache_mla
FUSED = "vllm_fused_into_padded_heads", aiter.fused_qk_rope_concat_and_cache_mla
INDEXER = "sglang_indexer", aiter.indexer_qk_rope_quant_and_cache
FAR = torch.full((TOKENS,), 40)


@pytest.mark.parametrize(
    ("call", "change", "message"),
    [
        (CONCAT, {"kv_cache_dtype": "fp8_ds_mla"}, "kv_cache_dtype is 'fp8_ds_mla'"),
        (CONCAT, {"kv_cache_dtype": "auto"}, "kv_cache, with 'auto', is torch.float8_e4m3fn"),
        (CONCAT, {"k_pe": torch.ones(TOKENS, 32)}, r"k_pe has shape \[6, 32\]"),
        (CONCAT, {"kv_c": torch.ones(TOKENS, 256)}, r"kv_cache has shape \[2, 16, 576\]; .* 320\]"),
        (CONCAT, {"scale": torch.zeros(1)}, "scale is 0.0"),
        (CONCAT, {"slot_mapping": FAR}, r"slots\[0\] is 40; it must be from -1 to 31"),
        (FUSED, {"kv_c": torch.ones(TOKENS, 2, 512)}, r"kv_c has shape \[6, 2, 512\]"),
        (FUSED, {"q_pe": torch.ones(5, 3, 64)}, "q_pe has shape .*; dimension 0 must be 6 or more"),
        (FUSED, {"q_out": torch.ones(576).expand(TOKENS, 3, 576)}, "q_out has strides"),
        (FUSED, {"q_scale": torch.ones(2)}, r"q_scale has shape \[2\]"),
        (FUSED, {"positions": FAR}, r"positions\[0\] is 40; it must be from 0 to 39"),
        (FUSED, {"cos_cache": torch.ones(40, 64)}, r"cos has shape \[40, 64\]"),
        (INDEXER, {"quant_block_size": 32}, "quant_block_size is 32; it must be one of 128"),
        (INDEXER, {"scale_fmt": "mxfp4"}, "scale_fmt is 'mxfp4'"),
        (INDEXER, {"q_out": torch.ones(8, 3, 128)}, "the dtype of q_out is torch.float32"),
        (INDEXER, {"weights_out": torch.ones(8, 4)}, r"weights_out has shape \[6, 4\]"),
        (INDEXER, {"norm_bias": torch.ones(64)}, r"norm_bias has shape \[64\]"),
        (INDEXER, {"positions": FAR}, r"positions\[0\] is 40"),
        (INDEXER, {"slot_mapping": FAR}, r"slots\[0\] is 40"),
    ],
)
def test_a_bad_call_is_refused_whole(call, change, message):
    assert_refused(call[1], arguments_of(*call) | change, message)
