"""FP8 attention in blocks of 64.

The tests of these options in tests/kernels use blocks of 16, which Gluon does not serve on gfx942
and gfx950.
"""

import pytest
import torch

from mqa_kernels import KVLayout, Scoring
from tests.kernels.test_attention import both_kernels, check_against_reference
from tests.support import FN, FNUZ


@both_kernels
@pytest.mark.parametrize(
    "layout",
    [
        {"dtype": FN, "order": "shuffled"},
        {"dtype": FNUZ, "order": "shuffled_keys", "token_scales": True},
    ],
    ids=["fn", "fnuz"],
)
def test_all_scoring_options_together_among_stale_nans(target, kernel, layout):
    scoring = Scoring(
        softmax_scale=0.2,
        softcap=2.0,
        sinks=torch.randn(8),
        alibi_slopes=torch.rand(8) / 8,
        q_descale=0.5,
        k_descale=1.5,
        v_descale=3.0,
    )
    layout = KVLayout(kv_heads=2, head_dim=64, block_size=64, **layout)
    batch = [(3, 400), (3, 2), (3, 77)]
    check_against_reference(
        target, layout, batch, 4, scoring, window=300, kernel=kernel, split_kv=2
    )
