"""Plans of an engine's own tensors: they follow each change, and no value can do harm."""

import re

import numpy as np
import pytest
import torch

import mqa_kernels as mqa
from mqa_kernels.aiter.logits import score
from tests.support import (
    FN,
    assert_attention,
    assert_logits,
    random_index_cache,
    random_kv_cache,
)

INDEX = mqa.IndexLayout(head_dim=32, block_size=16)
KV = mqa.KVLayout(kv_heads=2, head_dim=32, block_size=16, dtype=torch.float16)
SPLITS = [{}, {"split_kv": 3}, {"schedule": "balanced"}]
HOSTILE = [-1, -(2**31), 2**31 - 1, 2**32, 2**32 + 5, -(2**63), 2**63 - 1, 100_000]

# Each form of batch, at two steps. The lengths fit tables made for 300, 70 and 40 keys.
STEPS = {
    "decode": ([[300, 0, 1]], [[17, 70, 40]]),
    "ends": ([[[299, 300], [0, -1], [5, 3]]], [[[1, 2], [69, 70], [0, 40]]]),
    "prefill": ([[300, 70, 3], [0, 1, 1, 6]], [[17, 0, 40], [0, 2, 2, 4]]),
    "ranges": (
        [[0, 0, 1, 2, 0, 1], [0, 10, 5, 0, 290, 9], [300, 280, 70, 1, 291, 9]],
        [[2, 2, 2, 1, 1, 0], [0, 0, 1, 0, 0, 0], [38, 39, 40, 0, 64, 257]],
    ),
}


def rows_of(kind, form, tables, *columns):
    if form == "ranges":
        return kind.ranges(tables, *columns)
    return (kind.prefill if form == "prefill" else kind.decode)(tables, *columns, 6)


def steps(form, tables, device, make_plan, dtype=torch.int32):
    """One plan, and the host's view of its rows after each change to its tensors."""
    tables = tables.to(device, dtype)
    columns = [
        torch.zeros_like(torch.tensor(x), dtype=dtype, device=device) for x in STEPS[form][0]
    ]
    plan = make_plan(rows_of(mqa.DeviceRows, form, tables, *columns))
    for step in STEPS[form]:
        for column, values in zip(columns, step, strict=True):
            column.copy_(torch.tensor(values))
        plan.update()
        plan.check()
        yield plan, rows_of(mqa.Rows, form, tables, *columns)


def index_queries(device, rows=6):
    return torch.randn(rows, 16, 32).to(FN).to(device), torch.randn(rows, 16).to(device)


@pytest.mark.parametrize(("form", "options"), [*zip(STEPS, [*SPLITS, {}], strict=True)], ids=str)
def test_the_indexer_follows_its_tensors(target, form, options):
    cache, tables = random_index_cache(INDEX, [300, 70, 40], target.device)
    (q, weights), options = index_queries(target.device), options | {"backend": target.backend}
    logits = steps(
        form,
        tables,
        target.device,
        lambda r: mqa.plan_logits(cache, r, heads=16, width=300, **options),
    )
    selects = steps(
        form,
        tables,
        target.device,
        lambda r: mqa.plan_select(cache, r, heads=16, k=50, **options),
        torch.int64,
    )
    for (plan, rows), (select_plan, _) in zip(logits, selects, strict=True):
        actual = mqa.mqa_logits(q, weights, cache, plan)
        assert_logits(
            actual, mqa.reference_logits(q, weights, cache, rows, 300), target.logits_tolerance
        )
        chosen = mqa.select(q, weights, cache, select_plan)
        assert torch.equal(chosen.indices, mqa.reference_top_k(actual, rows, 50))


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("decode", {}),
        ("decode", {"kernel": "paged_decode", "window": 33}),
        ("ends", {"split_kv": 2}),
        ("prefill", {}),
        ("prefill", {"split_kv": 3, "window": 100}),
    ],
    ids=str,
)
def test_attention_follows_its_tensors(target, form, options):
    cache, tables = random_kv_cache(KV, [300, 70, 40], target.device)
    q = torch.randn(6, 16, 32).to(target.device, torch.float16)

    def make_plan(rows):
        return mqa.plan_attention(cache, rows, heads=16, backend=target.backend, **options)

    for plan, rows in steps(form, tables, target.device, make_plan):
        actual = mqa.attend(q, cache, plan, out=torch.full_like(q, torch.nan))
        expected = mqa.reference_attention(q, cache, rows, window=options.get("window"))
        assert_attention(actual.output, expected.output)
        torch.testing.assert_close(actual.lse.double(), expected.lse, rtol=0, atol=2e-3)


