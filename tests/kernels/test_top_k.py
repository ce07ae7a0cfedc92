from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mqa_kernels import Device, InvalidArgument, Rows, reference_top_k, top_k
from tests.conftest import EMULATED_TARGETS, TARGETS, Target, skip_without

NAN, INF = torch.nan, torch.inf
RADIX = pytest.param("radix", marks=pytest.mark.interpreter)


@pytest.fixture(scope="module", params=EMULATED_TARGETS or [*TARGETS, RADIX])
def target(request):
    if request.param != "radix":
        if request.param.device == "cuda" and torch.cuda.is_available():
            skip_without(request.param.backend)
        yield request.param
        return
    from tests.emulated_ptx import select_by_radix

    with pytest.MonkeyPatch.context() as monkeypatch:
        select_by_radix(monkeypatch)
        yield Target("cpu", "triton")


def select(target, logits, k, starts=None, ends=None):
    logits = torch.as_tensor(logits, dtype=torch.float32).to(target.device)
    starts = [0] * len(logits) if starts is None else starts
    ends = [logits.shape[1]] * len(logits) if ends is None else ends
    return top_k(logits, starts, ends, k, backend=target.backend)


def check_against_a_stable_sort(target, logits, k, starts, ends):
    result = select(target, logits, k, starts, ends)
    expected = reference_top_k(logits, Rows.contiguous(starts, ends, logits.shape[1]), k)
    assert torch.equal(result.indices.cpu(), expected)
    scores = logits.gather(1, expected.clamp(min=0).long()).where(expected >= 0, -INF)
    assert torch.equal(result.scores.cpu(), scores)
    nans = sum(
        row[start:end].isnan().sum() for row, start, end in zip(logits, starts, ends, strict=True)
    )
    assert result.nan_counts.sum() == nans


def mixed(shape, *values):
    return torch.tensor(values)[torch.randint(len(values), shape)]


SCORES = {
    "normal": torch.randn,
    "tied": lambda shape: torch.randint(-2, 3, shape).float(),
    "zeros": lambda shape: mixed(shape, 0.0, -0.0, -0.0, -1.0),
    "clustered": lambda shape: 1 + torch.randint(64, shape) * 2.0**-23,
    "subnormal": lambda shape: torch.randint(-50, 50, shape) * 2.0**-149,
    "rising": lambda shape: torch.randn(shape).sort().values,
    "infinite": lambda shape: torch.randn(shape) * mixed(shape, 1.0, INF, INF),
    "mostly NaN": lambda shape: torch.randn(shape) * mixed(shape, 1.0, NAN, NAN, -NAN),
    "any bits": lambda shape: torch.randint(-(2**31), 2**31, shape).int().view(torch.float32),
}


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("k", [5, 2048])
def test_each_kind_of_score_over_several_blocks(target, kind, k):
    check_against_a_stable_sort(target, SCORES[kind]((2, 20_001)), k, [3, 0], [20_001, 2500])


@given(
    kind=st.sampled_from(list(SCORES)),
    k=st.integers(1, 4096) | st.integers(1, 64),
    ranges=st.lists(st.tuples(st.integers(0, 300), st.integers(0, 12_000)), min_size=1, max_size=2),
)
def test_any_range_and_k(target, kind, k, ranges):
    starts, ends = zip(*ranges, strict=True)
    check_against_a_stable_sort(target, SCORES[kind]((len(ranges), max(*ends, 1))), k, starts, ends)


@pytest.mark.parametrize(
    ("kind", "k"), [("normal", 1), ("normal", 4096), ("tied", 301), ("mostly NaN", 2048)]
)
def test_long_rows_are_cut_into_segments(target, kind, k, monkeypatch):
    longest = 130_000 if target.interpreted else 2**20
    gpu_sized = replace(Device.of(target.device), compute_units=132)
    monkeypatch.setattr(Device, "of", lambda _: gpu_sized)
    logits = SCORES[kind]((3, longest))
    check_against_a_stable_sort(target, logits, k, [0, 1, 7], [100, longest, 9223])
    assert len(select(target, logits[:1], k).nan_counts) > 1


def test_a_period_that_defeats_the_piles(target):
    logits = torch.randn(1, 20_000) + 9 * (torch.arange(20_000) % 4096 < 1500)
    check_against_a_stable_sort(target, logits, 2048, [0], [20_000])


