import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mqa_kernels import (
    InvalidArgument,
    KVCache,
    KVLayout,
    Rows,
    Scoring,
    attend,
    compile_count,
    plan_attention,
    reference_attention,
    write_kv,
)
from mqa_kernels.checks import row_stride
from tests.support import (
    FN,
    FNUZ,
    FORMATS,
    Golden,
    assert_attention,
    golden_names,
    poisoned_blocks,
    random_kv_cache,
)

BF16, FP16 = torch.bfloat16, torch.float16
both_kernels = pytest.mark.parametrize("kernel", ["unified", "paged_decode"])


def run(target, q, cache, rows, scoring=None, **options):
    plan = plan_attention(cache, rows, heads=q.shape[1], backend=target.backend, **options)
    # The interpreter truncates to bfloat16, where every device rounds.
    out = torch.empty(q.shape, device="cpu") if target.interpreted else None
    output, lse = attend(q.to(target.device), cache, plan, scoring, out=out)
    return output.cpu(), lse.cpu()


def check_against_reference(target, layout, batch, group, scoring=None, q_dtype=BF16, **options):
    """`batch` has a (new tokens, length) for each sequence."""
    counts, lens = zip(*batch, strict=True)
    cache, tables = random_kv_cache(layout, lens, target.device)
    rows = Rows.prefill(tables, lens, np.cumsum([0, *counts]))
    q = (
        torch.randn(len(rows), group * layout.kv_heads, layout.head_dim)
        .to(q_dtype)
        .to(target.device)
    )
    output, lse = run(target, q, cache, rows, scoring, **options)
    expected = reference_attention(q, cache, rows, scoring, window=options.get("window"))
    assert_attention(output, expected.output)
    torch.testing.assert_close(lse.double(), expected.lse.cpu(), rtol=1e-5, atol=1e-4)


def unified_case(name, device):
    g = Golden(name, device)
    layout = KVLayout(
        kv_heads=g.k_cache[0].numel() // (g.block_size * 64),
        head_dim=64,
        block_size=g.block_size,
        dtype=g.kv_dtype,
        order="shuffled" if g.shuffled_kv_cache else "plain",
    )
    cache = KVCache(layout, *(x.view(g.kv_dtype).flatten(1) for x in (g.k_cache, g.v_cache)))
    descales = {
        n: float(x)
        for n in ("q_descale", "k_descale", "v_descale")
        if (x := getattr(g, n)) is not None
    }
    scoring = Scoring(softmax_scale=g.softmax_scale, softcap=g.softcap, sinks=g.sinks, **descales)
    rows = Rows.prefill(g.block_table, g.seqused_k, g.cu_seqlens_q)
    return g, (g.q.view(g.q_dtype), cache, rows, scoring), g.window_size[0] + 1 or None


@pytest.mark.parametrize("split_kv", [None, 1, 3])
@pytest.mark.parametrize("name", golden_names("attn_*"))
def test_unified_golden(target, name, split_kv):
    g, arguments, window = unified_case(name, target.device)
    assert_attention(run(target, *arguments, window=window, split_kv=split_kv)[0], g.expected)


@pytest.mark.parametrize("name", golden_names("attn_*"))
def test_reference_matches_golden(name):
    g, arguments, window = unified_case(name, "cpu")
    assert_attention(reference_attention(*arguments, window=window).output, g.expected, 1e-5)


@pytest.mark.parametrize("window", [127, 129])
def test_the_comparison_catches_a_window_that_is_off_by_one(window):
    g, arguments, _ = unified_case("attn_sinks_window", "cpu")
    with pytest.raises(AssertionError, match="relative errors"):
        assert_attention(reference_attention(*arguments, window=window).output, g.expected)


