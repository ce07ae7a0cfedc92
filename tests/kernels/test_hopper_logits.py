"""`gluon_hopper`'s logits. Gluon has no interpreter, so these need the card."""

import pytest
import torch
import triton

from mqa_kernels import (
    DeviceRows,
    IndexCache,
    IndexLayout,
    LogitsPlan,
    Rows,
    mqa_logits,
    plan_logits,
    quantize_queries,
    reference_logits,
)
from mqa_kernels.aiter.logits import score
from tests.conftest import skip_without
from tests.support import FN, FNUZ, assert_logits, random_index_cache

pytestmark = pytest.mark.gpu

PLAIN_FP4, SHUFFLED_FP4 = IndexLayout(format="mxfp4"), IndexLayout(format="mxfp4", shuffled=True)
LENS = [2500, 64, 0, 443, 17]


@pytest.fixture(autouse=True)
def _on_hopper():
    skip_without("gluon_hopper")


def batches(tables):
    """Between them, groups of one to four rows under both launch settings."""
    causal = Rows.prefill(tables, LENS, torch.tensor([0, 43, 6, 0, 1, 5]).cumsum(0))
    decodes = (Rows.decode(tables, LENS, len(LENS) * next_n) for next_n in (1, 2))
    return causal, causal.windowed(300), *decodes


def logits(q, weights, cache, rows, q_scales=None, backend="gluon_hopper", **options):
    plan = plan_logits(cache, rows, heads=q.shape[1], backend=backend, width=max(LENS), **options)
    return mqa_logits(q, weights, cache, plan, q_scales=q_scales)


def fp4_queries(rows, heads):
    q, q_scales = quantize_queries(torch.randn(rows, heads, 128), PLAIN_FP4, backend="torch")
    return q.cuda(), q_scales.cuda(), torch.randn(rows, heads, device="cuda")


def lower_some(exponents, share, by):
    chosen = (torch.rand(exponents.shape, device="cuda") < share) & (exponents != 255)
    exponents -= by * chosen.to(torch.uint8)


@pytest.mark.parametrize(
    ("block_size", "shuffled", "heads", "dtype"),
    [
        (64, False, 64, FN),
        (64, True, 64, FN),
        (128, False, 40, FN),
        (192, True, 64, torch.bfloat16),
        (64, False, 32, FN),
        (64, True, 17, FN),
        (64, False, 128, FN),
        (64, False, 64, FNUZ),
    ],
)
def test_fp8_is_tritons_and_has_the_same_bits_in_any_company(block_size, shuffled, heads, dtype):
    layout = IndexLayout(block_size=block_size, shuffled=shuffled)
    cache, tables = random_index_cache(layout, LENS, "cuda")
    for rows in batches(tables):
        q = torch.randn(len(rows), heads, 128, device="cuda").to(dtype)
        weights = torch.randn(len(rows), heads, device="cuda")
        expected = logits(q, weights, cache, rows, backend="triton")
        actual = logits(q, weights, cache, rows, split_kv=1)
        # Later compilers sum the heads of Triton's kernel in another order.
        assert_logits(actual, expected, 0 if triton.__version__.startswith("3.6") else 1e-6)
        for split_kv in (3, 100):
            assert torch.equal(logits(q, weights, cache, rows, split_kv=split_kv), actual)
        for row in (0, 1, 4):
            one = slice(row, row + 1)
            assert torch.equal(logits(q[one], weights[one], cache, rows[[row]]), actual[one])


@pytest.mark.parametrize(
    ("layout", "heads"),
    [
        (PLAIN_FP4, 64),
        (SHUFFLED_FP4, 64),
        (IndexLayout(format="mxfp4", block_size=192), 40),
        (SHUFFLED_FP4, 32),
    ],
)
def test_fp4_is_right_and_has_the_same_bits_in_any_company(layout, heads):
    for outliers in (0, 0.001, 0.3):
        cache, tables = random_index_cache(layout, LENS, "cuda")
        lower_some(cache.scales, outliers, by=5)
        for rows in batches(tables):
            q, q_scales, weights = fp4_queries(len(rows), heads)
            lower_some(q_scales[::3], outliers, by=5)
            actual = logits(q, weights, cache, rows, q_scales, split_kv=1)
            expected = reference_logits(q, weights, cache, rows, max(LENS), q_scales=q_scales)
            assert_logits(actual, expected, 1e-6)
            assert torch.equal(logits(q, weights, cache, rows, q_scales, split_kv=7), actual)
            for row in ([0], [1], [4]):
                alone = logits(q[row], weights[row], cache, rows[row], q_scales[row])
                assert torch.equal(alone, actual[row])


