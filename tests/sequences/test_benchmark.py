"""The benchmark's contenders do the same work. Their times are not tested."""

import numpy as np

from benchmarks.sequences import BLOCK_SIZE, measure, with_lists, with_sequences
from tests.sequences.support import kv_cache


def test_sequences_and_lists_make_the_same_batch_but_for_their_block_ids(client):
    cache, lengths = kv_cache(client, block_size=BLOCK_SIZE), [63, 130]
    ours, theirs = with_sequences(cache, lengths), with_lists(cache, lengths)
    for _ in range(3):
        batch, (tables, lens, slots) = ours(), theirs()
        np.testing.assert_equal(batch["block_tables"] >= 0, tables >= 0)
        np.testing.assert_equal(batch["context_lens"], lens)
        np.testing.assert_equal(batch["slots"] % BLOCK_SIZE, slots % BLOCK_SIZE)


def test_a_line_fills_every_column_and_frees_its_cache(client):
    line = measure(client, batch=3, longest=200, steps=65, runs=1)
    assert sum(cell > 0 for cell in line.values()) == 7
    assert client.list_caches() == []
