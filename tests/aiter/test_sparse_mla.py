"""AITER's latent attention over listed slots."""

import math
from unittest import mock

import pytest
import torch

from mqa_kernels import aiter
from mqa_kernels.latent import torch_backend
from tests.aiter.engines.latent import BF16, SCALE, Lists, Sparse, prefix_sums
from tests.aiter.support import assert_refused, everywhere, in_kernels, ints
from tests.support import FN, Golden, assert_attention


def means(device, indptr, slots, **options):
    """Slot 5 holds 2, and slot 9 holds 4. The rest of the pool, and what surrounds it, is inf."""
    pool = torch.full((12, 576), torch.inf, dtype=BF16, device=device)[1:-1]
    pool[5], pool[9] = 2, 4
    q, lists = pool.new_zeros(len(indptr) - 1, 16, 576), (ints(x, device) for x in (indptr, slots))
    out, lse = aiter.sparse_mla_fwd(q, pool, *lists, SCALE, return_lse=True, **options)
    assert (out == out[:, :1, :1]).all()
    return out[:, 0, 0].tolist(), pytest.approx(lse[:, 0].tolist())


@everywhere
def test_golden_656(device):
    g = Golden("mla_sparse_decode_656", device)
    q, indptr = g.q.flatten(0, 1), prefix_sums([64] * 4).to(device)
    out, lse = aiter.sparse_mla_fwd(q, g.k_cache, indptr, g.indices.flatten(), g.softmax_scale)
    assert_attention(out, g.expected.flatten(0, 1))
    assert lse is None


@everywhere
@pytest.mark.parametrize("name", ["mla_v4_decode_ratio4", "mla_v4_decode_ratio128"])
def test_golden_v4(device, name):
    def source(blocks, size, indices, lengths):
        lengths = lengths.repeat_interleave(indices.shape[1])
        is_used = torch.arange(indices.shape[2], device=device) < lengths[:, None]
        cache = blocks[:, : size * 584].unflatten(1, (size, 584))
        return cache, indices.flatten(0, 1)[is_used], prefix_sums(lengths)

    g = Golden(name, device)
    window = source(g.k_cache, g.block_size, g.indices, g.topk_length)
    extra = source(g.extra_k_cache, g.extra_block_size, g.extra_indices, g.extra_topk_length)
    out = aiter.pa_decode_sparse(
        g.q.flatten(0, 1), *window, g.attn_sink, g.softmax_scale,
        **dict(zip(["extra_cache", "extra_indices", "extra_indptr"], extra, strict=True)),
    )  # fmt: skip
    assert_attention(out, g.expected.flatten(0, 1))


@everywhere
def test_unified_attention_takes_slots_and_gives_zeros_for_none(device):
    batch = Sparse(Lists("bfloat16", 16, holes=True))

    def call(t):
        aiter.unified_attention_sparse_mla(
            t.q, batch.declared(t.blocks), t.out, ints([0, 4], device), 4, ints([48], device), 48,
            SCALE, t.padded, None, 512,
        )  # fmt: skip
        return t.out

    case = batch.case(call, batch.output())
    case.check(call(case.on(device)))


@everywhere
@pytest.mark.parametrize("kv_splits", [1, 2, 16])
def test_a_first_tile_of_padding(device, kv_splits):
    found = means(device, [0, 258], [-1] * 256 + [5, 9], kv_splits=kv_splits)
    assert found == ([3], [math.log(2)])


@pytest.mark.parametrize("short_rows", [0, 30])
def test_short_rows_do_not_change_the_split_that_is_asked_for(short_rows):
    with mock.patch.object(torch_backend, "sparse", wraps=torch_backend.sparse) as sparse:
        means("cpu", [0, *[512] * (1 + short_rows)], [5] * 512, kv_splits=4)
    assert sparse.call_args.args[4].splits == 4


@everywhere
def test_minus_one_reads_nothing(device):
    assert means(device, [0, 3, 6], [5, -1, 9, -1, -1, -1]) == ([3, 0], [math.log(2), -math.inf])


@in_kernels
def test_hostile_slots_and_offsets_are_skipped(device):
    found, _ = means(device, [-7, 3, 2, 2**31 - 1], [10, 5, -(2**31), 9, 2**31 - 1])
    assert found == [2, 0, 4]


@everywhere
def test_a_second_source_may_be_empty(device):
    batch = Sparse(Lists("bfloat16_512"))

    def call(t):
        pool, none = t.blocks.view(BF16), 0 * t.indptr
        return aiter.pa_prefill_sparse(
            t.q, pool, t.entries, t.indptr, pool[:0], t.entries[:0], none, None, SCALE
        )

    case = batch.case(call, batch.output())
    case.check(call(case.on(device)))


ROTATION = {"inv_rope_positions": ints([0, 1, 9, 1]), "inv_rope_cos_sin_cache": torch.ones(9, 64)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_buffer": torch.zeros(49, 528).to(FN)}, "last dimension of the cache.* is 528"),
        ({"kv_indices": ints([49] * 96)}, r"indices\[0\] is 49; it must be -1, or from 0 to 48"),
        ({"kv_indptr": ints([0, 1])}, "kv_indptr has shape .2.; dimension 0 must be 5 or more"),
        (
            {"extra_kv": torch.zeros(1, 512)},
            "extra_indices is None; it must be given with extra_kv",
        ),
        ({"kv_splits": 0}, "kv_splits is 0"),
        ({"kv_lora_rank": 448}, "kv_lora_rank is 448"),
        ({"out_mxfp8": (None, None)}, "out_mxfp8 is set"),
        (ROTATION, r"positions\[2\] is 9; it must be from 0 to 8"),
        (ROTATION | {"inv_rope_cos_sin_cache": None}, "inv_rope_cos_sin_cache is None"),
    ],
)
def test_refusals(changes, message):
    batch = Sparse(Lists("bfloat16_512"))
    arguments = {
        "q": batch.q,
        "kv_buffer": batch.blocks.view(BF16),
        "kv_indptr": batch.indptr,
        "out": batch.out,
        "kv_indices": batch.entries,
        "softmax_scale": SCALE,
    }
    assert_refused(aiter.sparse_mla_fwd, arguments | changes, message)
