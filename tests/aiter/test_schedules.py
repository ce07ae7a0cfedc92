from itertools import count

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mqa_kernels import Device, aiter
from mqa_kernels.aiter import deepgemm_fp8_paged_mqa_logits_schedule as fp8_schedule
from tests.aiter.support import assert_refused, everywhere, ints, strided, untouched


@given(
    lens=st.lists(st.integers(0, 9000), max_size=8),
    next_n=st.integers(1, 4),
    units=st.integers(16, 64),
)
def test_the_fp8_schedule_is_the_least_size_that_fits(lens, next_n, units):
    def fits(size):
        return sum(-(-length // (128 * size)) for length in lens) <= units * 2 // next_n

    actual = fp8_schedule(len(lens), next_n, ints(lens), 9000, 128, units)
    assert actual.tolist() == [next(filter(fits, count(1)))]


@everywhere
def test_the_fp8_schedule_defaults_to_the_devices_units(device):
    lens = ints([256 * 6 * Device.of(device).compute_units], device)
    actual = fp8_schedule(1, 1, lens, 2**20)
    assert (actual.tolist(), actual.dtype, actual.device) == ([3], torch.int32, lens.device)


def test_more_sequences_than_workgroups_stay_whole():
    assert fp8_schedule(600, 1, ints([1000, 0, 10] * 200), 1000, TotalCuCount=8).tolist() == [4]


@everywhere
def test_the_varctx_schedule_goes_by_sequence_then_split_then_query(device):
    lens = ints([1300, 0, 200], device)
    size, cta_info, units = aiter.compute_varctx_schedule(lens, 256, 8, 2048, 2)
    assert (size.tolist(), units) == ([2], 8)
    assert (cta_info.dtype, cta_info.device) == (torch.int32, lens.device)
    assert cta_info.tolist() == [
        *([row, first, 2, 1300] for first in (0, 2, 4) for row in (0, 1)),
        [4, 0, 1, 200],
        [5, 0, 1, 200],
    ]


def test_the_default_varctx_schedule_has_a_workgroup_for_every_chunk(device):
    out = strided(untouched(4, 4, device=device, dtype=torch.int32))
    size, cta_info, units = aiter.compute_varctx_schedule(
        ints([0, 257], device), 256, None, 300, cta_info_out=out
    )
    assert (size.item(), units) == (1, 4)
    assert cta_info is out
    assert out.tolist() == [[1, 0, 1, 257], [1, 1, 1, 257], [0, 0, 1, 0], [0, 0, 1, 0]]


@everywhere
def test_the_prefill_schedule_counts_chunks_from_column_0(device):
    windows = ints([[3, 1, 2], [700, 0, 10], [1200, 0, 20]], device)
    out = untouched(5, 6, device=device, dtype=torch.int32)
    size, cta_info, units = aiter.compute_prefill_schedule(*windows, 256, 3, 2048, out)
    assert (size.item(), units) == (3, 3)
    lines = [[0, 3, 0, 3, 700, 1200], [0, 3, 3, 2, 700, 1200], [2, 2, 0, 1, 10, 20]]
    assert cta_info.tolist() == lines
    assert out.tolist() == lines + [[7] * 6] * 2


def test_idle_prefill_workgroups():
    _, cta_info, _ = aiter.compute_prefill_schedule(*ints([[1], [0], [0]]), 256, 2, 64)
    assert cta_info.tolist() == [[0, 0, 0, 1, 0, 0]] * 2


@everywhere
def test_varqlen_windows(device):
    batch = (ints([0, 2, 2, 5], device), ints([10, 4, 2], device), 7)
    expected = [[0, 0, 2, 2, 2, 2, 2], [0] * 7, [9, 10, 0, 1, 2, 0, 0]]
    assert [x.tolist() for x in aiter.compute_varqlen_windows(*batch)] == expected
    out = untouched(3, 7, device=device, dtype=torch.int32)
    aiter.compute_varqlen_windows(*batch, out=tuple(out))
    assert out.tolist() == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parallel_unit_num": 7}, "parallel_unit_num is 7; it must be a multiple of 2"),
        ({"parallel_unit_num": 4}, "parallel_unit_num is 4; it must be a multiple of 2 from 6"),
        ({"block_k": 0}, "block_k is 0"),
        ({"max_seq_len": 2}, r"context_lens\[2\] is 3"),
        ({"cta_info_out": ints([[7] * 6] * 8)}, r"cta_info_out has shape \[8, 6\]"),
    ],
)
def test_varctx_refusals(change, message):
    arguments = {
        "context_lens": ints([1, 2, 3]),
        "block_k": 256,
        "parallel_unit_num": 8,
        "max_seq_len": 64,
        "next_n": 2,
        "cta_info_out": ints([[7] * 4] * 8),
    }
    assert_refused(aiter.compute_varctx_schedule, arguments | change, message)


def test_a_prefill_schedule_needs_a_workgroup_for_every_row():
    with pytest.raises(ValueError, match="parallel_unit_num is 1; it must be an integer from 2"):
        aiter.compute_prefill_schedule(*ints([[0, 0]] * 3), 256, 1, 64)


def test_one_bad_buffer_leaves_the_others_alone():
    out = (ints([7]), ints([7]), torch.ones(1))
    with pytest.raises(ValueError, match="the dtype of out"):
        aiter.compute_varqlen_windows(ints([0, 1]), ints([5]), 1, out=out)
    assert out[0].item() == out[1].item() == 7
