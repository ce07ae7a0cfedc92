"""What the planning kernels make of a batch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mqa_kernels as mqa
from mqa_kernels.planning import schedule
from mqa_kernels.planning.batch import bucket
from mqa_kernels.planning.columns import Item
from tests.kernels.test_planning import BLOCKS, batches
from tests.support import random_index_cache, random_kv_cache

KV_LAYOUT = mqa.KVLayout(kv_heads=1, head_dim=32, block_size=64, dtype=torch.float16)


def plan(target, rows, units=132, heads=64, **options):
    cache = mqa.IndexCache.zeros(mqa.IndexLayout(), BLOCKS, target.device)
    device = replace(cache.device, compute_units=units)
    return mqa.plan_logits(cache, rows, heads=heads, device=device, backend="triton", **options)


def items_of(work):
    return Item(*work.items.cpu().numpy().T)


def unrelated(lens):
    """Rows that share no keys, in few sequences: the interpreter pays for each."""
    tables = np.arange(2)[:, None].repeat(-(-max(lens) // 64), axis=1)
    return mqa.Rows.ranges(tables, np.arange(len(lens)) % 2, [0] * len(lens), lens)


@pytest.mark.parametrize(
    "options", [{}, {"split_kv": 1}, {"split_kv": 3}, {"schedule": "balanced"}], ids=str
)
@settings(max_examples=8)
@given(rows=batches(), units=st.sampled_from([1, 3, 20]), heads=st.sampled_from([16, 128]))
def test_items_cover_each_groups_tiles_exactly_once(triton_target, options, rows, units, heads):
    (work,) = plan(triton_target, rows, units, heads, **options).work()
    covered = {}
    for item in map(Item._make, work.items.tolist()):
        group = range(item.first_row, item.first_row + item.row_count)
        assert item.first_tile < item.stop_tile
        table = work.tables[item.sequence].cpu().numpy()
        for row in group:
            keys = np.arange(rows.starts[row], rows.ends[row])
            np.testing.assert_array_equal(table[keys // 64], rows.slots(row, 64) // 64)
        covered.setdefault(group, []).extend(range(item.first_tile, item.stop_tile))

    assert sorted(row for group in covered for row in group) == np.flatnonzero(rows.ends).tolist()
    for group, tiles in covered.items():
        keys = range(rows.starts[group].min(), rows.ends[group].max())
        assert sorted(tiles) == sorted({key // work.division.tile for key in keys})


@pytest.mark.parametrize("split_kv", [1, np.int32(7), mqa.MAX_SPLIT_KV])
def test_a_fixed_split_is_used_as_given_and_makes_no_empty_item(triton_target, split_kv):
    split = plan(triton_target, unrelated([4096]), split_kv=split_kv)
    assert split.split_kv == split_kv
    assert len(next(split.work()).items) == min(split_kv, 4096 // 64)


def test_a_split_that_would_make_too_many_items_is_lowered(triton_target, monkeypatch):
    monkeypatch.setattr(schedule, "MAX_WORK_ITEMS", 31)
    item = items_of(next(plan(triton_target, unrelated([4096] * 3), split_kv=61).work()))
    assert np.bincount(item.first_row).tolist() == [10] * 3
    assert np.bincount(item.first_row, item.stop_tile - item.first_tile).tolist() == [64] * 3


@pytest.mark.parametrize("units", [132, 304])
def test_one_long_row_among_short_ones_is_balanced(triton_target, units):
    balanced = plan(
        triton_target, unrelated([128 * 1024] + [2048] * 63), units, schedule="balanced"
    )
    (work,) = balanced.work()
    item, wave = items_of(work), work.division.wave
    sizes = item.stop_tile - item.first_tile
    assert len(sizes) <= wave
    assert sizes.max() <= 1.25 * sizes.sum() / wave
    assert sizes.max() - sizes.min() <= 2
    assert balanced.split_kv == (item.first_row == 0).sum()


def test_the_default_reports_the_formula_but_only_legacy_runs_it(triton_target):
    rows = unrelated([16 * 1024] + [256] * 15)
    default, legacy, balanced = (
        plan(triton_target, rows, 20, schedule=name) for name in (None, "legacy", "balanced")
    )
    assert (default.schedule, default.split_kv) == (legacy.schedule, legacy.split_kv)
    assert torch.equal(next(default.work()).items, next(balanced.work()).items)
    assert (items_of(next(legacy.work())).first_row == 0).sum() == legacy.split_kv == 10


def test_balancing_takes_many_rows_and_empty_ones(triton_target):
    count = 150 if triton_target.interpreted else 6144
    lens = np.random.default_rng(0).integers(4096, size=count)
    lens[::3] = 0
    item = items_of(next(plan(triton_target, unrelated(lens), 20, schedule="balanced").work()))
    tiles = np.bincount(item.first_row, item.stop_tile - item.first_tile, minlength=count)
    np.testing.assert_array_equal(tiles, -(-lens // 64))


@pytest.mark.parametrize("schedule", ["legacy", "balanced"])
@pytest.mark.parametrize("rows", [unrelated([0, 0]), mqa.Rows.decode(np.zeros((0, 2), int), [])])
def test_a_batch_without_keys_has_no_work(triton_target, rows, schedule):
    assert len(next(plan(triton_target, rows, schedule=schedule).work()).items) == 0


@pytest.mark.parametrize("on_device", [False, True])
def test_only_rows_with_equal_tables_share_their_keys(triton_target, on_device):
    tables = torch.tensor(
        [[1, 2, -1], [1, 2, 3], [1, 5, 3], [4, 5, 3]], device=triton_target.device
    )
    lens = torch.tensor([128, 130, 130, 130], device=triton_target.device)
    rows = (mqa.DeviceRows if on_device else mqa.Rows).decode(tables, lens)
    item = items_of(next(plan(triton_target, rows, split_kv=1).work()))
    groups = zip(item.first_row.tolist(), item.row_count.tolist(), strict=True)
    assert sorted(group for group in groups if group[1]) == [(0, 2), (2, 1), (3, 1)]


def test_a_group_goes_on_across_the_schedulers_steps(triton_target):
    count = 100 if triton_target.interpreted else 1100
    rows = mqa.Rows.prefill([[0] * 20] * 2, [1, 1200], [0, 1, 1 + count])
    cache = mqa.KVCache.zeros(KV_LAYOUT, 1, triton_target.device)
    for work in mqa.plan_attention(cache, rows, heads=3, split_kv=1, backend="triton").work():
        assert set(items_of(work).row_count) <= set(work.division.group_sizes)
    item, size = items_of(work), work.division.group_rows
    assert item.first_row[::-1].tolist() == [*range(1, 1 + count, size)][: len(item.first_row)]
    assert len(item.first_row) >= count // size


def test_buckets_are_few_and_close():
    sizes = {size: bucket(size) for size in range(5000)}
    assert all(size <= padded <= size * 1.25 for size, padded in sizes.items())
    assert len(set(sizes.values())) < 50


def standing_in(make_plan, tables, captured_lens, lens):
    """One batch's padded launches on another's buffer, as in a graph; and that other's own plan."""
    captured, own = (make_plan(mqa.Rows.decode(tables, each)) for each in (captured_lens, lens))
    assert captured.spec.padded() == own.spec.padded() != own.spec
    return type(own)(captured.spec.padded(), own.buffer), own