@both_kernels
@pytest.mark.parametrize("order", ["shuffled", "shuffled_keys"])
@pytest.mark.parametrize("name", golden_names("paged_attn_*"))
def test_paged_golden(target, name, order, kernel):
    g = Golden(name, target.device)
    layout = KVLayout(
        kv_heads=g.k_cache.shape[1],
        head_dim=g.q.shape[2],
        block_size=g.block_size,
        dtype=g.kv_dtype,
        order=order,
        token_scales=g.k_scale is not None,
    )
    values = g.v_cache_shuffled if order == "shuffled" else g.v_cache
    scales = (x.flatten(1) for x in (g.k_scale, g.v_scale) if x is not None)
    cache = KVCache(layout, *(x.view(g.kv_dtype).flatten(1) for x in (g.k_cache, values)), *scales)
    rows = Rows.decode(g.block_tables, g.context_lens, len(g.q))
    scoring = Scoring(softmax_scale=g.softmax_scale, sinks=g.sinks)
    output, _ = run(target, g.q, cache, rows, scoring, window=g.window_keys or None, kernel=kernel)
    assert_attention(output, g.expected)


@pytest.mark.parametrize(
    ("group", "kv_heads", "head_dim", "block_size", "dtype", "order", "q_dtype"),
    [
        (7, 2, 128, 16, BF16, "plain", BF16),
        (3, 3, 64, 64, FP16, "shuffled", FP16),
        (1, 2, 256, 32, BF16, "shuffled", BF16),
        (8, 1, 256, 128, FN, "shuffled", BF16),
        (4, 2, 128, 48, FN, "plain", FN),
        (20, 1, 64, 16, FNUZ, "shuffled", FNUZ),
        (64, 1, 32, 256, FP16, "shuffled_keys", BF16),
    ],
)
def test_decode_and_prefill_in_one_batch(
    target, group, kv_heads, head_dim, block_size, dtype, order, q_dtype
):
    layout = KVLayout(
        kv_heads=kv_heads, head_dim=head_dim, block_size=block_size, dtype=dtype, order=order
    )
    batch = [(1, 290), (3, 130), (0, 5), (19, 140), (1, 0), (11, 11), (2, 1)]
    check_against_reference(target, layout, batch, group, q_dtype=q_dtype)


@both_kernels
@pytest.mark.parametrize("softcap", [2.0, 1e4])
def test_all_scoring_options_together(target, kernel, softcap):
    layout = KVLayout(kv_heads=2, head_dim=64, block_size=16, dtype=FN, order="shuffled")
    scoring = Scoring(
        softmax_scale=0.2,
        softcap=softcap,
        sinks=torch.randn(8, device=target.device),
        alibi_slopes=torch.rand(8, device=target.device) / 8,
        q_descale=0.5,
        k_descale=1.5,
        v_descale=3.0,
    )
    batch = [(3, 400), (3, 2), (3, 77)]
    check_against_reference(
        target, layout, batch, 4, scoring, window=300, kernel=kernel, split_kv=2
    )


@given(
    batch=st.lists(st.tuples(st.integers(0, 20), st.integers(0, 300)), min_size=1, max_size=3),
    window=st.none() | st.integers(1, 200),
    split_kv=st.none() | st.integers(1, 5),
)
def test_any_batch_matches_the_reference(target, batch, window, split_kv):
    layout = KVLayout(kv_heads=1, head_dim=32, block_size=16, dtype=FP16, order="shuffled")
    check_against_reference(
        target, layout, batch, 7, q_dtype=FP16, window=window, split_kv=split_kv
    )


@given(
    lens=st.lists(st.integers(0, 300), min_size=1, max_size=3),
    next_n=st.integers(1, 4),
    window=st.none() | st.integers(1, 200),
    split_kv=st.none() | st.integers(1, 5),
)
def test_any_decode_batch_matches_on_the_paged_kernel(target, lens, next_n, window, split_kv):
    layout = KVLayout(kv_heads=1, head_dim=32, block_size=16, dtype=FP16, order="shuffled")
    options = {"window": window, "split_kv": split_kv, "kernel": "paged_decode"}
    check_against_reference(target, layout, [(next_n, n) for n in lens], 7, q_dtype=FP16, **options)


