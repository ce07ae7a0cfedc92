"""Each family of compiled shapes, on a GPU or emulated: the interpreter has no compiler's bugs."""

import pytest
import torch

from mqa_kernels import IndexLayout, KVLayout
from tests.conftest import EMULATED, Target, skip_without
from tests.kernels import test_attention, test_logits
from tests.support import FN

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
