import re

import numpy as np
import pytest
import torch

import mqa_kernels as mqa
from mqa_kernels import InvalidArgument, Rows

RAGGED, PADDED = [[2, 0], [1], []], [[2, 0], [1, -1], [-1, -1]]
CACHE = mqa.IndexCache.zeros(mqa.IndexLayout(), 3)
KV = mqa.KVCache.zeros(mqa.KVLayout(kv_heads=1, head_dim=64, block_size=64), 3)
BATCHES = {
    "decode": Rows.decode,
    "row ends": lambda tables, lens: Rows.decode(tables, [[end] for end in lens]),
    "prefill": lambda tables, lens: Rows.prefill(tables, lens, [0, 1, 2, 3]),
    "ranges": lambda tables, lens: Rows.ranges(tables, [0, 1, 2], [0, 0, 0], lens),
}
batches = pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)


@batches
@pytest.mark.parametrize("kind", [list, tuple, np.array, lambda x: torch.tensor(x, dtype=int)])
def test_tables_of_unequal_length_are_padded(batch, kind):
    rows = batch([kind(table) for table in RAGGED], [100, 64, 0])
    assert rows.block_tables.tolist() == PADDED
    cache = mqa.IndexCache.zeros(mqa.IndexLayout(), 3)
    mqa.write_index_keys(cache, torch.randn(192, 128), range(192))
    q, weights = torch.randn(3, 8, 128), torch.randn(3, 8)
    actual, expected = (
        mqa.mqa_logits(q, weights, cache, mqa.plan_logits(cache, each, heads=8))
        for each in (rows, batch(PADDED, [100, 64, 0]))
    )
    assert torch.equal(actual, expected)
    assert actual.isfinite().sum(1).tolist() == [100, 64, 0]


@batches
@pytest.mark.parametrize(
    "use",
    [
        lambda rows: mqa.plan_logits(CACHE, rows, heads=8),
        lambda rows: mqa.plan_select(CACHE, rows, heads=8, k=4),
        lambda rows: mqa.plan_attention(KV, rows, heads=8),
        lambda rows: mqa.reference_logits(torch.ones(3, 8, 128), torch.ones(3, 8), CACHE, rows),
        lambda rows: mqa.reference_attention(torch.ones(3, 8, 64), KV, rows),
    ],
)
def test_a_row_that_reaches_into_the_padding_is_refused(batch, use):
    with pytest.raises(InvalidArgument, match=re.escape("block_tables[1, 1] is -1")):
        use(batch(RAGGED, [100, 65, 0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Rows.decode([[0], [1]], [[1, 2], [1]]), "context_lens is ragged"),
        (lambda: Rows.decode([[0], 1], [1, 1]), "block_tables is ragged"),
        (lambda: Rows.decode([[0], [[1], [2]]], [1, 1]), "block_tables[1] has shape [2, 1]"),
        (lambda: Rows.decode([[0], [1, 2.5]], [1, 1]), "the dtype of block_tables[1] is float64"),
        (lambda: Rows.prefill([[0]], [1], [0, [1]]), "cu_seqlens_q is ragged"),
        (lambda: Rows.ranges([[0]], [0, 0], [0, 0], [1, [2]]), "row_ends is ragged"),
        (lambda: mqa.Slots([0, [1, 2]], 64, CACHE.device), "slots is ragged"),
    ],
)
def test_other_ragged_input_is_refused_by_name(call, message):
    with pytest.raises(InvalidArgument, match=re.escape(message)):
        call()
