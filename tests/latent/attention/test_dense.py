from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mqa_kernels import (
    DeviceRows,
    IndexCache,
    IndexLayout,
    InvalidArgument,
    LatentCache,
    LatentLayout,
    LatentScoring,
    Rows,
    attend_latent,
    compile_count,
    plan_latent,
    plan_sparse,
)
from mqa_kernels.formats.latent_layout import TOKENS
from mqa_kernels.planning import chunks
from tests.latent.support import (
    SCORING,
    assert_matches,
    out_for,
    random_batch,
    random_queries,
    slots_of,
)
from tests.support import FN, FNUZ, Golden, assert_attention, random_latent_cache

MIXED = [(1, 150), (1, 0), (3, 70), (1, 64), (6, 6)]


def run(target, q, cache, rows, scoring=SCORING, **options):
    plan = plan_latent(cache, rows, heads=q.shape[1], backend=target.backend, **options)
    return attend_latent(q, cache, plan, scoring, out=out_for(target, q))


def check(target, layout, batch, heads=16, scoring=SCORING, q_dtype=None, **options):
    cache, rows = random_batch(target, layout, batch)
    q = random_queries(target, len(rows), heads, layout, q_dtype)
    seen = slots_of(cache, rows.windowed(options.get("window") or 2**24))
    result = run(target, q, cache, rows, scoring, **options)
    assert_matches(result, q, map(cache.gather, seen), scoring)


@pytest.mark.every_body
def test_golden_bfloat16(target):
    g = Golden("mla_dense_bf16", target.device)
    cache = LatentCache.from_blocks(LatentLayout(), g.k_cache.flatten(1).view(torch.uint8))
    rows = Rows.decode(g.block_table, g.cache_seqlens, 6)
    scoring = LatentScoring(softmax_scale=g.softmax_scale)
    output, lse = run(target, g.q.flatten(0, 1), cache, rows, scoring)
    assert_attention(output, g.expected.flatten(0, 1))
    expected = g.expected_lse.mT.flatten(0, 1)
    torch.testing.assert_close(lse, expected.masked_fill(expected.isposinf(), -torch.inf))