@pytest.mark.parametrize("form", STEPS)
def test_a_plan_follows_views_of_wider_buffers(target, form):
    cache, tables = random_index_cache(INDEX, [300, 70, 40], target.device)
    (q, weights), given = index_queries(target.device), [tables, *map(torch.tensor, STEPS[form][0])]
    buffers = [x.new_zeros((*x.shape[:-1], x.shape[-1] + 1), device=target.device) for x in given]
    views = [buffer[..., :-1] for buffer in buffers]
    rows = rows_of(mqa.DeviceRows, form, *views)
    plan = mqa.plan_logits(cache, rows, heads=16, width=300, backend=target.backend)
    for view, values in zip(views, given, strict=True):
        view.copy_(values)
    plan.update()
    expected = mqa.reference_logits(q, weights, cache, rows_of(mqa.Rows, form, *given), 300)
    assert_logits(mqa.mqa_logits(q, weights, cache, plan), expected, target.logits_tolerance)


def test_a_wrong_max_query_len_costs_only_speed(triton_target):
    cache, tables = random_kv_cache(KV, [40], triton_target.device)
    batch = [torch.as_tensor(x, device=triton_target.device) for x in (tables, [40], [0, 5])]
    plan = mqa.plan_attention(
        cache, mqa.DeviceRows.prefill(*batch, 5, 1), heads=4, backend="triton"
    )
    q = torch.randn(5, 4, 32).to(triton_target.device, torch.float16)
    expected = mqa.reference_attention(q, cache, mqa.Rows.prefill(*batch))
    assert_attention(mqa.attend(q, cache, plan).output, expected.output)


@pytest.mark.parametrize(
    ("column", "place", "value", "emptied", "message"),
    [
        (0, (1, 2), -1, [2, 3], "block_tables[1, 2] is -1; it must be from 0 to 27"),
        (0, (2, 0), 2**32, [4, 5], f"block_tables[2, 0] is {2**32}; it must be from 0 to 27"),
        (1, 0, 321, [0, 1], "row 1 ends at key 321, but block_tables covers 320"),
        (1, 1, -5, [2, 3], "context_lens[1] is -5; it must be from 0"),
        (2, 3, 7, [4, 5], "cu_seqlens_q[3] is 7; it must be from 0 to 6"),
        (2, 0, 1, [0, 1], "cu_seqlens_q[0] is 1; it must be from 0 to 0"),
    ],
)
def test_a_bad_value_empties_its_own_rows_and_check_names_it(
    triton_target, monkeypatch, column, place, value, emptied, message
):
    device = triton_target.device
    cache, tables = random_index_cache(INDEX, [300, 70, 40], device)
    batch = [torch.as_tensor(x, device=device) for x in (tables, [300, 70, 40], [0, 2, 4, 6])]
    q, weights = index_queries(device)
    plan = mqa.plan_logits(cache, mqa.DeviceRows.prefill(*batch, 6), heads=16, backend="triton")
    expected, good = mqa.mqa_logits(q, weights, cache, plan), batch[column].clone()
    expected[emptied] = -torch.inf

    batch[column][place] = value
    plan.update()
    assert torch.equal(mqa.mqa_logits(q, weights, cache, plan), expected)
    with pytest.raises(mqa.InvalidArgument, match=re.escape(message)):
        plan.check()
    with monkeypatch.context() as waiting:
        waiting.setenv("MQA_KERNELS_CHECK", "1")
        with pytest.raises(mqa.InvalidArgument, match=re.escape(message)):
            plan.update()
    batch[column].copy_(good)
    with pytest.raises(mqa.InvalidArgument, match=f"sequence {emptied[0] // 2} had a length"):
        plan.check()
    plan.update()
    plan.check()


