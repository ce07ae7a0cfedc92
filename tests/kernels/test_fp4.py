from dataclasses import replace

import pytest
import torch

from mqa_kernels import (
    Device,
    IndexCache,
    IndexLayout,
    InvalidArgument,
    Rows,
    mqa_logits,
    plan_logits,
    quantize_queries,
    reference_logits,
    write_index_keys,
)
from mqa_kernels.indexer.cache import reorder_blocks
from tests.support import Golden, assert_logits, random_index_cache

PLAIN, SHUFFLED = IndexLayout(format="mxfp4"), IndexLayout(format="mxfp4", shuffled=True)
CASES = ["fp4_decode", "fp4_decode_next2", "fp4_decode_deepgemm", "fp4_prefill"]


def golden_case(name, device):
    g = Golden(name, device)
    q = g.q.flatten(0, -3)
    if "deepgemm" in name:
        cache = IndexCache.from_blocks(PLAIN, g.kv_cache.flatten(1))
        q_scales, weights = g.q_scale.view(torch.uint8), g.weights
    else:
        cache = IndexCache(SHUFFLED, g.kv_cache.flatten(1), g.kv_scale.flatten(1))
        q_scales, weights = g.q_e8m0, g.weights.float() * g.weight_scale
    if "prefill" in name:
        rows = Rows.ranges(g.block_tables, g.row_to_batch, g.local_starts, g.local_ends)
    else:
        rows = Rows.decode(g.block_tables, g.context_lens, len(q))
    return g, q, q_scales.view(len(q), -1, 4), weights, cache, rows


def check_golden(name, where, **options):
    g, q, q_scales, weights, cache, rows = golden_case(name, where)
    plan = plan_logits(
        cache, rows, heads=q.shape[1], width=g.expected.shape[1], schedule="balanced", **options
    )
    assert_logits(mqa_logits(q, weights, cache, plan, q_scales=q_scales), g.expected, 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_golden(target, name):
    check_golden(name, target.device, backend=target.backend)


@pytest.mark.interpreter
@pytest.mark.parametrize("name", CASES)
def test_golden_through_the_scaled_products_of_gfx950(name):
    pytest.importorskip("triton", "3.9", reason="older interpreters have no dot_scaled")
    check_golden(name, "cpu", device=replace(Device.of("cpu"), arch="gfx950"))


@pytest.mark.parametrize("name", CASES)
def test_reference_and_layouts_match_golden(name):
    g, q, q_scales, weights, cache, rows = golden_case(name, "cpu")
    expected = reference_logits(q, weights, cache, rows, g.expected.shape[1], q_scales=q_scales)
    assert_logits(expected, g.expected, 1e-6)
    codes, exponents = cache.gather(torch.arange(cache.num_slots))
    assert torch.equal(codes, g.k_codes.flatten(0, 1))
    assert torch.equal(exponents, g.k_e8m0.flatten(0, 1))


@pytest.mark.parametrize("layout", [PLAIN, SHUFFLED])
def test_quantiser_golden(target, layout):
    g = Golden("fp4_quantize", target.device)
    codes, exponents = quantize_queries(g.x[None], layout, backend=target.backend)
    assert torch.equal(codes[0], g.expected_codes)
    assert torch.equal(exponents[0], g.expected_e8m0)

    cache, slots = IndexCache.zeros(layout, 2, target.device), torch.randperm(128)[:32]
    write_index_keys(cache, g.x, slots, backend=target.backend)
    codes, exponents = cache.gather(slots.to(target.device))
    assert torch.equal(codes, g.expected_codes)
    assert torch.equal(exponents, g.expected_e8m0)


def test_quantiser_at_the_extremes(target):
    x = torch.zeros(1, 2, 64, device=target.device)
    x[0, 0, 0], x[0, 1, 0], x[0, 1, 32] = 3e38, torch.inf, -0.25
    codes, exponents = quantize_queries(x, replace(PLAIN, head_dim=64), backend=target.backend)
    assert exponents[0].tolist() == [[253, 1, 127, 127], [255, 123, 127, 127]]
    assert codes[0, :, ::16].tolist() == [[6, 0], [0, 14]]


@pytest.mark.parametrize(
    ("heads", "head_dim", "block_size"), [(8, 64, 32), (24, 96, 1), (128, 128, 256)]
)
def test_shapes(target, heads, head_dim, block_size):
    layout, lens = replace(PLAIN, head_dim=head_dim, block_size=block_size), [300, 0, 3]
    cache, tables = random_index_cache(layout, lens, target.device)
    rows = Rows.decode(tables, lens, 12)
    q, weights = (
        torch.randn(12, heads, head_dim).to(target.device),
        torch.randn(12, heads).to(target.device),
    )
    actual = mqa_logits(
        q, weights, cache, plan_logits(cache, rows, heads=heads, split_kv=2, backend=target.backend)
    )
    codes, exponents = quantize_queries(q, layout, backend="torch")
    assert_logits(actual, reference_logits(codes, weights, cache, rows, q_scales=exponents), 1e-5)


def test_groups_of_one_key_may_have_any_scales(target):
    cache = IndexCache.zeros(PLAIN, 1, target.device)
    codes = torch.randint(256, (64, 64), dtype=torch.uint8, device=target.device)
    exponents = torch.tensor([30, 127, 200, 90], dtype=torch.uint8, device=target.device).repeat(
        64, 1
    )
    exponents[5, 1] = 255
    cache.scatter(torch.arange(64, device=target.device), codes, exponents)
    q, q_scales = codes[None, :16], (254 - exponents[None, 16:32])
    weights, rows = torch.ones(1, 16, device=target.device), Rows.decode([[0]], [64])
    actual = mqa_logits(
        q,
        weights,
        cache,
        plan_logits(cache, rows, heads=16, backend=target.backend),
        q_scales=q_scales,
    )
    expected = reference_logits(q, weights, cache, rows, q_scales=q_scales)
    assert actual[0].isnan().nonzero().tolist() == [[5]]
    assert torch.equal(actual.nan_to_num(), expected.float().nan_to_num())


def test_blocks_convert_between_aiters_order_and_deepgemms():
    g = Golden("fp4_decode")
    shuffled = torch.cat([g.kv_cache.flatten(1), g.kv_scale.flatten(1)], dim=1)
    plain = torch.cat([g.k_codes.flatten(1), g.k_e8m0.flatten(1)], dim=1)
    assert torch.equal(reorder_blocks(shuffled, SHUFFLED, PLAIN), plain)
    assert torch.equal(reorder_blocks(plain, PLAIN, SHUFFLED), shuffled)


def test_queries_must_suit_the_cache():
    cache = IndexCache.zeros(PLAIN, 1)
    plan, weights = plan_logits(cache, Rows.decode([[0]], [1]), heads=8), torch.ones(1, 8)
    with pytest.raises(InvalidArgument, match="q_scales is missing"):
        mqa_logits(torch.zeros(1, 8, 64, dtype=torch.uint8), weights, cache, plan)
    with pytest.raises(InvalidArgument, match=r"the dtype of q is torch\.float8_e4m3fn"):
        mqa_logits(torch.zeros(1, 8, 128, dtype=torch.float8_e4m3fn), weights, cache, plan)
