"""On gfx942 and gfx950, Gluon reads FP8 latent caches by default, and Triton stands in for it."""

import sys

import pytest
import torch

import mqa_kernels as mqa
from tests.conftest import EMULATED
from tests.support import assert_attention, random_latent_cache

pytestmark = pytest.mark.skipif(EMULATED == "gfx1250", reason="its default is Triton")


@pytest.mark.parametrize("heads", [16, 64])
def test_triton_stands_in_if_gluon_does_not_import(chip, heads, monkeypatch):
    monkeypatch.setattr("mqa_kernels.backends._unbuildable", set())
    monkeypatch.setitem(sys.modules, "mqa_kernels.latent.gluon_layouts", None)
    layout = mqa.LatentLayout(format=chip.device.native_fp8.name)
    cache, tables = random_latent_cache(layout, [150], "cpu")
    q, scoring = torch.randn(1, heads, 576).bfloat16(), mqa.LatentScoring(softmax_scale=0.05)

    def plan(**options):
        return mqa.plan_latent(cache, mqa.Rows.decode(tables, [150]), heads=heads, **options)

    default = plan()
    assert default.backend == "gluon"
    with pytest.warns(RuntimeWarning, match="cannot build 'gluon'"):
        output = mqa.attend_latent(q, cache, default, scoring).output
    exact = mqa.attend_latent(q.float(), cache, plan(backend="torch"), scoring).output
    assert_attention(output, exact)
    assert plan().backend == "triton"