def test_padded_launches_of_the_indexer_serve_another_step(triton_target):
    device, options = triton_target.device, {"heads": 16, "split_kv": 9, "backend": "triton"}
    cache, tables = random_index_cache(mqa.IndexLayout(head_dim=32), [640, 640], device)
    q, weights = torch.randn(2, 16, 32).to(device), torch.randn(2, 16).to(device)
    steps = tables, [600, 150], [530, 100]

    plans = standing_in(lambda rows: mqa.plan_select(cache, rows, k=40, **options), *steps)
    actual, expected = (mqa.select(q, weights, cache, plan, return_slots=True) for plan in plans)
    assert all(map(torch.equal, actual[:3], expected[:3]))

    plans = standing_in(lambda rows: mqa.plan_logits(cache, rows, **options), *steps)
    actual, expected = (mqa.mqa_logits(q, weights, cache, plan) for plan in plans)
    assert (actual.shape, expected.shape) == ((2, 640), (2, 530))
    assert torch.equal(actual[:, :530], expected)


def test_padded_launches_of_attention_serve_another_step(triton_target):
    cache, tables = random_kv_cache(KV_LAYOUT, [200] * 10, triton_target.device)
    options = {"heads": 8, "split_kv": 2, "backend": "triton"}
    plans = standing_in(
        lambda rows: mqa.plan_attention(cache, rows, **options), tables, [200] * 10, [70] * 9 + [3]
    )
    q = torch.randn(10, 8, 32).to(triton_target.device, torch.float16)
    assert all(map(torch.equal, *(mqa.attend(q, cache, plan) for plan in plans)))


def test_growing_logits_keep_their_padded_spec_and_a_chosen_width_stays():
    cache, tables = random_index_cache(mqa.IndexLayout(head_dim=32), [1024], "cpu")

    def padded(length, **options):
        rows = mqa.Rows.decode(tables, [length])
        return mqa.plan_logits(cache, rows, heads=16, **options).spec.padded()

    assert len({padded(length) for length in range(900, 960)}) == 1
    assert padded(900, width=1001).width == 1001


def decode_plans(target, tables, lens, **options):
    """Of the kernel for decodes, and of the general two for the same batch."""
    cache = mqa.KVCache.zeros(KV_LAYOUT, BLOCKS, target.device)
    tables, lens, offsets = (
        torch.as_tensor(x, device=target.device) for x in (tables, lens, range(len(lens) + 1))
    )
    forms = (
        mqa.DeviceRows.decode(tables, lens),
        mqa.DeviceRows.prefill(tables, lens, offsets, len(lens), 1),
    )
    options |= {"device": replace(cache.device, compute_units=5), "backend": "triton"}
    for rows in forms:
        made = mqa.plan_attention(cache, rows, heads=8, **options)
        made.buffer.fill_(2**30)
        made.update()
        yield made


@pytest.mark.parametrize("options", [{}, {"split_kv": 3}, {"window": 700}], ids=str)
@pytest.mark.parametrize(
    "lens",
    [[4096], [0], [4096, 1, 0, 300, -7, 2000, 4097], [*range(1, 4096, 16)], [65] * 257],
    ids=len,
)
def test_a_decode_gets_the_plan_that_any_batch_would(triton_target, lens, options):
    if triton_target.interpreted and len(lens) > 100:
        pytest.skip("the interpreter takes too long over so many sequences")
    tables = torch.randint(BLOCKS, (len(lens), 64))
    plans = [*decode_plans(triton_target, tables, lens, **options)]
    ours, general = (next(made.work()) for made in plans)
    items, merges, *_ = counts = general.device_counts.tolist()
    assert ours.device_counts.tolist() == counts
    assert torch.equal(ours.items[:items], general.items[:items])
    assert not items_of(ours).row_count[items:].any()
    assert torch.equal(ours.merges[:merges], general.merges[:merges])
    assert torch.equal(ours.rows[:, :4], general.rows[:, :4])
    assert torch.equal(ours.tables, general.tables)
    assert torch.equal(*(made.spec.batch.arrays(made.buffer).errors for made in plans))
