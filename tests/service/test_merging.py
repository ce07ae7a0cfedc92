"""Splits and merges against their definitions, with no server."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mqa_client import (
    ContextSplit,
    InvalidArgument,
    MergedAttention,
    MergedTopK,
    Unavailable,
    merge_attention,
    merge_top_k,
)
from mqa_kernels import Rows, reference_top_k
from tests.support import assert_attention

ROWS, WIDTH, HEADS = 4, 40, 3
POSITIONS = np.tile(np.arange(WIDTH), (ROWS, 1))
SCORES = np.float32([-np.inf, -3e38, -2, -1, -1e-45, -0.0, 0, 1e-45, 1, 2, np.inf, np.nan])
RANDOM = st.integers(0, 2**32).map(np.random.default_rng)
HALVES = ContextSplit([0, 2])

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@st.composite
def splits(draw):
    """A split, and the part that holds each of `POSITIONS`."""
    parts = draw(st.integers(1, 4))
    if draw(st.booleans()):
        size = draw(st.integers(1, 16))
        return ContextSplit.round_robin(parts=parts, block_size=size), POSITIONS // size % parts
    sequences, period = draw(st.sampled_from([1, 2, ROWS])), draw(st.none() | st.integers(1, 20))
    starts = np.sort(draw(RANDOM).integers(0, (period or WIDTH) + 1, (sequences, parts)))
    starts[:, 0] = 0
    by_row = starts.repeat(ROWS // sequences, axis=0)
    owners = (by_row[:, None] <= POSITIONS[..., None] % (period or WIDTH)).sum(axis=-1) - 1
    return ContextSplit(starts[0] if sequences == 1 else starts, period=period), owners


def top_k(scores, held, k):
    """What a server returns if each row's sequence is its `held` scores."""
    packed = np.take_along_axis(scores, np.argsort(~held, kind="stable"), axis=1)
    rows = Rows.contiguous([0] * ROWS, held.sum(axis=1), WIDTH)
    indices = reference_top_k(torch.from_numpy(packed), rows, k).numpy()
    chosen = np.where(indices < 0, np.float32(-np.inf), np.take_along_axis(packed, indices, axis=1))
    return MergedTopK(indices=indices, scores=chosen, nan_count=np.isnan(scores[held]).sum())


def attention(scores, values, held, dtype, sinks=None):
    scores = torch.from_numpy(np.where(held[:, None], scores, -np.inf))
    lse = scores.logsumexp(dim=-1)
    if sinks is not None:
        lse = lse.logaddexp(torch.from_numpy(sinks))
    weights = (scores - lse[..., None]).exp().nan_to_num().numpy()
    return MergedAttention(output=(weights @ values).astype(dtype), lse=lse.float().numpy())


def constant_attention(value, lse, dtype=np.float32):
    return MergedAttention(output=np.full((1, 2, 4), value, dtype), lse=np.float32([[lse, lse]]))


@given(splits())
def test_a_part_holds_its_keys_in_order(case):
    split, owners = case
    for part in range(split.parts):
        held = owners == part
        counts = held.cumsum(axis=1)
        local = np.where(held, counts - 1, -1)
        assert (split.part_lens(part, POSITIONS + 1) == counts).all()
        assert (split.to_part(part, POSITIONS) == local).all()
        assert (split.to_context(part, local) == np.where(held, POSITIONS, -1)).all()
        assert split.part_lens(part, [0, -1, -9, 0]).tolist() == [0] * ROWS
        assert split.to_part(part, [-1] * ROWS).tolist() == [-1] * ROWS


@settings(max_examples=200)
@given(splits(), RANDOM, st.integers(1, WIDTH + 5))
def test_merged_top_k_is_that_of_the_whole(case, random, k):
    split, owners = case
    scores = random.choice(random.choice(SCORES, 5), (ROWS, WIDTH))
    seen = random.integers(0, WIDTH + 1, (ROWS, 1)) > POSITIONS
    parts = (top_k(scores, seen & (owners == part), k) for part in range(split.parts))
    merged, whole = merge_top_k(parts, split), top_k(scores, seen, k)
    np.testing.assert_array_equal(merged.indices, whole.indices, strict=True)
    assert merged.scores.tobytes() == whole.scores.tobytes()
    assert merged.nan_count == whole.nan_count


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@given(splits(), RANDOM, st.sampled_from([0, 1000, -1000]), st.booleans())
def test_merged_attention_is_that_of_the_whole(dtype, case, random, level, has_sinks):
    split, owners = case
    scores = level + 3 * random.standard_normal((ROWS, HEADS, WIDTH))
    values = random.standard_normal((WIDTH, 64))
    sinks = level + random.standard_normal(HEADS, np.float32) if has_sinks else None
    seen = np.array([[0], [1], [17], [WIDTH]]) > POSITIONS
    parts = [attention(scores, values, seen & (owners == n), dtype) for n in range(split.parts)]
    merged = merge_attention(parts, split, sinks=sinks)
    whole = attention(scores, values, seen, np.float64, sinks)
    assert (merged.output.dtype, merged.lse.dtype) == (dtype, np.float32)
    assert_attention(merged.output, whole.output)
    np.testing.assert_allclose(merged.lse, whole.lse, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("lse", "sink", "output", "total"),
    [
        (np.log(64), np.log(128), 3, np.log(256)),
        (0, 200, 0, 200),
        (0, -np.inf, 6, np.log(2)),
        (3e38, 0, 6, 3e38),
        (-3e38, -np.inf, 6, -3e38),
        (np.nan, 0, np.nan, np.nan),
    ],
)
def test_extreme_weights(lse, sink, output, total):
    parts = [constant_attention(4, lse), constant_attention(8, lse)]
    merged = merge_attention(parts, HALVES, sinks=torch.full((2,), sink))
    np.testing.assert_allclose(merged.output, output, rtol=1e-6)
    np.testing.assert_allclose(merged.lse, total, rtol=1e-6)


