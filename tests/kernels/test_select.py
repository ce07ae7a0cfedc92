import numpy as np
import pytest
import torch

from mqa_kernels import (
    IndexCache,
    IndexLayout,
    InvalidArgument,
    Rows,
    compile_count,
    mqa_logits,
    plan_logits,
    plan_select,
    reference_top_k,
    select,
)
from tests.support import random_index_cache


def queries(rows, device, head_dim=32):
    return torch.randn(rows, 16, head_dim).to(device), torch.randn(rows, 16).to(device)


@pytest.mark.parametrize("format", ["fp8_e4m3fn", "mxfp4"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"split_kv": 3},
        {"schedule": "legacy"},
        {"scratch_bytes": 70_000},
        {"scratch_bytes": 150_000},
    ],
)
def test_select_is_the_top_k_of_the_logits_under_any_plan(target, format, options):
    lens = [200, 0, 30]
    cache, tables = random_index_cache(
        IndexLayout(format=format, head_dim=32, block_size=16), lens, target.device
    )
    rows = Rows.prefill(tables, lens, [0, 6, 7, 9])
    q, weights = queries(9, target.device)
    plan = plan_select(cache, rows, heads=16, k=40, backend=target.backend, **options)
    result = select(q, weights, cache, plan, return_slots=True)

    logits = mqa_logits(
        q, weights, cache, plan_logits(cache, rows, heads=16, backend=target.backend)
    )
    expected = reference_top_k(logits, rows, 40)
    assert torch.equal(result.indices, expected)
    found, columns = expected >= 0, expected.clamp(min=0).long()
    assert torch.equal(result.scores, logits.gather(1, columns).where(found, -torch.inf))
    blocks = tables[rows.sequences].to(target.device).gather(1, columns // 16)
    assert torch.equal(result.slots.long(), (blocks * 16 + columns % 16).where(found, -1))
    assert result.nan_counts.sum() == 0
    assert plan.scratch_bytes <= options.get("scratch_bytes", np.inf)


def test_a_padding_sequence_selects_nothing(target):
    cache = IndexCache.zeros(IndexLayout(head_dim=32), 1, target.device)
    plan = plan_select(
        cache, Rows.decode([[0], [-1]], [3, 0], 4), heads=16, k=4, backend=target.backend
    )
    indices = select(*queries(4, target.device), cache, plan).indices
    assert indices.tolist() == [[0, 1, -1, -1], [0, 1, 2, -1], [-1] * 4, [-1] * 4]


@pytest.mark.parametrize("batch", [0, 3])
def test_empty_batches(target, batch):
    cache = IndexCache.zeros(IndexLayout(head_dim=32), 1, target.device)
    rows = Rows.decode(np.zeros((batch, 0), int), [0] * batch)
    plan = plan_select(cache, rows, heads=16, k=2, backend=target.backend)
    result = select(*queries(batch, target.device), cache, plan, return_slots=True)
    assert result.indices.tolist() == result.slots.tolist() == [[-1, -1]] * batch


def test_a_long_prefill_stays_within_the_scratch_budget():
    cache = IndexCache.zeros(IndexLayout(), 520)
    rows = Rows.decode(np.tile(np.arange(520), (6144, 1)), [33280] * 6144)
    plan = plan_select(cache, rows, heads=64, k=2048)
    assert plan.scratch_bytes <= 256 << 20
    assert sum(len(work.rows) for work in plan.work()) == 6144
    with pytest.raises(InvalidArgument, match="scratch_bytes is 1000; it must be an integer from"):
        plan_select(cache, rows, heads=64, k=2048, scratch_bytes=1000)


def test_all_chunks_of_rows_share_one_copy_of_the_tables():
    cache, lens = IndexCache.zeros(IndexLayout(), 4096), [2**18] + [64] * 63
    rows = Rows.decode(np.arange(64 * 4096).reshape(64, -1) % 4093, lens, 512)
    plan = plan_select(cache, rows, heads=64, k=16, scratch_bytes=16 << 20)
    assert len(plan.spec.segments) > 10
    assert len({work.tables.data_ptr() for work in plan.work()}) == 1


@pytest.mark.gpu
def test_no_batch_causes_a_compile():
    cache = IndexCache.zeros(IndexLayout(head_dim=32), 16, "cuda")

    def run(batch, next_n, blocks, k, **options):
        rows = Rows.decode(
            torch.randint(16, (batch, blocks)), [blocks * 64 - 3] * batch, batch * next_n
        )
        select(
            *queries(len(rows), "cuda"), cache, plan_select(cache, rows, heads=16, k=k, **options)
        )

    run(2, 1, 2, 8)
    compiled = compile_count()
    for batch in (1, 3, 16, 17):
        for blocks in (1, 15, 700):
            for next_n, k in ((1, 1), (2, 2048), (5, 33)):
                run(batch, next_n, blocks, k, scratch_bytes=1 << 20)
    assert compile_count() == compiled > 0
