import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mqa_kernels import (
    IndexCache,
    IndexLayout,
    InvalidArgument,
    Rows,
    compile_count,
    mqa_logits,
    plan_logits,
    quantize_queries,
    reference_logits,
    write_index_keys,
)
from tests.support import FN, FNUZ, FORMATS, Golden, assert_logits, golden_names, random_index_cache

INF = torch.inf
SCHEDULES = [{}, {"schedule": "legacy"}, *({"split_kv": n} for n in (1, 2, 10, 1000))]


def logits(target, q, weights, cache, rows, out=None, clean=True, q_scales=None, **options):
    plan = plan_logits(cache, rows, heads=q.shape[1], backend=target.backend, **options)
    q, weights = q.to(target.device), weights.to(target.device)
    return mqa_logits(q, weights, cache, plan, q_scales=q_scales, out=out, clean=clean).cpu()


def check_against_reference(target, layout, lens, heads=16, next_n=1, q_dtype=None, **options):
    cache, tables = random_index_cache(layout, lens, target.device)
    rows = Rows.decode(tables, lens, len(lens) * next_n)
    q = torch.randn(len(rows), heads, layout.head_dim).to(q_dtype or layout.element.dtype)
    q, weights = q.to(target.device), torch.randn(len(rows), heads).to(target.device)
    actual = logits(target, q, weights, cache, rows, **options)
    assert_logits(actual, reference_logits(q, weights, cache, rows), target.logits_tolerance)


def probe(rows, dtype=FN, dim=0):
    """Queries and weights under which a key's logit is its element `dim`."""
    q, weights = torch.zeros(rows, 64, 128), torch.zeros(rows, 64)
    q[:, 0, dim] = weights[:, 0] = 1
    return q.to(dtype), weights


def store_scales(cache, slots, scales):
    """Stores keys `[1, 0, 0, ...]` with these scales."""
    device = cache.values.device
    keys = torch.zeros(len(slots), 128, device=device)
    keys[:, 0] = 1
    scales = torch.as_tensor(scales, dtype=torch.float32, device=device)[:, None]
    cache.scatter(torch.as_tensor(slots, device=device), cache.layout.element.encode(keys), scales)


def golden_case(name, device):
    g = Golden(name, device)
    layout = IndexLayout(
        format=FORMATS[g.fp8_dtype], block_size=g.block_size, shuffled=g.preshuffle
    )
    cache = IndexCache.from_blocks(layout, g.kv_cache.flatten(1))
    q = g.q.view(g.fp8_dtype).flatten(0, 1)
    return g, q, cache, Rows.decode(g.block_tables, g.context_lens, len(q))


@pytest.mark.parametrize("name", golden_names("fp8_paged_*"))
def test_golden(target, name):
    g, q, cache, rows = golden_case(name, target.device)
    actual = logits(target, q, g.weights, cache, rows, width=g.max_model_len)
    assert_logits(actual, g.expected, target.logits_tolerance)


@pytest.mark.parametrize("name", golden_names("fp8_paged_*"))
def test_reference_and_layout_match_golden(name):
    g, q, cache, rows = golden_case(name, "cpu")
    assert_logits(reference_logits(q, g.weights, cache, rows, g.max_model_len), g.expected, 1e-6)
    codes, scales = cache.gather(torch.arange(cache.num_slots))
    assert torch.equal(codes, g.k_values.flatten(0, 1))
    assert torch.equal(scales.flatten(), g.k_scales.flatten())


@pytest.mark.parametrize("name", golden_names("fp8_ragged*"))
def test_ragged_golden(target, name):
    g = Golden(name, target.device)
    cache = IndexCache.contiguous(g.kv.view(g.fp8_dtype), g.kv_scales)
    rows = Rows.contiguous(g.cu_starts.clamp(min=0), g.cu_ends.clamp(max=len(g.kv)), len(g.kv))
    actual = logits(
        target, g.q.view(g.fp8_dtype), g.weights, cache, rows, width=len(g.kv), schedule="balanced"
    )
    assert_logits(actual, g.expected, target.logits_tolerance)


@given(
    ranges=st.lists(
        st.tuples(st.integers(0, 1), st.integers(0, 150), st.integers(0, 150)), max_size=9
    )
)
def test_any_ranges_match_the_reference(target, ranges):
    cache, tables = random_index_cache(
        IndexLayout(head_dim=32, block_size=16), [150, 150], target.device
    )
    rows = Rows.ranges(tables, *torch.tensor(sorted(ranges), dtype=torch.int32).view(-1, 3).T)
    q, weights = (
        torch.randn(len(rows), 16, 32).to(target.device, FN),
        torch.randn(len(rows), 16).to(target.device),
    )
    actual = logits(target, q, weights, cache, rows, schedule="balanced")
    assert_logits(actual, reference_logits(q, weights, cache, rows), target.logits_tolerance)