CHOSEN = MergedTopK(indices=np.int32([[0, 1]]), scores=np.float32([[1, 2]]), nan_count=0)
ATTENDED = constant_attention(1, 0)


@pytest.mark.parametrize("split", [HALVES, ContextSplit(np.zeros((0, 2), int))])
def test_an_empty_batch_merges(split):
    chosen = replace(CHOSEN, indices=CHOSEN.indices[:0], scores=CHOSEN.scores[:0])
    attended = MergedAttention(output=ATTENDED.output[:0], lse=ATTENDED.lse[:0])
    assert merge_top_k([chosen] * 2, split).indices.shape == (0, 2)
    assert merge_attention([attended] * 2, split, sinks=[0.0, 0.0]).output.shape == (0, 2, 4)


@pytest.mark.parametrize(("merge", "good"), [(merge_top_k, CHOSEN), (merge_attention, ATTENDED)])
def test_a_merge_needs_every_part(merge, good):
    for count in (0, 1, 3):
        with pytest.raises(InvalidArgument, match=f"results has length {count}; it must be 2"):
            merge([good] * count, HALVES)
    with pytest.raises(InvalidArgument, match=r"results\[1\] is of type NoneType"):
        merge([good, None], HALVES)
    with pytest.raises(InvalidArgument, match="it must be a list"):
        merge(good, HALVES)
    with pytest.raises(InvalidArgument, match="split is 2"):
        merge([good, good], 2)
    lost = Unavailable("gone")
    with pytest.raises(InvalidArgument, match="Unavailable") as refusal:
        merge([good, lost], HALVES)
    assert refusal.value.__cause__ is lost


@pytest.mark.parametrize(
    ("merge", "results", "message"),
    [
        (merge_top_k, [CHOSEN, ATTENDED], "it must be SelectResult"),
        (merge_top_k, [replace(CHOSEN, scores=None), CHOSEN], "return_scores=True"),
        (merge_top_k, [CHOSEN, replace(CHOSEN, scores=np.float32([[1]]))], r"be float32 \[1, 2\]"),
        (merge_top_k, [replace(CHOSEN, indices=np.int32([[0, 2]])), CHOSEN], "no position 2"),
        (merge_attention, [ATTENDED, replace(ATTENDED, lse=None)], "return_lse=True"),
        (merge_attention, [ATTENDED, constant_attention(1, 0, np.float16)], "output is float16"),
        (merge_attention, [ATTENDED, replace(ATTENDED, output=ATTENDED.output[:0])], r"\[0, 2, 4"),
    ],
)
def test_parts_that_do_not_fit_are_refused(merge, results, message):
    with pytest.raises(InvalidArgument, match=message):
        merge(results, HALVES)


BAD_CALLS = {
    r"starts has shape \[0\]": lambda: ContextSplit([]),
    r"starts has shape \[\]": lambda: ContextSplit(3),
    "starts is not an array": lambda: ContextSplit([[0], [0, 1]]),
    "dtype of starts": lambda: ContextSplit([0, 1.5]),
    r"starts holds \[1, 2\]": lambda: ContextSplit([1, 2]),
    r"starts holds \[0, 5, 4\]": lambda: ContextSplit([[0, 1, 2], [0, 5, 4]]),
    "not pass 4": lambda: ContextSplit([0, 5], period=4),
    "period is 0": lambda: ContextSplit([0], period=0),
    "parts is 0": lambda: ContextSplit.round_robin(parts=0, block_size=64),
    "block_size is True": lambda: ContextSplit.round_robin(parts=2, block_size=True),
    "part is 2": lambda: HALVES.part_lens(2, [5]),
    "part is -1": lambda: HALVES.to_part(-1, [5]),
    "the limit is 2147483647": lambda: HALVES.to_part(0, np.uint64([2**64 - 1])),
    "part 1 has no position": lambda: HALVES.to_context(1, [2**31 - 1]),
    "part 0 has no position 0": lambda: ContextSplit([0, 0]).to_context(0, [0]),
    "each of the 2 sequences": lambda: ContextSplit([[0], [0]]).part_lens(0, [1, 2, 3]),
    r"sinks has shape \[1\]": lambda: merge_attention([ATTENDED] * 2, HALVES, sinks=[0.0]),
    r"sinks\[1\] is nan": lambda: merge_attention([ATTENDED] * 2, HALVES, sinks=[0, np.nan]),
    r"sinks\[0\] is inf": lambda: merge_attention([ATTENDED] * 2, HALVES, sinks=[np.inf, 0]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named(message):
    with pytest.raises(InvalidArgument, match=message):
        BAD_CALLS[message]()