def test_paged_decode_splits_only_the_long_sequence(triton_target):
    layout = KVLayout(kv_heads=1, head_dim=32, block_size=16, dtype=FP16)
    lens = [8192, 16, 16, 16]
    cache, tables = random_kv_cache(layout, lens, triton_target.device)
    options = {"heads": 8, "kernel": "paged_decode", "backend": "triton"}
    work, _ = plan_attention(cache, Rows.decode(tables, lens), **options).work()
    assert work.counts.merges == 1
    assert work.counts.items == work.counts.splits + 3


@pytest.mark.parametrize("magnitude", [2.0**-40, 2.0**40])
def test_queries_outside_the_range_of_float16(target, magnitude):
    layout = KVLayout(kv_heads=1, head_dim=64, block_size=128, dtype=FN, order="shuffled")
    cache, tables = random_kv_cache(layout, [200], target.device)
    q = (torch.randn(1, 8, 64) * magnitude).to(target.device, BF16)
    arguments = (q, cache, Rows.decode(tables, [200]), Scoring(softmax_scale=0.125 / magnitude))
    assert_attention(run(target, *arguments)[0], reference_attention(*arguments).output)


def constant_values(target, slots, values, num_blocks, **layout):
    """A pool full of NaN, but for these values. Under `ZERO_QUERY` the output is their mean."""
    layout = KVLayout(kv_heads=1, head_dim=64, block_size=16, **layout)
    blocks = poisoned_blocks(layout, num_blocks, FORMATS.get(layout.dtype), target.device)
    cache = KVCache.from_blocks(layout, blocks)
    values = torch.as_tensor(values, dtype=BF16, device=target.device)[:, None, None].expand(
        -1, 1, 64
    )
    write_kv(cache, values, values, slots, backend="torch")
    return cache


ZERO_QUERY = torch.zeros(1, 8, 64, dtype=BF16)


@both_kernels
@pytest.mark.parametrize(
    "layout",
    [
        {"dtype": BF16},
        {"dtype": BF16, "order": "shuffled"},
        {"dtype": FN, "order": "shuffled"},
        {"dtype": FNUZ, "order": "shuffled_keys", "token_scales": True},
    ],
)
def test_stale_nans_never_reach_the_output(target, kernel, layout):
    cache = constant_values(target, [16, 34, 35], [2, 2, 4], 3, **layout)
    first, _ = run(target, ZERO_QUERY, cache, Rows.decode([[1]], [1]), kernel=kernel)
    second, _ = run(
        target, ZERO_QUERY, cache, Rows.decode([[-1, 2]], [20]), window=2, kernel=kernel
    )
    assert_attention(
        torch.cat([first, second]), torch.tensor([2.0, 3.0]).view(2, 1, 1).expand(2, 8, 64)
    )


@both_kernels
@pytest.mark.parametrize("split_kv", [1, 2, 8, 64])
def test_the_sink_counts_once(target, kernel, split_kv):
    cache = constant_values(target, range(1000), [6] * 1000, 63)
    rows = Rows.decode([range(63)], [1000])

    def with_sink(sink):
        scoring = Scoring(sinks=torch.full((8,), sink, device=target.device))
        return run(
            target, ZERO_QUERY, cache, rows, scoring, window=128, split_kv=split_kv, kernel=kernel
        )

    for sink, value, log_total in [
        (math.log(128), 3, math.log(256)),
        (100.0, 0, 100),
        (-math.inf, 6, math.log(128)),
    ]:
        output, lse = with_sink(sink)
        torch.testing.assert_close(output.float(), torch.full((1, 8, 64), float(value)))
        torch.testing.assert_close(lse, torch.full((1, 8), float(log_total)))


