from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mqa_kernels import (
    InvalidArgument,
    KeyList,
    LatentCache,
    LatentLayout,
    LatentScoring,
    Rows,
    attend_sparse,
    compile_count,
    plan_latent,
    plan_sparse,
)
from mqa_kernels.formats.latent_layout import TOKENS
from mqa_kernels.latent.call import Results
from mqa_kernels.latent.sparse import sparse_into
from mqa_kernels.planning import chunks
from tests.latent.support import (
    SCORING,
    assert_matches,
    out_for,
    random_batch,
    random_queries,
    slots_of,
)
from tests.support import Golden, assert_attention

BATCH = [(1, 150), (1, 0), (2, 40)]


def run(target, q, keys, scoring=SCORING, **options):
    return attend_sparse(
        q, keys, scoring, backend=target.backend, out=out_for(target, q), **options
    )


def random_positions(rows, k, device):
    """With repeats, and with -1 among them."""
    ends = torch.from_numpy(rows.ends)[:, None]
    positions = (torch.rand(len(rows), k) * ends).int()
    return positions.masked_fill((torch.rand(len(rows), k) < 0.2) | (ends == 0), -1).to(device)


def chosen_slots(cache, rows, positions):
    return [all_[own[own >= 0]] for all_, own in zip(slots_of(cache, rows), positions, strict=True)]


def check(target, layout, batch=BATCH, heads=16, k=100, **options):
    cache, rows = random_batch(target, layout, batch)
    q, positions = (
        random_queries(target, len(rows), heads, layout),
        random_positions(rows, k, target.device),
    )
    plan = plan_sparse(cache, rows, heads=heads, k=k, backend=target.backend, **options)
    result = run(target, q, KeyList(cache, positions, plan=plan))
    assert_matches(result, q, map(cache.gather, chosen_slots(cache, rows, positions)))


def flash_mla_results(target, q, lists, scoring, peaks=False):
    results = Results.for_queries(q, out_for(target, q))
    lse = results.lse
    results = results._replace(key_lse=lse.clone(), peaks=lse.clone() if peaks else None)
    sparse_into(results, q, lists, scoring, backend=target.backend)
    return results


