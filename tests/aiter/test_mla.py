"""AITER's dense latent attention, whose page lists the kernel reads in place."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mqa_kernels import Device, aiter
from mqa_kernels.aiter import triton_mla
from mqa_kernels.aiter.latent_arguments import wrap_latent_cache
from mqa_kernels.aiter.packed_batch import PackedBatch, plan_packed
from mqa_kernels.graphs import capturing
from mqa_kernels.planning.columns import Item
from tests.aiter.engines.latent import BF16, SCALE, Dense, prefix_sums
from tests.aiter.support import (
    GPU,
    TAKES_MLA_PAGES,
    assert_refused,
    everywhere,
    in_kernels,
    ints,
    mla_pages,
    strided,
)
from tests.support import FN, Golden, assert_attention

PACKED = ("q", "kv_buffer", "o", "qo_indptr", "kv_indptr", "kv_indices", "kv_last_page_lens")


def check(batch, device, keys, max_seqlen_q, **options):
    def call(t):
        return aiter.mla_decode_fwd(
            *batch.packed(t), max_seqlen_q, batch.pool.size, sm_scale=SCALE, q_scale=t.scales[0],
            kv_scale=t.scales[1], **options,
        )  # fmt: skip

    case = batch.case(call, *batch.attention(keys, **batch.descales))
    case.check(call(case.on(device)))


def means(device, values, qo_indptr, kv_indptr, kv_indices, last=None, rows=None, **options):
    """With queries of 0, a row is the mean of its keys. Key t of page p is all `values[p][t]`.

    The pool is a view with inf around it, and the output starts as NaN.
    """
    values = torch.tensor(values, dtype=BF16).reshape(len(values), -1, 1, 1)
    guard = torch.full_like(values[:1], torch.inf)
    pool = torch.cat([guard, values, guard]).repeat(1, 1, 1, 576).to(device)[1:-1]
    rows = qo_indptr[-1] if rows is None else rows
    out = torch.full((rows, 16, 512), torch.nan, device=device)
    lists = qo_indptr, kv_indptr, kv_indices, last or [1] * (len(qo_indptr) - 1)
    lists = (torch.tensor(x, dtype=torch.int64, device=device) for x in lists)
    aiter.mla_decode_fwd(
        pool.new_zeros(rows, 16, 576), pool, out, *lists,
        **{"max_seqlen_q": 1, "page_size": pool.shape[1]} | options,
    )  # fmt: skip
    assert (out == out[:, :1, :1]).all()
    return pytest.approx(out[:, 0, 0].tolist(), rel=1e-6)


@everywhere
@pytest.mark.parametrize(
    "name", ["mla_dense_fp8", pytest.param("mla_dense_fp8_fnuz", marks=mla_pages)]
)
def test_golden(device, name):
    g = Golden(name, device)
    out, lse = aiter.mla_decode_fwd(
        g.q.view(g.q_dtype), g.kv_buffer.view(g.kv_dtype), torch.empty_like(g.expected),
        g.qo_indptr, g.kv_indptr, g.kv_indices, g.kv_last_page_lens, g.max_seqlen_q, g.page_size,
        sm_scale=g.sm_scale, q_scale=g.q_scale, kv_scale=g.kv_scale, return_lse=True,
    )  # fmt: skip
    assert_attention(out, g.expected)
    torch.testing.assert_close(lse, g.expected_lse, rtol=1e-5, atol=1e-4)


@everywhere
@pytest.mark.parametrize("function", [triton_mla.mla_decode_fwd, triton_mla.mla_prefill_fwd])
def test_golden_through_block_tables(device, function):
    g = Golden("mla_dense_bf16", device)
    q, expected = g.q.flatten(0, 1), g.expected.flatten(0, 1)
    out = function(
        q, g.k_cache, torch.empty_like(expected), ints([0, 2, 4, 6], device), g.cache_seqlens, 128,
        g.block_table, g.softmax_scale, 512, 64, True, None, None,
    )  # fmt: skip
    assert_attention(out, expected)


@everywhere
@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    queries=st.lists(st.integers(0, 5), min_size=2, max_size=4),
    page_size=st.sampled_from([1, 3, 64] if TAKES_MLA_PAGES else [1]),
    max_seqlen_q=st.integers(1, 5),
    causal=st.booleans(),
    spare=st.integers(0, 2),
)
def test_any_batch(device, queries, page_size, max_seqlen_q, causal, spare):
    """A wrong `max_seqlen_q` costs only speed."""
    batch = Dense(queries, block_size=page_size, heads=4, spare=spare)
    check(batch, device, batch.keys(causal), max_seqlen_q, causal=causal)


@everywhere
@pytest.mark.parametrize("rank", range(3))
def test_the_ranks_of_a_context_see_its_keys_up_to_each_row(device, rank):
    """Key t of 7 is t. The four rows see 4 to 7 keys, of which rank r has every third from r."""
    own = [*range(rank, 7, 3)]
    found = means(
        device, own, [0, 4], [0, len(own)], [*range(len(own))], max_seqlen_q=4,
        g_kv_indptr=ints([5, 12], device), cp_world_size=3, cp_rank=rank,
    )  # fmt: skip
    assert found == [[1.5, 1.5, 1.5, 3], [1, 2.5, 2.5, 2.5], [2, 2, 3.5, 3.5]][rank]


@everywhere
@pytest.mark.parametrize("n", [2, 4, 5, 8])
def test_many_draft_tokens(device, n):
    found = means(device, [*range(68)], [0, n], [0, 68], [*range(68)], max_seqlen_q=n)
    assert found == [(68 - n + i) / 2 for i in range(n)]


@everywhere
@pytest.mark.parametrize("max_seqlen_q", [1, 2])
@pytest.mark.parametrize("padding", [[3] * 5, [4, 5, 6, 7, 8]], ids=["no rows", "no keys"])
def test_padding_rows_become_zeros(device, padding, max_seqlen_q):
    offsets = [0, 1, 2, 3, *padding], [0, 1, 2, 4, *[4] * 5]
    found = means(device, [2, 4, 6], *offsets, [2, 1, 0, 1], rows=8, max_seqlen_q=max_seqlen_q)
    assert found == [6, 4, 3, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("device", [GPU], indirect=True)
def test_a_graph_for_8_rows_is_replayed_with_3(device):
    q, out = torch.zeros(8, 16, 576, dtype=BF16, device=device), torch.empty(8, 16, 512).cuda()
    pool, offsets = q.new_full((8, 1, 1, 576), 2), torch.arange(9, device=device)
    arguments = q, pool, out, offsets, offsets, offsets[:8].clone(), None, 1
    aiter.mla_decode_fwd(*arguments)
    torch.cuda.synchronize()
    with capturing(torch.cuda.Stream()) as graph:
        aiter.mla_decode_fwd(*arguments)
    offsets.clamp_(max=3)
    out.fill_(torch.nan)
    graph.replay()
    assert (out[:3] == 2).all()
    assert (out[3:] == 0).all()


@everywhere
def test_last_page_lengths_mean_nothing_at_a_page_size_of_1(device):
    assert means(device, [2, 4, 6], [0, 1, 2], [0, 2, 3], [0, 1, 2], last=[0, 1, 2]) == [3, 6]


@everywhere
@pytest.mark.parametrize(
    ("heads", "q_dtype"), [(4, FN), (8, BF16), (12, FN), (32, BF16), (96, FN)], ids=str
)
def test_head_counts_between_the_tuned_ones(device, heads, q_dtype):
    batch = Dense([1, 2, 1], "fp8_e4m3fn", q_dtype=q_dtype, heads=heads)
    check(batch, device, batch.keys(), 2)


@everywhere
def test_an_empty_batch_or_list(device):
    assert means(device, [2], [0], [0], []) == []
    assert means(device, [2], [0], [0], [], rows=2, max_seqlen_q=2) == [0, 0]
    assert means(device, [2], [0, 2], [0, 0], [], max_seqlen_q=2) == [0, 0]


@everywhere
@mla_pages
def test_any_strides(device):
    batch = Dense([2, 1, 3], block_size=3)

    def call(t):
        q, cache, *others = batch.packed(t)
        apart = torch.cat([cache, cache], dim=1)[:, :3]
        return aiter.mla_decode_fwd(strided(q), apart, *map(strided, others), 3, 3, sm_scale=SCALE)

    case = batch.case(call, *batch.attention(batch.keys()))
    case.check(call(case.on(device)))


@in_kernels
def test_one_long_sequence_is_shared_among_the_programs(device):
    lens = [4096, 1, 1, 1]
    q = torch.zeros(4, 16, 576, dtype=BF16, device=device)
    batch = PackedBatch(
        num_rows=4, max_seqlen_q=1, qo_indptr=ints(range(5), device), last_page_lens=None,
        kv_indptr=prefix_sums(lens).to(device), kv_indices=ints([0] * sum(lens), device),
    )  # fmt: skip
    plan, tables = plan_packed(batch, wrap_latent_cache("kv_buffer", q[0], q), 16)
    items = Item(*next(plan.work()).items.T)
    splits = items.splits[(items.first_row == 0) & (items.row_count > 0)]
    assert len(splits) >= min(Device.of(device).compute_units, 8)
    assert tables.entries is batch.kv_indices


HUGE = 2**40


@in_kernels
@pytest.mark.parametrize("max_seqlen_q", [1, 2])
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"kv_indptr": [-1, 2, 3, 5]}, [0, 6, 9]),
        ({"kv_indptr": [0, 2, 3, 6]}, [3, 6, 0]),
        ({"kv_indptr": [0, HUGE, 3, 5]}, [0, 0, 9]),
        ({"kv_indptr": [0, 2, -HUGE, 2**63 - 1]}, [3, 0, 0]),
        ({"kv_indices": [0, -1, 5, 3, 2**32 + 4]}, [2, 0, 8]),
        ({"kv_indices": [-(2**31), 1, 2, -HUGE, 2**31 - 1]}, [4, 6, 0]),
        ({"qo_indptr": [0, 1, 2, -HUGE]}, [3, 6, 0]),
    ],
)
def test_a_hostile_offset_or_page_costs_only_its_own_keys(device, changes, expected, max_seqlen_q):
    sound = {"qo_indptr": [0, 1, 2, 3], "kv_indptr": [0, 2, 3, 5], "kv_indices": [*range(5)]}
    found = means(device, [2, 4, 6, 8, 10], **sound | changes, rows=3, max_seqlen_q=max_seqlen_q)
    assert found == expected


@in_kernels
@mla_pages
@pytest.mark.parametrize("page_size", [2, 64])
def test_a_hostile_last_page_length_empties_its_sequence(device, page_size):
    pages = [[2] * page_size, [4] * page_size]
    offsets, last = [*range(5)], [page_size + 1, -1, HUGE, 1]
    assert means(device, pages, offsets, offsets, [0, 1, 0, 1], last) == [0, 0, 0, 4]
    assert means(device, pages, offsets, offsets, [2, -1, HUGE, 1], [2] * 4) == [0, 0, 0, 4]


@in_kernels
def test_hostile_global_lengths_stay_within_the_ranks_own_keys(device):
    totals = torch.tensor([0, HUGE, -HUGE], device=device)
    options = {"g_kv_indptr": totals, "cp_world_size": 2, "cp_rank": 1}
    assert means(device, [2, 4, 6], [0, 1, 2], [0, 2, 3], [0, 1, 2], **options) == [3, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logit_cap": 30.0}, "logit_cap is 30.0"),
        ({"logit_cap": None}, "logit_cap is None"),
        ({"return_logits": True}, "return_logits is set"),
        ({"nhead_kv": 2}, "nhead_kv is 2"),
        ({"page_size": 1}, r"kv_buffer has shape \[\d+, 2, 1, 576\]; it must be \[pages, 1,"),
        ({"kv_buffer": torch.zeros(4, 2, 1, 576)}, "the dtype of kv_buffer is torch.float32"),
        ({"kv_buffer": torch.zeros(4, 2, 1, 320).to(FN)}, "last dimension of kv_buffer.* is 320"),
        ({"o": torch.zeros(3, 16, 576)}, r"o has shape \[3, 16, 576\]"),
        ({"cp_world_size": 2}, "g_kv_indptr is None"),
        ({"cp_world_size": 2, "cp_rank": 2}, "cp_rank is 2; it must be an integer from 0 to 1"),
        ({"cp_world_size": 2, "g_kv_indptr": ints([0, 9, 8])}, r"g_kv_indptr\[2\] is 8"),
        ({"kv_last_page_lens": None}, "kv_last_page_lens is None"),
        ({"kv_last_page_lens": ints([3, 1])}, r"kv_last_page_lens\[0\] is 3; .* from 0 to 2"),
        ({"qo_indptr": ints([0, 1, 4])}, r"qo_indptr\[2\] is 4; it must be from 0 to 3"),
        ({"kv_indptr": ints([0, 2, 1])}, r"kv_indptr\[2\] is 1; it must not be below"),
        ({"kv_indptr": ints([0, 2, 99])}, r"kv_indptr\[2\] is 99; it must be from 0 to 40"),
        ({"kv_indices": ints([40] * 40)}, r"kv_indices\[0\] is 40; it must be from -1 to 39"),
    ],
)
def test_refusals(changes, message):
    batch = Dense([1, 2], block_size=2)
    arguments = dict(zip(PACKED, batch.packed(batch), strict=True), max_seqlen_q=2, page_size=2)
    assert_refused(aiter.mla_decode_fwd, arguments | changes, message)


def test_pages_that_may_be_segmented_are_refused(monkeypatch):
    batch = Dense([1, 2], block_size=64)
    monkeypatch.setattr(Device, "of", lambda device: Device(device, "MI450", "gfx1250", 256))
    arguments = dict(zip(PACKED, batch.packed(batch), strict=True), max_seqlen_q=2, page_size=64)
    assert_refused(aiter.mla_decode_fwd, arguments, "on gfx1250 it must be 1")


def test_metadata_that_would_change_the_result_is_refused():
    def schedule(topk):
        aiter.get_mla_metadata_v1(*[ints([0])] * 3, 16, 1, True, *[ints([0])] * 6, topk=topk)

    assert_refused(schedule, {"topk": 2048}, "topk is 2048")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"causal": False}, "causal is False"),
        ({"kv_lora_rank": 256}, "kv_lora_rank is 256"),
        ({"qk_rope_head_dim": 0}, r"q has shape \[2, 16, 576\]"),
        ({"shuffled_kv_cache": True}, "shuffled_kv_cache is set"),
        ({"out_scale": torch.ones(1)}, "out_scale is set"),
        ({"kv_buffer": torch.zeros(2, 64, 1, 576).byte()}, "NVFP4"),
        ({"out": None}, "out is None"),
    ],
)
def test_refusals_through_block_tables(changes, message):
    batch = Dense([1, 1], block_size=64)
    arguments = {
        "q": batch.q,
        "kv_buffer": batch.pool.declared(batch.blocks),
        "out": batch.out,
        "max_seqlen_kv": 64,
        "cu_seqlens_q": batch.qo_indptr,
        "seqused_k": batch.lens,
        "block_tables": batch.tables,
        "causal": True,
        "softmax_scale": SCALE,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "q_descale": None,
        "kv_descale": None,
    }
    assert_refused(triton_mla.mla_decode_fwd, arguments | changes, message)