@pytest.mark.parametrize(
    ("heads", "head_dim", "block_size", "shuffled", "dtype", "next_n"),
    [
        (8, 32, 1, False, FN, 1),
        (24, 64, 16, True, FN, 3),
        (32, 96, 48, True, FNUZ, 2),
        (32, 128, 7, False, FN, 4),
        (64, 128, 128, True, FN, 7),
        (64, 64, 32, False, FNUZ, 4),
        (128, 128, 256, False, FN, 5),
    ],
)
def test_shapes(target, heads, head_dim, block_size, shuffled, dtype, next_n):
    layout = IndexLayout(
        format=FORMATS[dtype], head_dim=head_dim, block_size=block_size, shuffled=shuffled
    )
    check_against_reference(target, layout, [300, 1, 0, 64], heads, next_n, schedule="balanced")


@given(
    lens=st.lists(st.integers(0, 200), min_size=1, max_size=4),
    next_n=st.integers(1, 5),
    options=st.sampled_from(SCHEDULES),
)
def test_any_batch_matches_the_reference(target, lens, next_n, options):
    layout = IndexLayout(head_dim=32, block_size=16, shuffled=True)
    check_against_reference(target, layout, lens, next_n=next_n, **options)


def test_queries_may_be_of_the_other_flavour(target):
    check_against_reference(target, IndexLayout(), [100], q_dtype=FNUZ)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_float_queries_are_quantised_whatever_their_range(target, dtype):
    cache, tables = random_index_cache(IndexLayout(), [150], target.device)
    rows = Rows.decode(tables, [150], 2)
    ranges = 2.0 ** torch.randint(-6, 12, (2, 64))
    # Small integers times a power of two lose nothing in FP8.
    q = (torch.randint(-8, 9, (2, 64, 128)) * ranges[..., None]).to(target.device, dtype)
    weights = (torch.randn(2, 64) / ranges).to(target.device)
    expected = reference_logits(q, weights, cache, rows)
    assert_logits(logits(target, q, weights, cache, rows), expected, target.logits_tolerance)


@pytest.mark.parametrize(
    ("format", "shuffled", "heads"),
    [
        ("fp8_e4m3fn", False, 64),
        ("fp8_e4m3fn", True, 64),
        ("fp8_e4m3fn", True, 32),
        ("fp8_e4m3fnuz", False, 8),
        ("mxfp4", True, 64),
    ],
)
def test_bits_depend_neither_on_the_split_nor_on_the_batch(target, format, shuffled, heads):
    lens = [330, 70]
    cache, tables = random_index_cache(
        IndexLayout(format=format, shuffled=shuffled), lens, target.device
    )
    q, weights = torch.randn(12, heads, 128), torch.randn(12, heads)
    # Once for all schedules: in the interpreter, quantising takes far longer than the logits.
    codes, scales = quantize_queries(q.to(target.device), cache.layout, backend=target.backend)
    rows = Rows.decode(tables, lens, 12)
    first, *others = (
        logits(target, codes, weights, cache, rows, q_scales=scales, **o) for o in SCHEDULES
    )
    assert all(torch.equal(first, other) for other in others)
    for row in (1, 5):
        alone = Rows.decode(tables[:1], [325 + row])
        actual = logits(target, q[row : row + 1], weights[row : row + 1], cache, alone, width=330)
        assert torch.equal(actual[0], first[row])


