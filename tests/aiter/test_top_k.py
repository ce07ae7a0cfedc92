import pytest
import torch

from mqa_kernels import aiter
from tests.aiter.support import assert_refused, everywhere, ints, strided, untouched

INF = torch.inf
ROW = [5.0, 0.0, 9.0, 0.0, -INF, 8.0]


@everywhere
@pytest.mark.parametrize("arrange", [torch.clone, strided])
def test_decode_rows_are_causal_and_rows_past_num_rows_are_left(device, arrange):
    logits = arrange(torch.tensor([ROW] * 6, device=device))
    indices = arrange(untouched(6, 3, device=device, dtype=torch.int32))
    lens = ints([6, 1, 3, 99], device)
    aiter.top_k_per_row_decode(logits, 2, lens, indices, 5, *logits.stride(), k=3)
    assert indices.tolist() == [[0, 1, 2], [0, 2, 5], [-1] * 3, [0, -1, -1], [0, 1, -1], [7] * 3]


@pytest.mark.parametrize("with_values", [True, False])
def test_prefill_columns_are_absolute_and_the_window_decides_the_padding(device, with_values):
    logits = torch.tensor([ROW] * 3, device=device)
    indices = untouched(3, 3, device=device, dtype=torch.int32)
    values = strided(untouched(3, 3, device=device)) if with_values else None
    starts, ends = ints([[1, 4, 3], [6, 6, 3]], device)
    aiter.top_k_per_row_prefill(logits, starts, ends, indices, values, 3, 6, 1, 3, True)
    assert indices.tolist() == [[1, 2, 5], [4, 5, -1], [-1] * 3]
    assert values is None or values.tolist() == [[0, 9, 8], [-INF, 8, 0], [0] * 3]


def test_k_is_2048_by_default(device):
    logits = torch.randperm(5000, device=device).float()[None]
    indices = untouched(1, 2048, device=device, dtype=torch.int32)
    aiter.top_k_per_row_decode(logits, 1, ints([5000], device), indices, 1, 5000, 1)
    assert torch.equal(indices.long(), logits.topk(2048).indices.sort().values)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stride0": 3}, "stride0 is 3; it must be one of 6"),
        ({"stride1": 2}, "stride1 is 2"),
        ({"numRows": 3}, "numRows is 3"),
        ({"k": 4}, r"indices has shape \[2, 3\]"),
        ({"rowEnds": ints([6, 7])}, "is 7; it must be from 0 to 6"),
        ({"rowStarts": ints([0])}, "rowStarts has shape"),
        ({"values": untouched(1, 3)}, "values has shape"),
        ({"indices": torch.ones(2, 3)}, "the dtype of indices"),
    ],
)
def test_refusals(change, message):
    arguments = {
        "logits": torch.tensor([ROW] * 2),
        "rowStarts": ints([0, 0]),
        "rowEnds": ints([6, 6]),
        "indices": untouched(2, 3, dtype=torch.int32),
        "values": untouched(2, 3),
        "numRows": 2,
        "stride0": 6,
        "stride1": 1,
        "k": 3,
    }
    assert_refused(aiter.top_k_per_row_prefill, arguments | change, message)