@pytest.mark.parametrize("name", ["mla_dense_fp8", "mla_dense_fp8_fnuz"])
@pytest.mark.every_body
def test_golden_fp8(target, name):
    g = Golden(name, target.device)
    layout = LatentLayout(format=f"fp8{str(g.kv_dtype)[12:]}", block_size=g.page_size)
    cache = LatentCache.from_blocks(layout, g.kv_buffer.flatten(1))
    tables = [x.tolist() for x in g.kv_indices.tensor_split(g.kv_indptr[1:-1].tolist())]
    lens = (g.kv_indptr.diff() - 1) * g.page_size + g.kv_last_page_lens
    scoring = LatentScoring(
        softmax_scale=g.sm_scale,
        q_descale=1.0 if g.q_scale is None else g.q_scale,
        kv_descale=g.kv_scale,
    )
    rows = Rows.prefill(tables, lens, g.qo_indptr)
    output, lse = run(target, g.q.view(g.q_dtype), cache, rows, scoring)
    assert_attention(output, g.expected)
    torch.testing.assert_close(lse, g.expected_lse, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("format", TOKENS)
def test_every_format(target, format):
    check(target, LatentLayout(format=format, block_size=16), MIXED, heads=8)


@pytest.mark.parametrize("heads", [1, 4, 12, 16, 17, 32, 64, 96, 128])
def test_head_counts(target, heads):
    check(target, LatentLayout(), [(1, 70), (2, 9), (1, 0)], heads)


@pytest.mark.parametrize("block_size", [1, 2, 24, 64, 256])
def test_block_sizes(target, block_size):
    check(target, LatentLayout(block_size=block_size), [(1, 300), (2, 65)])


@pytest.mark.parametrize("q_dtype", [torch.float32, torch.float16, FN, FNUZ], ids=str)
def test_query_types(target, q_dtype):
    scoring = LatentScoring(softmax_scale=0.2, q_descale=0.25, kv_descale=3.0)
    check(target, LatentLayout(format="fp8_e4m3fn"), [(2, 70)], 12, scoring, q_dtype)


@pytest.mark.parametrize("split_kv", [None, 1, 2, 7])
def test_a_sink_counts_once_under_every_split(target, split_kv):
    sinks = torch.tensor([-torch.inf, 0, 3, 9] * 4, device=target.device)
    scoring = replace(SCORING, sinks=sinks)
    check(target, LatentLayout(), [(1, 600), (1, 0), (2, 130)], 16, scoring, split_kv=split_kv)


@settings(max_examples=10)
@given(
    batch=st.lists(st.tuples(st.integers(0, 6), st.integers(0, 200)), min_size=1, max_size=3),
    window=st.none() | st.integers(1, 100),
    split_kv=st.none() | st.integers(1, 4),
)
def test_any_batch(target, batch, window, split_kv):
    layout = LatentLayout(block_size=16)
    check(target, layout, [(1, 5), *batch], heads=8, window=window, split_kv=split_kv)


def test_a_device_plan_follows_its_tensors(target):
    cache, tables = random_latent_cache(LatentLayout(), [200] * 3, target.device)
    lens = torch.tensor([200, 1, 77], device=target.device)
    rows = DeviceRows.decode(tables.to(target.device), lens, 6)
    plan = plan_latent(cache, rows, heads=16, backend=target.backend)
    q = random_queries(target, 6, 16, cache.layout)
    for new in ([200, 1, 77], [0, 130, 64]):
        lens.copy_(torch.tensor(new))
        plan.update()
        result = attend_latent(q, cache, plan, SCORING, out=out_for(target, q))
        assert_matches(result, q, map(cache.gather, slots_of(cache, Rows.decode(tables, new, 6))))


def test_pausing_changes_no_bit(target, monkeypatch):
    monkeypatch.setattr(chunks, "ATTENTION_CHUNK_FLOPS", 1)
    monkeypatch.setattr(chunks, "TORCH_CHUNK_FLOPS", 1)
    cache, rows = random_batch(target, LatentLayout(), [(9, 70), (8, 8)])
    device = replace(cache.device, compute_units=1)
    plan = plan_latent(cache, rows, heads=16, backend=target.backend, device=device)
    q, pauses = random_queries(target, len(rows), 16, cache.layout), []
    paused = attend_latent(q, cache, plan, SCORING, between_runs=lambda: pauses.append(1))
    assert pauses
    torch.testing.assert_close(paused, attend_latent(q, cache, plan, SCORING), rtol=0, atol=0)


@pytest.mark.gpu
def test_only_the_first_call_compiles(kernel_target):
    if kernel_target.device == "cpu":
        pytest.skip("the interpreter compiles nothing")
    check(kernel_target, LatentLayout(), [(1, 5)])
    before = compile_count()
    for batch, options in [(MIXED, {}), ([(1, 9000)], {}), ([(70, 300)], {"split_kv": 3})]:
        check(kernel_target, LatentLayout(), batch, **options)
    assert compile_count() == before


CACHE = LatentCache.zeros(LatentLayout(), 2)
SPARSE_PLAN = plan_sparse(CACHE, Rows.decode([[1]], [5]), heads=16, k=5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"plan": SPARSE_PLAN}, "the type of plan is SparsePlan; it must be LatentPlan"),
        ({"q": [0.0] * 576}, "the type of q is list; it must be Tensor"),
        ({"cache": CACHE.data}, "the type of cache is Tensor; it must be LatentCache"),
        ({"scoring": 0.1}, "the type of scoring is float; it must be LatentScoring"),
        ({"scoring": replace(SCORING, sinks=[0.0] * 16)}, "sinks is a list; it must be a tensor"),
        ({"q": torch.zeros(1, 16, 512)}, r"q has shape \[1, 16, 512\]; it must be \[1, 16, 576\]"),
        ({"out": torch.zeros(1, 16, 576)}, r"out has shape .* must be \[1, 16, 512\]"),
        ({"scoring": LatentScoring(softmax_scale=-1.0)}, "softmax_scale is -1.0"),
        ({"scoring": replace(SCORING, sinks=torch.zeros(8))}, r"sinks has shape \[8\]"),
        ({"cache": LatentCache.zeros(LatentLayout(format="fp8_656"), 2)}, "the plan is for 2"),
    ],
)
def test_bad_calls(change, message):
    plan = plan_latent(CACHE, Rows.decode([[1]], [5]), heads=16)
    call = {"q": torch.zeros(1, 16, 576), "cache": CACHE, "plan": plan, "scoring": SCORING}
    with pytest.raises(InvalidArgument, match=message):
        attend_latent(**call | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache": IndexCache.zeros(IndexLayout(), 2)}, "the type of cache is IndexCache"),
        ({"rows": [[1]]}, "the type of rows is list; it must be Rows or DeviceRows"),
        ({"heads": 129}, "query heads is 129; it must be an integer from 1 to 128"),
        ({"rows": Rows.decode([[2]], [5])}, r"block_tables\[0, 0\] is 2; it must be from 0 to 1"),
        ({"split_kv": 2, "schedule": "balanced"}, "cannot be set with the balanced"),
        ({"rows": Rows.ranges([[0]], [0], [1], [5])}, r"row_starts\[0\] is 1"),
    ],
)
def test_bad_plans(change, message):
    call = {"cache": CACHE, "rows": Rows.decode([[1]], [5]), "heads": 16}
    with pytest.raises(InvalidArgument, match=message):
        plan_latent(**call | change)
