"""Each family of compiled shapes, on a GPU or emulated: the interpreter has no compiler's bugs."""

import pytest
import torch

from mqa_kernels import IndexLayout, KVLayout, Rows, mqa_logits, plan_logits
from tests.conftest import EMULATED, Target, skip_without
from tests.kernels import test_attention, test_logits
from tests.support import FN, FNUZ, random_index_cache

pytestmark = [] if EMULATED else pytest.mark.gpu


@pytest.fixture(params=["triton", "gluon"])
def target(request):
    if EMULATED:
        return Target("cpu", request.param)
    skip_without(request.param)
    return Target("cuda", request.param)


@pytest.mark.parametrize("head_dim", [32, 64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, FN])
@pytest.mark.parametrize("order", ["plain", "shuffled", "shuffled_keys"])
@pytest.mark.parametrize(("block_size", "group"), [(16, 16), (128, 8)])
def test_attention_shapes(target, head_dim, dtype, order, block_size, group):
    layout = KVLayout(
        kv_heads=2, head_dim=head_dim, block_size=block_size, dtype=dtype, order=order
    )
    # Rows alone and in runs; with only whole tiles, only an edge, and both.
    batch = [(new, length) for new in (1, 5) for length in (17, 256, 443)]
    for split_kv in (1, 2):
        test_attention.check_against_reference(target, layout, batch, group, split_kv=split_kv)


@pytest.mark.parametrize("head_dim", [32, 64, 128])
@pytest.mark.parametrize("format", ["fp8_e4m3fn", "fp8_e4m3fnuz"])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(("block_size", "heads"), [(16, 32), (64, 20), (64, 128)])
def test_logits_shapes(target, head_dim, format, shuffled, block_size, heads):
    layout = IndexLayout(format=format, head_dim=head_dim, block_size=block_size, shuffled=shuffled)
    for next_n in (1, 2, 13, 14):
        test_logits.check_against_reference(target, layout, [17, 443], heads, next_n, split_kv=1)


@pytest.mark.parametrize(
    ("block_size", "heads", "dtype"),
    [
        (64, 64, FN),
        (128, 40, FN),
        (256, 64, torch.bfloat16),
        (64, 32, FN),
        (64, 128, FN),
        (64, 64, FNUZ),
    ],
)
def test_hopper_prefill_is_the_same_as_triton_bit_for_bit(block_size, heads, dtype):
    skip_without("gluon_hopper")
    lens, new = [1500, 64, 0, 443], [203, 5, 0, 1]
    layout = IndexLayout(block_size=block_size)
    cache, tables = random_index_cache(layout, lens, "cuda")
    causal = Rows.prefill(tables, lens, torch.tensor([0, *new]).cumsum(0))
    q = torch.randn(len(causal), heads, 128, device="cuda").to(dtype)
    weights = torch.randn(len(causal), heads, device="cuda")
    for rows in (causal, causal.windowed(300)):
        expected = mqa_logits(
            q, weights, cache, plan_logits(cache, rows, heads=heads, backend="triton")
        )
        for split_kv in (1, 3, 100):
            plan = plan_logits(cache, rows, heads=heads, split_kv=split_kv, backend="gluon_hopper")
            assert plan.spec.batch.shape.is_prefill
            assert torch.equal(mqa_logits(q, weights, cache, plan), expected)