@pytest.mark.parametrize("options", SPLITS[:2], ids=str)
def test_a_bad_block_id_empties_each_split_of_its_decode_row(kernel_target, options):
    device = kernel_target.device
    cache, tables = random_kv_cache(KV, [900, 70, 40], device)
    batch = [torch.as_tensor(x, device=device) for x in (tables, [900, 70, 40])]
    rows, q = mqa.DeviceRows.decode(*batch), torch.randn(3, 16, 32).to(device, torch.float16)
    plan = mqa.plan_attention(cache, rows, heads=16, backend=kernel_target.backend, **options)
    output, lse = mqa.attend(q, cache, plan)
    output[0], lse[0] = 0, -torch.inf

    batch[0][0, 30] = -1
    plan.update()
    assert plan.split_kv > 1
    assert_within_bounds(plan)
    actual = mqa.attend(q, cache, plan, out=torch.full_like(q, torch.nan))
    assert torch.equal(actual.output, output)
    assert torch.equal(actual.lse, lse)
    with pytest.raises(mqa.InvalidArgument, match=re.escape("block_tables[0, 30] is -1")):
        plan.check()


def assert_within_bounds(plan):
    """The interpreter notices no stray access, so this follows every item to its addresses."""
    for work in plan.work():
        row, tables, tile = work.host_rows(), work.tables.cpu().numpy(), work.division.tile
        assert ((row.start >= 0) & (row.start <= row.end)).all()
        assert (row.end <= plan.spec.batch.shape.max_keys).all()
        for first, count, sequence, start, stop, *_, partial, splits in work.items.tolist():
            assert 0 <= first <= first + count <= plan.num_rows
            blocks = tables[sequence, np.arange(start * tile, stop * tile) // 16]
            assert ((blocks >= 0) & (blocks < plan.num_blocks)).all()
            if splits > 1 and work.division.softmax:
                assert 0 <= partial + (count - 1) * splits < work.counts.partials


def spoil(batch, good, dice):
    for tensor, values in zip(batch, good, strict=True):
        spoilt = torch.tensor(dice.choice([*HOSTILE, *range(8)], values.shape))
        share = dice.choice([0, 0.05, 0.5])
        tensor.copy_(spoilt.where(torch.tensor(dice.random(values.shape) < share), values.cpu()))


@pytest.mark.parametrize("options", [*SPLITS[:2], {"window": 99}], ids=str)
def test_hostile_values_stay_in_bounds_with_one_row_to_a_sequence(kernel_target, options):
    """Attention plans such a batch with `decode_plan_kernel`."""
    device, dice = kernel_target.device, np.random.default_rng(0)
    cache, tables = random_kv_cache(KV, [900, 70, 40], device)
    cache = mqa.KVCache.zeros(KV, cache.num_blocks, device)
    good = [torch.as_tensor(x, device=device) for x in (tables, [900, 70, 40])]
    batch, q = [x.clone() for x in good], torch.randn(3, 16, 32).to(device, torch.float16)
    rows = mqa.DeviceRows.decode(*batch)
    plan = mqa.plan_attention(cache, rows, heads=16, backend=kernel_target.backend, **options)

    for _ in range(3 if kernel_target.interpreted else 40):
        spoil(batch, good, dice)
        plan.buffer.fill_(2**30)
        plan.update()
        assert_within_bounds(plan)
        assert not mqa.attend(q, cache, plan, out=torch.full_like(q, torch.nan)).output.any()


@pytest.mark.parametrize("form", STEPS)
def test_hostile_values_stay_in_bounds(kernel_target, form):
    device, dice = kernel_target.device, np.random.default_rng(0)
    index, tables = random_index_cache(INDEX, [300, 70, 40], device)
    kv = mqa.KVCache.zeros(KV, index.num_blocks, device)
    good = [torch.as_tensor(x, device=device) for x in (tables, *STEPS[form][0])]
    batch, options = [x.clone() for x in good], {"heads": 16, "backend": kernel_target.backend}
    rows, (q, weights) = rows_of(mqa.DeviceRows, form, *batch), index_queries(device)
    selecting = mqa.plan_select(index, rows, k=50, **options)
    kernels = {"decode": ["unified", "paged_decode"], "ranges": []}.get(form, ["unified"])
    attending = [mqa.plan_attention(kv, rows, kernel=k, window=99, **options) for k in kernels]

    for _ in range(3 if kernel_target.interpreted else 40):
        spoil(batch, good, dice)
        for plan in (selecting, *attending):
            plan.buffer.fill_(2**30)
            plan.update()
            assert_within_bounds(plan)
        slots = mqa.select(q, weights, index, selecting, return_slots=True).slots
        assert ((slots >= -1) & (slots < index.num_slots)).all()
        for plan in attending:
            out = torch.full((6, 16, 32), torch.nan, device=device)
            assert not mqa.attend(q.half(), kv, plan, out=out).output.any()


@pytest.mark.parametrize(
    ("kind", "layout", "planner"),
    [(mqa.IndexCache, INDEX, mqa.plan_logits), (mqa.KVCache, KV, mqa.plan_attention)],
)
def test_every_block_id_is_bad_in_an_empty_cache(triton_target, kind, layout, planner):
    device, message = triton_target.device, r"block_tables\[0, 0\] is 0; it must be from 0 to -1"
    blocks = torch.zeros(0, layout.block_bytes, dtype=torch.uint8, device=device)
    cache, options = kind.from_blocks(layout, blocks), {"heads": 16, "backend": "triton"}
    batch = [torch.tensor(x, device=device) for x in ([[0]], [5])]
    plan = planner(cache, mqa.DeviceRows.decode(*batch), **options)
    assert_within_bounds(plan)
    assert next(plan.work()).host_rows().end.tolist() == [0]
    with pytest.raises(mqa.InvalidArgument, match=message):
        plan.check()
    with pytest.raises(mqa.InvalidArgument, match=message):
        planner(cache, mqa.Rows.decode(*batch), **options)


def test_hostile_slots_are_skipped_and_a_repeated_one_harms_no_other(triton_target):
    device, slots = triton_target.device, [3, *HOSTILE, 32, 0, 0, 31]
    keys = torch.randn(len(slots), 2, 32, device=device)
    writers = [
        (
            mqa.IndexCache,
            INDEX,
            lambda cache, at, *a, **k: mqa.write_index_keys(cache, keys[at, 0], *a, **k),
        ),
        (
            mqa.KVCache,
            KV,
            lambda cache, at, *a, **k: mqa.write_kv(cache, keys[at], -keys[at], *a, **k),
        ),
    ]
    given, rest = (
        mqa.DeviceSlots(torch.tensor(slots, device=device)),
        torch.arange(1, 32).to(device),
    )
    for kind, layout, write in writers:
        pool = torch.zeros(4, layout.block_bytes, dtype=torch.uint8, device=device)
        actual, expected = kind.from_blocks(layout, pool[1:3]), kind.zeros(layout, 2, device)
        write(actual, slice(None), given, backend="triton")
        write(expected, [0, -1], [3, 31], backend="triton")
        assert all(map(torch.equal, actual.gather(rest), expected.gather(rest)))
        assert not pool[[0, 3]].any()
    with pytest.raises(
        mqa.InvalidArgument, match=r"slots\[3\] is 2147483647; it must be from -1 to 31"
    ):
        given.check(32)


def test_a_plan_of_host_rows_cannot_be_updated():
    plan = mqa.plan_logits(mqa.IndexCache.zeros(INDEX, 1), mqa.Rows.decode([[0]], [1]), heads=1)
    with pytest.raises(mqa.InvalidArgument, match="only a plan of DeviceRows can be updated"):
        plan.update()


@pytest.mark.parametrize(
    ("head_dim", "value_dim", "order", "dtype", "block_size"),
    [
        (80, None, "plain", torch.float16, 1),
        (96, None, "shuffled", FN, 16),
        (112, None, "shuffled_keys", torch.bfloat16, 32),
        (192, 128, "plain", torch.bfloat16, 7),
        (64, 80, "shuffled", torch.float16, 16),
    ],
    ids=str,
)
def test_any_head_size_and_page_size(target, head_dim, value_dim, order, dtype, block_size):
    layout = mqa.KVLayout(
        kv_heads=2,
        head_dim=head_dim,
        value_head_dim=value_dim,
        block_size=block_size,
        dtype=dtype,
        order=order,
    )
    if target.backend not in mqa.backends_for(mqa.Device.of(target.device), layout):
        pytest.skip("Gluon takes only heads whose size is a power of two")
    cache, tables = random_kv_cache(layout, [150, 20], target.device)
    slots = torch.from_numpy(mqa.Rows.decode(tables, [150, 20]).slots(1, block_size)).to(
        target.device
    )
    copy = mqa.KVCache.zeros(layout, cache.num_blocks, target.device)
    mqa.write_kv(copy, *cache.gather(slots), slots, backend=target.backend)
    assert all(map(torch.equal, copy.gather(slots), cache.gather(slots)))

    rows = mqa.Rows.prefill(tables, [150, 20], [0, 1, 10])
    q = torch.randn(10, 8, head_dim + 16).to(target.device, torch.float16).flatten(1)
    q = q[:, : 8 * head_dim].unflatten(1, (8, -1))  # A slice of a fused projection.
    plan = mqa.plan_attention(cache, rows, heads=8, split_kv=2, backend=target.backend)
    assert_attention(
        mqa.attend(q, cache, plan).output, mqa.reference_attention(q, cache, rows).output
    )


@pytest.mark.parametrize("heads_first", [False, True])
def test_keys_and_values_may_be_views_of_one_tensor(target, heads_first):
    shape = (2, 5, 16, 128) if heads_first else (5, 2, 16, 128)
    joint = torch.full(shape, torch.nan, dtype=torch.float16, device=target.device)
    joint = joint.transpose(0, 1) if heads_first else joint
    keys, values = joint.transpose(1, 2).split(64, dim=-1)
    cache, rows = mqa.KVCache.from_tensors(keys, values), mqa.Rows.decode([[4, 0, 2]], [40])
    slots, new = rows.slots(0, 16), torch.randn(2, 40, 2, 64).to(target.device, torch.float16)
    mqa.write_kv(cache, *new, slots, backend=target.backend)
    assert torch.equal(torch.stack([keys, values])[:, slots // 16, slots % 16], new)
    assert joint.isnan().sum() == joint.numel() - new.numel()

    q = torch.randn(1, 2, 64).to(target.device, torch.float16)
    weights = (torch.einsum("rhd,nhd->rhn", q.double(), new[0].double()) / 8).softmax(-1)
    actual = mqa.attend(q, cache, mqa.plan_attention(cache, rows, heads=2, backend=target.backend))
    assert_attention(actual.output, torch.einsum("rhn,nhd->rhd", weights, new[1].double()))


@pytest.mark.parametrize("form", ["decode", "ends"])
def test_a_decode_that_plans_itself_agrees_with_a_plan_on_hostile_values(
    triton_target, monkeypatch, form
):
    device, dice = triton_target.device, np.random.default_rng(0)
    monkeypatch.setattr(mqa.Device, "backends", ("triton", "torch"))
    cache, tables = random_index_cache(INDEX, [300, 70, 40], device)
    q, weights = index_queries(device)
    for step in range(3 if triton_target.interpreted else 40):
        batch = [torch.as_tensor(x).clone() for x in (tables, *STEPS[form][step % 2])]
        for tensor in batch[: step % 3]:
            tensor.view(-1)[dice.integers(tensor.numel(), size=2)] = int(dice.choice(HOSTILE))
        rows = rows_of(mqa.DeviceRows, form, *(x.to(device) for x in batch))
        planned = mqa.mqa_logits(q, weights, cache, mqa.plan_logits(cache, rows, heads=16))
        sound = mqa.DeviceRows.decode(tables.clamp(min=0).to(device), batch[1].to(device), 6)
        whole = mqa.mqa_logits(q, weights, cache, mqa.plan_logits(cache, sound, heads=16))
        out = torch.full_like(planned, -torch.inf)
        with monkeypatch.context() as unplanned:
            unplanned.delattr(mqa.LogitsPlan.__base__, "update")
            score(out, q, None, weights, cache, rows, out.shape[1], clean=False)
        # A bad block id empties its sequence in a plan, and here only the item that holds it.
        assert torch.equal(out[planned.isfinite()], planned[planned.isfinite()])
        assert ((out == whole) | out.isneginf()).all()