def test_piles_that_hold_only_nans(target):
    logits = torch.randn(1, 20_480).masked_fill(torch.arange(20_480) % 4096 >= 410, NAN)
    check_against_a_stable_sort(target, logits, 2048, [0], [20_480])


@pytest.mark.parametrize("reaching", [3063, 3064, 3072, 5111, 5112, 5120])
def test_shortlists_that_just_fit_with_both_edges(target, reaching):
    logits = torch.zeros(1, 12_000)
    logits[0, 4 + torch.randperm(11_990)[:reaching]] = 1 + torch.rand(reaching) / 16
    check_against_a_stable_sort(target, logits, 2048, [1], [11_999])


@pytest.mark.parametrize("start", range(4))
def test_the_largest_k_among_ties(target, start):
    logits = torch.ones(1, 20_000)
    logits[0, -3:], logits[0, 9000:9100] = 2, 2
    check_against_a_stable_sort(target, logits, 4096, [start], [19_999])


@pytest.mark.parametrize("rows", [32, 33, 65])
def test_a_long_row_among_many_short_ones(target, rows, monkeypatch):
    gpu_sized = replace(Device.of(target.device), compute_units=132)
    monkeypatch.setattr(Device, "of", lambda _: gpu_sized)
    logits, ends = torch.randn(1, 70_000).expand(rows, -1), [*range(rows - 2), 70_000, 9]
    check_against_a_stable_sort(target, logits, 16, [0] * rows, ends)


def test_close_scores_overflow_nothing(target):
    rows = 1 if target.interpreted else 33
    logits = (1 + torch.arange(16_385) * 2.0**-20).expand(rows, -1)
    best = torch.arange(14_337, 16_385, dtype=torch.int32).expand(rows, -1)
    assert torch.equal(select(target, logits, 2048).indices.cpu(), best)
    order = torch.randperm(16_385)
    chosen = select(target, logits[:, order], 2048).indices.cpu()
    assert torch.equal(order[chosen].sort().values, best.long())


def test_lengths_around_k(target):
    logits = (1 + torch.arange(2049) * 2.0**-20).expand(3, -1)
    indices = select(target, logits, 2048, ends=[2047, 2048, 2049]).indices.tolist()
    assert indices == [[*range(2047), -1], [*range(2048)], [*range(1, 2049)]]


@pytest.mark.parametrize("rows", [1, 5])
def test_ties_go_to_the_lower_index(target, rows):
    logits = torch.zeros(rows, 4096)
    logits[:, ::2], logits[:, 4000] = -0.0, 1
    assert select(target, logits, 4).indices.tolist() == [[0, 1, 2, 4000]] * rows


def test_nan_is_counted_and_never_selected(target):
    result = select(target, [[NAN, 1, NAN, -2, NAN, NAN]], 4)
    assert result.indices.tolist() == [[1, 3, -1, -1]]
    assert result.scores.tolist() == [[1, -2, -INF, -INF]]
    assert result.nan_counts.sum() == 4


def test_the_range_decides_the_padding_not_minus_infinity(target):
    assert select(target, [[9, -INF, -INF, 9]], 3, [1], [3]).indices.tolist() == [[1, 2, -1]]


def test_empty_batches(target):
    assert select(target, torch.zeros(0, 8), 2).indices.shape == (0, 2)
    assert select(target, torch.zeros(2, 0), 2).indices.tolist() == [[-1, -1]] * 2


def test_strided_logits(target):
    logits = torch.randn(40, 6, device=target.device).T[::2, 1:]
    indices = top_k(logits, [0] * 3, [39] * 3, 5, backend=target.backend).indices
    assert torch.equal(indices.long(), logits.topk(5).indices.sort().values)


@pytest.mark.parametrize(
    ("starts", "ends", "k", "message"),
    [
        ([0], [8], 0, "k is 0; it must be an integer from 1 to 4096"),
        ([0], [8], 4097, "k is 4097"),
        ([0], [9], 1, r"row_ends\[0\] is 9; it must be from 0 to 8"),
        ([-1], [8], 1, r"row_starts\[0\] is -1"),
        ([0, 0], [8, 8], 1, r"row_ends has shape \[2\]; it must be \[1\]"),
    ],
)
def test_refusals(starts, ends, k, message):
    with pytest.raises(InvalidArgument, match=message):
        top_k(torch.zeros(1, 8), starts, ends, k)
