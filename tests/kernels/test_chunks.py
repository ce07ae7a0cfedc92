"""Long calls in chunks: where the cuts fall, and that they never show."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mqa_kernels as mqa
from mqa_kernels.planning import chunks
from tests.support import random_index_cache, random_kv_cache


def h100_plan(device, operation, batch, new_tokens, length, **options):
    tables = np.zeros((batch, length // 64 + 1), int)
    tables[:, 0] = np.arange(batch) % 2  # Equal neighbours would share their keys.
    rows = mqa.Rows.decode(tables, [length] * batch, batch * new_tokens)
    options |= {"heads": 64, "backend": "triton"}
    options["device"] = replace(mqa.Device.of(device), arch="sm_90", compute_units=132)
    if operation == "logits":
        cache = mqa.IndexCache.zeros(mqa.IndexLayout(), 2, device)
        return mqa.plan_logits(cache, rows, **options)
    cache = mqa.KVCache.zeros(mqa.KVLayout(kv_heads=8, head_dim=64, block_size=64), 2, device)
    return mqa.plan_attention(cache, rows, **options)


@given(st.lists(st.integers(0, 100), max_size=300), st.integers(1, 40), st.integers(1, 2000))
def test_cuts_are_aligned_and_chunks_are_bounded(flops, wave, budget):
    cuts = chunks.cut_chunks(np.array(flops, int), wave, budget)
    assert all(0 < cut < len(flops) for cut in cuts)
    assert all(a < b for a, b in pairwise(cuts))
    for start, stop in pairwise([0, *cuts, len(flops)]):
        assert sum(flops[start:stop]) <= 1.5 * budget + 100 * wave
    assert not cuts or sum(flops) >= budget / 2


def test_a_chunk_never_spills_into_another_wave():
    assert chunks.cut_chunks(np.full(200, 10), 33, 660) == (66, 132)
    assert chunks.cut_chunks(np.full(33, 1000), 33, 660) == ()


@pytest.mark.parametrize("shape", [(1, 1, 2**17), (8, 4, 2**17), (0, 1, 64)])
def test_decodes_are_not_cut(triton_target, shape):
    assert not h100_plan(triton_target.device, "logits", *shape).is_chunked
    for kernel in ("unified", "paged_decode"):
        assert not h100_plan(triton_target.device, "attend", *shape, kernel=kernel).is_chunked


@pytest.mark.parametrize("operation", ["attend", "logits"])
def test_prefills_are_cut_near_the_budget(triton_target, operation):
    if triton_target.interpreted and operation == "logits":
        pytest.skip("it takes the interpreter too long to group several waves of rows")
    shape = {"logits": (1, 8192, 2**15), "attend": (1, 1024, 2**16)}[operation]
    plan = h100_plan(triton_target.device, operation, *shape, split_kv=1)
    *_, work = plan.work()
    mean = work.host_rows().end.sum() * plan.spec.pair_flops / (len(work.cuts()) + 1)
    assert plan.is_chunked
    assert 0.5 * plan.spec.chunk_flops < mean < 1.5 * plan.spec.chunk_flops


@pytest.fixture
def small_device(target, monkeypatch):
    """A device on which a few items are a wave, and any wave is a chunk."""
    monkeypatch.setattr(chunks, "ATTENTION_CHUNK_FLOPS", 1)
    monkeypatch.setattr(chunks, "LOGITS_CHUNK_FLOPS", 1)
    monkeypatch.setattr(chunks, "TORCH_CHUNK_FLOPS", 1)
    return replace(mqa.Device.of(target.device), compute_units=2)


def check_chunks_do_not_show(call, plan):
    """`call` takes a plan and a callback, and returns tensors."""
    expected, compiled = call(plan, None), mqa.compile_count()
    for each in (plan, type(plan)(plan.spec.padded(), plan.buffer)):
        pauses = []
        assert all(map(torch.equal, call(each, lambda seen=pauses: seen.append(1)), expected))
        assert len(pauses) >= 2
    assert mqa.compile_count() == compiled


@pytest.mark.parametrize("split_kv", [1, 2])
def test_attention_in_chunks(target, small_device, split_kv):
    layout = mqa.KVLayout(kv_heads=2, head_dim=64, block_size=64, dtype=torch.float16)
    # Only rows past the first tile are split, and the interpreter is slow to merge them.
    cache, tables = random_kv_cache(layout, [100, 170, 3], target.device)
    rows = mqa.Rows.prefill(tables, [100, 170, 3], [0, 100, 101, 102])
    plan = mqa.plan_attention(
        cache, rows, heads=16, split_kv=split_kv, backend=target.backend, device=small_device
    )
    q = torch.randn(102, 16, 64).to(target.device, torch.float16)

    def call(plan, pause):
        out = torch.full_like(q, torch.nan)
        return mqa.attend(q, cache, plan, out=out, between_runs=pause)

    check_chunks_do_not_show(call, plan)


def test_logits_in_chunks(target, small_device):
    cache, tables = random_index_cache(mqa.IndexLayout(head_dim=32), [160], target.device)
    rows = mqa.Rows.decode(tables, [160], 42)
    plan = mqa.plan_logits(
        cache, rows, heads=16, split_kv=2, backend=target.backend, device=small_device
    )
    q, weights = (torch.randn(42, 16, *more).to(target.device) for more in ([32], []))
    check_chunks_do_not_show(
        lambda plan, pause: [mqa.mqa_logits(q, weights, cache, plan, between_runs=pause)], plan
    )


def test_a_decode_never_pauses(target):
    index, tables = random_index_cache(mqa.IndexLayout(head_dim=32), [100, 70], target.device)
    pauses, options = [], {"heads": 16, "backend": target.backend}
    q = torch.randn(2, 16, 32).to(target.device, torch.float16)
    plan = mqa.plan_logits(index, mqa.Rows.decode(tables, [100, 70]), **options)
    mqa.mqa_logits(q, q[..., 0], index, plan, between_runs=lambda: pauses.append("logits"))

    layout = mqa.KVLayout(kv_heads=2, head_dim=32, block_size=64, dtype=torch.float16)
    kv, tables = random_kv_cache(layout, [100, 70], target.device)
    plan = mqa.plan_attention(kv, mqa.Rows.decode(tables, [100, 70]), **options)
    mqa.attend(q, kv, plan, between_runs=lambda: pauses.append("attend"))
    assert pauses == []
