"""A padded plan's launches must serve any batch with the same signature, as a graph's would."""

from functools import partial

import pytest
import torch
from mqa_kernels.planning.buffers import bucket

import mqa_kernels as mqa
from tests.support import random_index_cache, random_kv_cache


def standing_in(make_plan, tables, captured_lens, lens):
    """The padded plan of one batch, reading the arrays of another's; and that other's own plan."""
    captured, own = (make_plan(mqa.Rows.decode(tables, each)) for each in (captured_lens, lens))
    captured, current = captured.padded(), own.padded()
    assert captured.signature == current.signature != own.signature
    captured.update(current)
    return captured, own


@pytest.fixture
def triton_target(target):
    if target.backend == "torch":
        pytest.skip("only kernels read a plan's arrays alone")
    return target


def test_buckets_are_few_and_close():
    sizes = {size: bucket(size) for size in range(5000)}
    assert all(size <= padded <= size * 1.25 for size, padded in sizes.items())
    assert len(set(sizes.values())) < 50


def test_select(triton_target):
    cache, tables = random_index_cache(
        mqa.IndexLayout(head_dim=32), [640, 640], triton_target.device
    )
    make = partial(mqa.plan_select, cache, heads=16, k=40, split_kv=9, backend="triton")
    stand_in, own = standing_in(make, tables, [600, 150], [530, 100])
    q, weights = (torch.randn(2, 16, *more).to(triton_target.device) for more in ([32], []))
    actual, expected = (
        mqa.select(q, weights, cache, plan, return_slots=True) for plan in (stand_in, own)
    )
    assert all(map(torch.equal, actual[:3], expected[:3]))


def test_logits_of_the_default_width(triton_target):
    cache, tables = random_index_cache(
        mqa.IndexLayout(head_dim=32), [640, 640], triton_target.device
    )
    make = partial(mqa.plan_logits, cache, heads=16, split_kv=9, backend="triton")
    stand_in, own = standing_in(make, tables, [600, 150], [530, 100])
    q, weights = (torch.randn(2, 16, *more).to(triton_target.device) for more in ([32], []))
    actual, expected = (mqa.mqa_logits(q, weights, cache, plan) for plan in (stand_in, own))
    assert (actual.shape, expected.shape) == ((2, 640), (2, 530))
    assert torch.equal(actual[:, :530], expected)


def test_growing_logits_keep_their_signature_and_a_chosen_width_stays():
    cache, tables = random_index_cache(mqa.IndexLayout(head_dim=32), [1024], "cpu")

    def padded(length, **options):
        rows = mqa.Rows.decode(tables, [length])
        return mqa.plan_logits(cache, rows, heads=16, **options).padded()

    assert len({padded(length).signature for length in range(900, 960)}) == 1
    assert padded(900, width=1001).width == 1001


def test_attention(triton_target):
    layout = mqa.KVLayout(kv_heads=1, head_dim=64, block_size=64, dtype=torch.float16)
    cache, tables = random_kv_cache(layout, [200] * 10, triton_target.device)
    make = partial(mqa.plan_attention, cache, heads=8, split_kv=2, backend="triton")
    stand_in, own = standing_in(make, tables, [200] * 10, [70] * 9 + [3])
    q = torch.randn(10, 8, 64).to(triton_target.device, torch.float16)
    assert all(map(torch.equal, mqa.attend(q, cache, stand_in), mqa.attend(q, cache, own)))
