"""The kernels skip a bad length, offset, block id or slot, unless the host is told to check."""

import pytest
import torch

from mqa_kernels import InvalidArgument, aiter
from tests.aiter.engines import CASES, index
from tests.aiter.engines.index import WIDTH, K
from tests.aiter.support import UNTOUCHED, in_kernels, ints, same_bytes, untouched

INT32_MAX = 2**31 - 1
EXTREMES = {
    torch.int32: [-(2**31), -1, INT32_MAX],
    # The middle two would be harmless if they were cut to 32 bits.
    torch.int64: [-(2**63), 1 - 2**32, 2**32 + 1, 2**63 - 1],
}
each_dtype = pytest.mark.parametrize("dtype", EXTREMES, ids=["int32", "int64"])


def gather(device, batch, tables, offsets):
    """Into 40 rows, which have 16 guard rows on either side."""
    keys, scales = (untouched(72, size, device=device, dtype=torch.uint8) for size in (128, 4))
    arguments = batch.cache().to(device), keys[16:56], scales[16:56]
    aiter.cp_gather_indexer_k_quant_cache(*arguments, tables.to(device), offsets.to(device))
    both = torch.cat([keys, scales], dim=1).cpu()
    assert (both[:16] == UNTOUCHED).all()
    assert (both[56:] == UNTOUCHED).all()
    return both[16:56]


@in_kernels
@each_dtype
def test_a_gather_skips_hostile_block_ids(device, dtype):
    """ATOM passes a whole table of -1 when its own has too few rows."""
    batch = index.Batch(block_size=16, heads=1)
    keys = torch.cat([batch.codes, batch.scales], dim=2)
    for bad in (*EXTREMES[dtype], len(keys)):
        tables = torch.tensor([[3, bad], [bad, 5]], dtype=dtype)
        actual = gather(device, batch, tables, ints([0, 20, 40]))
        assert torch.equal(actual[:16], keys[3])
        assert (actual[16:36] == UNTOUCHED).all()
        assert torch.equal(actual[36:], keys[5, :4])


@in_kernels
@each_dtype
def test_hostile_offsets_keep_a_gather_inside_its_buffers(device, dtype):
    batch, tables = index.Batch(block_size=16, heads=1), ints([[3], [5], [1]])
    keys = torch.cat([batch.codes, batch.scales], dim=2)[tables.flatten()].flatten(0, 1)
    allowed = torch.cat([keys, untouched(1, 132, dtype=torch.uint8)])
    values = torch.tensor([*EXTREMES[dtype], 0, 5, 39, 41], dtype=dtype)
    for offsets in values[torch.randint(len(values), (12, 4))]:
        actual = gather(device, batch, tables, offsets)
        assert (actual[:, None] == allowed).all(2).any(1).all()
    # A sequence that is longer than its table, or than the buffers, is cut short.
    actual = gather(device, batch, tables, torch.tensor([0, 30, INT32_MAX, INT32_MAX], dtype=dtype))
    assert torch.equal(actual, allowed[[*range(16), *[-1] * 14, *range(16, 26)]])


def best_columns(function, device, rows):
    """Each row's logits rise, and NaN lies around them. The indices have guards on every side."""
    logits = torch.full((rows + 2, WIDTH + 8), torch.nan, device=device)[1:-1, 4:-4]
    logits[:] = torch.arange(WIDTH)
    buffer = untouched(rows + 2, K + 8, device=device, dtype=torch.int32)
    function(logits, buffer[1:-1, 4:-4])
    found = buffer[1:-1, 4:-4].tolist()
    buffer[1:-1, 4:-4] = UNTOUCHED
    assert (buffer == UNTOUCHED).all()
    return found


@in_kernels
@each_dtype
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)], ids=["lengths", "ends"])
def test_hostile_lengths_give_top_k_empty_rows(device, dtype, shape):
    lens = torch.tensor([*EXTREMES[dtype], WIDTH + 1, WIDTH], dtype=dtype, device=device)

    def select(logits, indices):
        aiter.top_k_per_row_decode(
            logits, 1, lens.view(shape), indices, len(lens), *logits.stride(), K
        )

    *bad, good = best_columns(select, device, len(lens))
    assert bad == [[-1] * K] * len(bad)
    assert good == [*range(WIDTH - K, WIDTH)]


@in_kernels
@each_dtype
def test_hostile_ranges_give_top_k_empty_rows(device, dtype):
    low, high = EXTREMES[dtype][0], EXTREMES[dtype][-1]
    ranges = [(low, high), (high, low), (-1, 9), (0, WIDTH + 1), (9, 3)]
    ranges += [(0, EXTREMES[dtype][-2]), (EXTREMES[dtype][1], 9), (2, 20)]
    starts, ends = torch.tensor(ranges, dtype=dtype, device=device).T

    def select(logits, indices):
        aiter.top_k_per_row_prefill(
            logits, starts, ends, indices, None, len(ranges), *logits.stride(), K
        )

    *bad, good = best_columns(select, device, len(ranges))
    assert bad == [[-1] * K] * len(bad)
    assert good == [*range(20 - K, 20)]


@in_kernels
@pytest.mark.parametrize("name", ["atom-index_write-padded", "atom-write-asm"])
def test_a_write_skips_hostile_slots(device, name):
    case = CASES[name]()
    case.tensors["slots"][5:] = torch.tensor([2**63 - 1, 2**32 + 1, 64])
    case.check(case.call(case.on(device)))


@in_kernels
@pytest.mark.parametrize(
    ("name", "tensor", "value", "message"),
    [
        ("atom-paged_logits-v4", "tables", 5, "is 5; it must be from 0 to 4"),
        ("atom-paged_logits-v4", "lens", WIDTH + 1, "block_tables covers 128"),
        ("sglang-deep_gemm_paged-decode", "ends", WIDTH + 1, "block_tables covers 128"),
        ("vllm-deep_gemm_ragged-fp8", "ends", 150, "max_seqlen_k is 70"),
        ("atom-fp4_decode", "tables", -1, "is -1; it must be from 0 to 4"),
        ("atom-top_k_decode", "lens", WIDTH + 1, "the width of logits is 128"),
        ("atom-top_k_prefill", "ends", WIDTH + 1, "is 129; it must be from 0 to 128"),
        ("atom-gather", "tables", -1, "is -1; it must be from 0 to 16"),
        ("atom-index_write-padded", "slots", 32, "is 32; it must be from -1 to 31"),
        ("atom-write-asm", "slots", 64, "is 64; it must be from -1 to 63"),
        ("vllm-write_to_a_joint_cache-fp8_heads_first", "scales", 0, "k_scale is 0.0"),
        ("sglang-decode_in_fp8", "scales", torch.nan, "_descale is nan"),
        ("sglang-paged_decode-whole", "tables", 10, "is 10; it must be from 0 to 9"),
    ],
)
def test_the_switch_raises_for_a_bad_value(device, monkeypatch, name, tensor, value, message):
    monkeypatch.setenv("MQA_KERNELS_CHECK", "1")
    case = CASES[name]()
    case.tensors[tensor].fill_(value)
    tensors = case.on(device)
    with pytest.raises(InvalidArgument, match=message):
        case.call(tensors)
    # The schedule is made by an earlier call, which has nothing to refuse.
    kept = case.tensors.keys() - {"cta_info", "schedule"}
    assert all(same_bytes(getattr(tensors, key), case.tensors[key]) for key in kept)