@pytest.mark.parametrize("block_size", [1, 16, 64])
@pytest.mark.parametrize("split_kv", [1, 2, 10, 1000])
def test_the_table_is_read_by_block(target, block_size, split_kv):
    blocks = -(-65 // block_size)
    table = torch.arange(2 * blocks - 2, -1, -2)
    cache = IndexCache.zeros(IndexLayout(block_size=block_size), 2 * blocks, target.device)
    token = torch.arange(65)
    store_scales(cache, table[token // block_size] * block_size + token % block_size, token + 1)
    actual = logits(target, *probe(1), cache, Rows.decode(table[None], [65]), split_kv=split_kv)
    assert actual[0].tolist() == list(range(1, 66))


@pytest.mark.parametrize(("shuffled", "byte"), [(False, 2194), (True, 2322)])
def test_a_key_is_read_in_the_layout_it_was_written_in(target, shuffled, byte):
    cache = IndexCache.zeros(IndexLayout(shuffled=shuffled), 1, target.device)
    keys = torch.zeros(64, 128, device=target.device)
    keys[17, 18] = 1
    write_index_keys(cache, keys, range(64), backend=target.backend)
    assert cache.values[0].nonzero().flatten().tolist() == [byte]
    actual = logits(target, *probe(1, dim=18), cache, Rows.decode([[0]], [64]))
    assert actual[0].tolist() == [float(token == 17) for token in range(64)]


@pytest.mark.parametrize(("clean", "outside"), [(True, -INF), (False, 7.0)])
def test_stores_stop_at_the_end_of_a_row(target, clean, outside):
    cache = IndexCache.zeros(IndexLayout(), 2, target.device)
    store_scales(cache, range(128), [3.0] * 128)
    buffer = torch.full((400,), 7.0, device=target.device)
    rows = Rows.decode([[0, 1], [1, -5]], [65, 3])
    logits(target, *probe(2), cache, rows, out=buffer[:130].view(2, 65), clean=clean)
    assert buffer.tolist() == [3.0] * 68 + [outside] * 62 + [7.0] * 270


@pytest.mark.parametrize("options", SCHEDULES[:3])
def test_empty_rows_and_batches(target, options):
    cache = IndexCache.zeros(IndexLayout(), 1, target.device)
    store_scales(cache, range(3), [1, 2, 3])

    def run(lens, next_n=1):
        rows = Rows.decode(torch.zeros(len(lens), 1, dtype=torch.int32), lens, len(lens) * next_n)
        return logits(target, *probe(len(rows)), cache, rows, width=3, **options).tolist()

    assert run([0] * 32) == [[-INF] * 3] * 32
    assert run([]) == []
    assert run([3, 0, 3]) == [[1, 2, 3], [-INF] * 3, [1, 2, 3]]
    assert run([3, 0], next_n=2) == [[1, 2, -INF], [1, 2, 3], [-INF] * 3, [-INF] * 3]


@pytest.mark.parametrize(("dtype", "product"), [(FN, 1.0), (FNUZ, 0.25)])
def test_every_finite_byte_means_what_its_flavour_says(target, dtype, product):
    cache = IndexCache.zeros(IndexLayout(format=FORMATS[dtype], block_size=256), 1, target.device)
    cache.values.view(256, 128)[:, 0] = torch.arange(256)
    cache.scales[:] = 1
    q, weights = torch.zeros(1, 16, 128, dtype=torch.uint8), torch.zeros(1, 16)
    # relu(x) - relu(-x) is x.
    q[0, :2, 0], weights[0, :2] = torch.tensor([0x38, 0xB8]), torch.tensor([1, -1])
    actual = logits(target, q.view(dtype), weights, cache, Rows.decode([[0]], [256]))[0]
    values = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    finite = values.isfinite()
    assert actual[0x38] == product
    assert torch.equal(actual[finite], (values * values[0x38])[finite])
    assert target.interpreted or actual[~finite].isnan().all()


@pytest.mark.parametrize("block", [254_201, 508_401])
def test_cache_offsets_pass_32_bits(target, block):
    layout = IndexLayout()
    blocks = torch.empty(block + 1, layout.block_bytes, dtype=torch.uint8, device=target.device)
    cache = IndexCache.from_blocks(layout, blocks)
    key = torch.zeros(1, 128, device=target.device)
    key[0, 0] = 3
    write_index_keys(cache, key, [block * 64], backend=target.backend)
    assert cache.scales[block, 0] == 2**-7
    assert logits(target, *probe(1), cache, Rows.decode([[block]], [1])).tolist() == [[3.0]]


@pytest.mark.parametrize("last_row", [512, 1024, 2048])
def test_output_offsets_pass_32_bits(target, last_row):
    cache = IndexCache.zeros(IndexLayout(), 1, target.device)
    store_scales(cache, [0], [3])
    lens = torch.zeros(last_row + 1, dtype=torch.int32)
    lens[-1] = 1
    rows = Rows.ranges([[0]], 0 * lens, 0 * lens, lens)
    plan = plan_logits(cache, rows, heads=64, width=2**20, backend=target.backend)
    q, weights = (x.to(target.device) for x in probe(last_row + 1))
    assert mqa_logits(q, weights, cache, plan, clean=False)[last_row, 0] == 3


def test_a_plan_serves_every_layer_but_no_smaller_or_different_cache():
    plan = plan_logits(IndexCache.zeros(IndexLayout(), 4), Rows.decode([[3]], [1]), heads=64)
    assert mqa_logits(*probe(1), IndexCache.zeros(IndexLayout(), 5), plan).tolist() == [[0]]
    for other in (
        IndexCache.zeros(IndexLayout(), 3),
        IndexCache.zeros(IndexLayout(shuffled=True), 4),
    ):
        with pytest.raises(InvalidArgument, match="the plan is for 4 blocks"):
            mqa_logits(*probe(1), other, plan)


@pytest.mark.gpu
def test_no_batch_causes_a_compile():
    cache = IndexCache.zeros(IndexLayout(), 16, "cuda")

    def run(batch, next_n, blocks, **options):
        rows = Rows.decode(
            torch.randint(16, (batch, blocks)), [blocks * 64 - 3] * batch, batch * next_n
        )
        q, weights = (x.cuda() for x in probe(len(rows), torch.bfloat16))
        write_index_keys(cache, q[:, 0], range(len(rows)))
        mqa_logits(q, weights, cache, plan_logits(cache, rows, heads=64, **options))

    run(2, 1, 2)
    compiled = compile_count()
    for batch in (1, 3, 16, 17):
        for blocks in (1, 15, 16):
            for next_n, split_kv in ((1, 1), (2, 2), (4, 16)):
                run(batch, next_n, blocks, split_kv=split_kv)
    assert compile_count() == compiled > 0