@pytest.mark.parametrize("layout", [PLAIN_FP4, SHUFFLED_FP4])
@pytest.mark.parametrize(
    ("key_base", "query_base"), [(127, 127), (0, 167), (250, 87), (200, 86), (50, 200)]
)
def test_every_fp4_code_is_exact_at_every_spread_of_scales(layout, key_base, query_base):
    """Key t is the code `t % 16` throughout, with its first group `2 ** (t // 16)` times larger."""
    cache, token = IndexCache.zeros(layout, 2, "cuda"), torch.arange(80, device="cuda")
    codes = (token % 16 * 17).to(torch.uint8)[:, None].expand(-1, 64)
    exponents = torch.full((80, 4), key_base, dtype=torch.uint8, device="cuda")
    exponents[:, 0] += (token // 16).to(torch.uint8)
    cache.scatter(token, codes, exponents)
    # Sixes and minus sixes, at the widest spread of int8. relu(x) - relu(-x) is x.
    q = torch.zeros(1, 64, 64, dtype=torch.uint8, device="cuda")
    q_scales, weights = torch.full_like(q[..., :4], query_base), torch.zeros(1, 64, device="cuda")
    q[0, 0], q[0, 1], weights[0, 0], weights[0, 1] = 0x77, 0xFF, 1, -1
    q_scales[..., :3] += 3
    # The last 16 keys are outliers, which at either end of the range bfloat16 could not hold.
    rows = Rows.decode([[0, 1]], [64 if key_base in (0, 250) else 80])
    expected = reference_logits(q, weights, cache, rows, max(LENS), q_scales=q_scales)
    assert torch.equal(logits(q, weights, cache, rows, q_scales), expected.float())


@pytest.mark.parametrize("groups", [slice(1, 2), slice(None)])
def test_a_nan_scale_spoils_only_its_own_key_or_row(groups):
    cache, _ = random_index_cache(PLAIN_FP4, [64], "cuda")
    cache.scales[:] = 127
    cache.scales.view(-1, 64, 4)[:, 5, groups] = 255
    q, q_scales, weights = fp4_queries(4, 64)
    q_scales[2, 9, groups] = 255
    rows = Rows.ranges([[0]], [0] * 4, [0] * 4, [64] * 4)
    spoilt = torch.zeros(4, max(LENS), dtype=torch.bool)
    spoilt[:, 5] = spoilt[2, :64] = True
    assert torch.equal(logits(q, weights, cache, rows, q_scales).isnan().cpu(), spoilt)


@pytest.mark.parametrize("layout", [IndexLayout(), SHUFFLED_FP4])
def test_a_decode_without_a_plan_has_the_same_bits(layout, monkeypatch):
    cache, tables = random_index_cache(layout, LENS, "cuda")
    if layout.fp4:
        lower_some(cache.scales, 0.001, by=5)
    for count in (len(LENS), 2 * len(LENS)):
        q, q_scales = quantize_queries(torch.randn(count, 64, 128, device="cuda"), layout)
        weights = torch.randn(count, 64, device="cuda")
        rows = DeviceRows.decode(tables.cuda(), torch.tensor(LENS, device="cuda"), count)
        expected = logits(q, weights, cache, rows, q_scales)
        out = torch.full_like(expected, -torch.inf)
        with monkeypatch.context() as unplanned:
            unplanned.delattr(LogitsPlan.__base__, "update")
            score(out, q, q_scales, weights, cache, rows, max(LENS), clean=False)
        assert torch.equal(out, expected)


@pytest.mark.parametrize("layout", [IndexLayout(), SHUFFLED_FP4])
def test_a_bad_length_or_block_id_empties_only_its_own_sequence(layout):
    cache, tables = random_index_cache(layout, LENS, "cuda")
    tables, lens = tables.cuda(), torch.tensor(LENS, device="cuda")
    rows = DeviceRows.decode(tables, lens, 2 * len(LENS))
    q, q_scales = quantize_queries(torch.randn(len(rows), 64, 128, device="cuda"), layout)
    weights = torch.randn(len(rows), 64, device="cuda")
    expected = logits(q, weights, cache, rows, q_scales)
    expected[2:4] = expected[6:8] = -torch.inf
    for bad in (-(2**31), -1, 2**31 - 1):
        tables[1, 0] = lens[3] = bad
        assert torch.equal(logits(q, weights, cache, rows, q_scales), expected)
        unplanned = torch.full_like(expected, -torch.inf)
        score(unplanned, q, q_scales, weights, cache, rows, max(LENS), clean=False)
        assert torch.equal(unplanned, expected)


@pytest.mark.parametrize("layout", [IndexLayout(), PLAIN_FP4])
def test_a_pool_that_is_aligned_to_only_four_bytes_is_read(layout):
    aligned, tables = random_index_cache(layout, LENS, "cuda")
    pool = aligned.values.new_empty(aligned.num_blocks, layout.block_bytes + 4)
    cache = IndexCache.from_blocks(layout, pool[:, 4:])
    cache.values[:], cache.scales[:] = aligned.values, aligned.scales
    for rows in batches(tables)[::2]:
        q, q_scales = quantize_queries(torch.randn(len(rows), 64, 128, device="cuda"), layout)
        weights = torch.randn(len(rows), 64, device="cuda")
        actual, expected = (logits(q, weights, each, rows, q_scales) for each in (cache, aligned))
        assert_logits(actual, expected, 1e-6)