@pytest.mark.parametrize(
    "name", ["mla_sparse_decode_656", "mla_v4_decode_ratio4", "mla_v4_decode_ratio128"]
)
@pytest.mark.every_body
def test_golden_decode(target, name):
    g = Golden(name, target.device)
    sources = [
        (g.block_size, g.k_cache, g.indices, g.topk_length),
        (g.extra_block_size, g.extra_k_cache, g.extra_indices, g.extra_topk_length),
    ]
    lists = [
        KeyList(
            LatentCache.from_blocks(
                LatentLayout(format=f"fp8_{g.token_bytes}", block_size=size), blocks.flatten(1)
            ),
            indices.flatten(0, 1),
            lengths=lengths,
        )
        for size, blocks, indices, lengths in sources
        if size
    ]
    scoring = LatentScoring(softmax_scale=g.softmax_scale, sinks=g.attn_sink)
    results = flash_mla_results(target, g.q.flatten(0, 1), lists, scoring)
    assert_attention(results.output, g.expected.flatten(0, 1))
    expected = g.expected_lse.mT.flatten(0, 1)
    torch.testing.assert_close(results.key_lse, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.every_body
def test_golden_prefill(target):
    g = Golden("mla_sparse_prefill_bf16", target.device)
    cache = LatentCache.from_blocks(LatentLayout(block_size=1), g.kv[:, 0].view(torch.uint8))
    keys = KeyList(cache, g.indices[:, 0], lengths=g.topk_length, skips_outside=True)
    scoring = LatentScoring(softmax_scale=g.sm_scale, sinks=g.attn_sink)
    results = flash_mla_results(target, g.q, [keys], scoring, peaks=True)
    assert_attention(results.output, g.expected)
    torch.testing.assert_close(results.key_lse, g.expected_lse, rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(results.peaks, g.expected_max_logits, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("format", ["bfloat16", "float16"])
@pytest.mark.parametrize("rise", [-3, 1, 3, 30])
@pytest.mark.every_body
def test_scores_that_rise_from_tile_to_tile(target, format, rise):
    layout = LatentLayout(format=format, block_size=1)
    keys, q = torch.randn(6 * 64, 576), torch.zeros(1, 16, 576)
    keys[:, -1], q[0, 1::5, -1] = rise * (torch.arange(len(keys)) // 64), 1
    keys, q = (x.to(target.device, layout.token.dtype) for x in (keys, q))
    cache = LatentCache.from_blocks(layout, keys.view(torch.uint8))
    listed = KeyList(cache, torch.arange(len(keys), dtype=torch.int32, device=q.device)[None])
    scoring = LatentScoring(softmax_scale=1.0)
    results = flash_mla_results(target, q, [listed], scoring, peaks=True)
    assert_matches(results, q, [keys.float()], scoring)
    peaks = (q.float() @ keys.float().T).amax(-1)
    torch.testing.assert_close(results.peaks, peaks, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("format", ["bfloat16", "float16"])
@pytest.mark.every_body
def test_a_late_key_that_has_all_the_weight_comes_out_as_it_is(target, format):
    layout = LatentLayout(format=format, block_size=1)
    keys, q = torch.randn(128, 576).bfloat16(), torch.zeros(1, 16, 576)
    # The first key sets the peak. Both have the same value, so rounded weights must cancel.
    keys[:, -1], q[..., -1] = -50, 1 + torch.arange(16) / 16
    keys[100], keys[0, -1], keys[100, -1] = keys[0], 0, 2.5
    keys, q = (x.to(target.device, layout.token.dtype) for x in (keys, q))
    cache = LatentCache.from_blocks(layout, keys.view(torch.uint8))
    listed = KeyList(cache, torch.arange(128, dtype=torch.int32, device=q.device)[None])
    results = flash_mla_results(target, q, [listed], LatentScoring(softmax_scale=1.0), peaks=True)
    expected = keys[0, :512].float().expand(1, 16, -1)
    torch.testing.assert_close(results.output.float(), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("format", TOKENS)
@pytest.mark.every_body
def test_every_format(target, format):
    check(target, LatentLayout(format=format, block_size=24), [(1, 150)], k=140, split_kv=1)


@pytest.mark.parametrize("heads", [1, 12, 32, 64, 96, 128])
def test_head_counts(target, heads):
    check(target, LatentLayout(format="fp8_656"), [(2, 90)], heads, k=70)


@settings(max_examples=10)
@given(
    batch=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 99)), min_size=1, max_size=2),
    k=st.integers(0, 200),
    split_kv=st.none() | st.integers(1, 5),
)
def test_any_list(target, batch, k, split_kv):
    check(target, LatentLayout(block_size=24), [(1, 3), *batch], k=k, split_kv=split_kv)


def test_slots_laid_end_to_end(target):
    cache, rows = random_batch(target, LatentLayout(block_size=1), BATCH)
    slots, q = slots_of(cache, rows), random_queries(target, len(rows), 16, cache.layout)
    offsets = torch.tensor([0, *map(len, slots)], device=target.device).cumsum(0)
    result = run(target, q, KeyList(cache, torch.cat(slots), offsets=offsets), split_kv=2)
    assert_matches(result, q, map(cache.gather, slots))


@pytest.mark.parametrize("split_kv", [1, 3])
@pytest.mark.parametrize("is_selected", [True, False], ids=["top k", "all entries"])
@pytest.mark.every_body
def test_a_window_and_compressed_entries_share_one_softmax(target, is_selected, split_kv):
    batch = [(1, 300), (2, 131), (1, 3)]
    window, rows = random_batch(target, LatentLayout(format="bfloat16_512", block_size=16), batch)
    layout = LatentLayout(format="fp8_584", block_size=2)
    entries, whole = random_batch(target, layout, [(1, 75), (2, 32), (1, 0)])
    entry_rows = replace(whole, ends=rows.ends // 4)
    options = {"heads": 16, "k": 200, "backend": target.backend}
    keys = KeyList(window, plan=plan_sparse(window, rows, window=128, split_kv=split_kv, **options))
    chosen = random_positions(entry_rows, 20, target.device) if is_selected else None
    extra_keys = KeyList(entries, chosen, plan=plan_sparse(entries, entry_rows, **options))

    q = random_queries(target, len(rows), 16, layout)
    scoring = replace(SCORING, sinks=torch.randn(16, device=target.device))
    far = (
        chosen_slots(entries, entry_rows, chosen) if is_selected else slots_of(entries, entry_rows)
    )
    near = slots_of(window, rows.windowed(128))
    seen = (
        torch.cat([window.gather(a), entries.gather(b)]) for a, b in zip(near, far, strict=True)
    )
    assert_matches(run(target, q, keys, scoring, extra_keys=extra_keys), q, seen, scoring)


def test_row_ends_as_lengths_skip_what_follows_a_selection(target):
    cache, rows = random_batch(target, LatentLayout(), [(3, 5)])
    plan = plan_sparse(cache, rows, heads=16, k=9, backend=target.backend)
    positions = torch.arange(9, device=target.device).expand(3, 9)
    q = random_queries(target, 3, 16, cache.layout)
    result = run(target, q, KeyList(cache, positions, plan=plan, lengths=plan.row_ends))
    assert_matches(result, q, map(cache.gather, slots_of(cache, rows)))


@pytest.mark.every_body
def test_hostile_values_leave_no_buffer(kernel_target):
    target, huge = kernel_target, 2**31 - 1
    cache, rows = random_batch(target, LatentLayout(format="fp8_656"), [(4, 40)])
    q, good = random_queries(target, 4, 16, cache.layout), slots_of(cache, rows)[0][7:8]
    one_key, no_key = cache.gather(good), cache.gather(good[:0])

    def tensor(values):
        return torch.tensor(values, device=target.device)

    bad = [-2, -huge, huge, 2**32 + 7, 2**62, -(2**63)]
    plan = plan_sparse(cache, rows, heads=16, k=8, backend=target.backend)
    keys = KeyList(cache, tensor([[*bad, 40, 7]] * 4), plan=plan)
    assert_matches(run(target, q, keys), q, [one_key] * 4)

    slots = tensor([int(good), cache.num_slots, *bad])
    keys = KeyList(cache, slots.expand(4, 8), lengths=tensor([2**62, -1, huge, -(2**63)]))
    assert_matches(run(target, q, keys), q, [one_key, no_key] * 2)
    keys = KeyList(cache, slots, offsets=tensor([-(2**62), 2**62, 0, huge, -1]))
    assert_matches(run(target, q, keys), q, [one_key, no_key] * 2)


def test_pausing_changes_no_bit(target, monkeypatch):
    monkeypatch.setattr(chunks, "ATTENTION_CHUNK_FLOPS", 1)
    monkeypatch.setattr(chunks, "TORCH_CHUNK_FLOPS", 1)
    cache, rows = random_batch(target, LatentLayout(), [(5, 70)])
    device = replace(cache.device, compute_units=2)
    plan = plan_sparse(
        cache, rows, heads=16, k=70, split_kv=2, backend=target.backend, device=device
    )
    keys = KeyList(cache, random_positions(rows, 70, target.device), plan=plan)
    q, pauses = random_queries(target, len(rows), 16, cache.layout), []
    paused = attend_sparse(q, keys, SCORING, between_runs=lambda: pauses.append(1))
    assert plan.is_chunked
    assert pauses
    torch.testing.assert_close(paused, attend_sparse(q, keys, SCORING), rtol=0, atol=0)


@pytest.mark.gpu
def test_only_the_first_call_compiles(kernel_target):
    if kernel_target.device == "cpu":
        pytest.skip("the interpreter compiles nothing")
    check(kernel_target, LatentLayout(), [(1, 5)], k=1)
    before = compile_count()
    for batch, k in [(BATCH, 16), ([(1, 9000)], 2048), ([(300, 300)], 77)]:
        check(kernel_target, LatentLayout(), batch, k=k)
    assert compile_count() == before


CACHE = LatentCache.zeros(LatentLayout(), 2)
PLAN = plan_sparse(CACHE, Rows.decode([[1], [0]], [5, 0]), heads=16, k=2)
INDICES = torch.tensor([[4, -1], [-1, -1]])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (KeyList(CACHE, INDICES + 1, plan=PLAN), r"indices\[0, 0\] is 5; .* -1, or from 0 to 4"),
        (KeyList(CACHE, INDICES.clamp(0), plan=PLAN), r"indices\[1, 0\] is 0; .* has no keys"),
        (KeyList(CACHE, INDICES - 1), r"indices\[0, 1\] is -2"),
        (KeyList(CACHE, INDICES + 124), r"indices\[0, 0\] is 128; .* from 0 to 127"),
        (KeyList(CACHE, INDICES[:1]), r"indices has shape \[1, 2\]; it must be \[2, k\]"),
        (KeyList(CACHE, INDICES.float()), "the dtype of indices is torch.float32"),
        (KeyList(CACHE), "indices is None; that needs a plan"),
        (KeyList(CACHE, INDICES, lengths=torch.ones(3).int()), "lengths has 3 entries"),
        (KeyList(CACHE, INDICES[0], offsets=torch.tensor([0, 1, 3])), r"offsets\[2\] is 3"),
        (KeyList(CACHE, INDICES[0], offsets=torch.tensor([0, 2, 1])), "must not be below the 2"),
        (KeyList(CACHE, INDICES.tolist()), "indices is a list; it must be a tensor"),
        (INDICES, "the type of keys is Tensor; it must be KeyList"),
    ],
)
def test_bad_lists(keys, message):
    with pytest.raises(InvalidArgument, match=message):
        attend_sparse(torch.zeros(2, 16, 576), keys, SCORING)


def test_a_list_refuses_a_dense_plan():
    """A kernel would find no split in it, and write nothing."""
    with pytest.raises(InvalidArgument, match="type of plan is LatentPlan; it must be SparsePlan"):
        KeyList(CACHE, INDICES, plan=plan_latent(CACHE, Rows.decode([[1], [0]], [5, 0]), heads=16))


def test_a_lists_own_check_looks_at_shapes_first():
    with pytest.raises(InvalidArgument, match="there are 1 rows; the plan is for 2"):
        KeyList(CACHE, INDICES[:1], plan=PLAN).check()


def test_two_caches_must_be_scaled_alike():
    other = KeyList(LatentCache.zeros(LatentLayout(format="fp8_e4m3fn"), 1), INDICES)
    with pytest.raises(InvalidArgument, match="extra_keys are fp8_e4m3fn, and keys bfloat16"):
        attend_sparse(torch.zeros(2, 16, 576), KeyList(CACHE, INDICES), SCORING, extra_keys=other)