@both_kernels
def test_empty_rows_and_batches(target, kernel):
    cache = constant_values(target, [0], [5], 1)

    def means(lens):
        rows = Rows.decode(torch.zeros(len(lens), 1, dtype=torch.int32), lens)
        output, lse = run(target, ZERO_QUERY.expand(len(lens), -1, -1), cache, rows, kernel=kernel)
        return list(zip(output.float().mean((1, 2)).tolist(), lse.mean(1).tolist(), strict=True))

    assert means([0] * 32) == [(0, -math.inf)] * 32
    assert means([]) == []
    assert means([1, 0, 1]) == [(5, 0), (0, -math.inf), (5, 0)]


def test_fp8_sums_do_not_drift(target):
    if target.interpreted:
        pytest.skip("too long to interpret")
    cache = constant_values(
        target, range(2**17), [1] * 2**16 + [2] * 2**16, 2**13, dtype=FN, order="shuffled"
    )
    output, _ = run(
        target, ZERO_QUERY.to(FN), cache, Rows.decode([range(2**13)], [2**17]), split_kv=1
    )
    assert (output == 1.5).all()


@both_kernels
@pytest.mark.parametrize("block", [2**20 + 1, 2**21 + 1])
def test_cache_offsets_pass_32_bits(target, kernel, block):
    layout = KVLayout(kv_heads=1, head_dim=64, block_size=16, dtype=FN)
    blocks = torch.empty(block + 1, layout.block_bytes, dtype=torch.uint8, device=target.device)
    cache = KVCache.from_blocks(layout, blocks)
    three = torch.full((1, 1, 64), 3.0, device=target.device)
    write_kv(cache, three, three, [block * 16], backend=target.backend)
    assert (cache.values[block, :64].float() == 3).all()
    assert (
        run(target, ZERO_QUERY, cache, Rows.decode([[block]], [1]), kernel=kernel)[0] == 3
    ).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_kv": 0, "schedule": "balanced", "heads": 0}, "cannot be set with the balanced"),
        ({"split_kv": True}, "split_kv is True"),
        ({"window": 0}, "window is 0"),
        ({"heads": 3}, "query heads is 3; it must be a multiple of 2 from 2 to 128"),
        ({"kernel": "paged_decode"}, "every sequence must have the same 1 to 4"),
        ({"kernel": "flash"}, "kernel is 'flash'"),
    ],
)
def test_refused_plans(options, message):
    cache = KVCache.zeros(KVLayout(kv_heads=2, head_dim=64, block_size=16), 1)
    with pytest.raises(InvalidArgument, match=message):
        plan_attention(
            cache, Rows.prefill([[0], [0]], [4, 4], [0, 1, 4]), **{"heads": 4, **options}
        )


@pytest.mark.gpu
@both_kernels
def test_no_batch_causes_a_compile(kernel):
    cache = KVCache.zeros(KVLayout(kv_heads=2, head_dim=64, block_size=64), 16, "cuda")

    def call(batch, next_n, blocks, **options):
        rows = Rows.decode(
            torch.randint(16, (batch, blocks)), [blocks * 64 - 3] * batch, batch * next_n
        )
        q = torch.zeros(len(rows), 16, 64, dtype=BF16, device="cuda")
        write_kv(cache, q[:, :2], q[:, :2], range(len(rows)))
        attend(q, cache, plan_attention(cache, rows, heads=16, kernel=kernel, **options))

    call(2, 1, 1, split_kv=1)
    compiled = compile_count()
    for batch in (1, 3, 16, 17):
        for blocks in (1, 15, 16):
            for next_n, split_kv, window in ((1, 1, 1), (2, 2, 16), (4, 16, None)):
                call(batch, next_n, blocks, split_kv=split_kv, window=window)
    assert compile_count() == compiled > 0


def test_one_row_of_a_fused_buffer_has_the_stride_that_many_have():
    fused = torch.zeros(3, 12, 64)
    assert row_stride(fused[:1, 8:10]) == row_stride(fused[:, 8:10]) == 768
    assert row_stride(fused.as_strided((1, 2, 64), (0, 64, 1))) == 128
    assert row_stride(fused.as_strided((1, 2, 64), (131, 64, 1))) == 128
