"""Offsets past 4 GiB, in the layouts whose loads on AMD differ from those of the self-test's.

A tile within one block takes buffer loads whose base moves, and one across blocks takes a pointer
for each lane.
"""

import pytest
import torch

import mqa_kernels as mqa


@pytest.mark.parametrize("order", ["shuffled", "plain"])
@pytest.mark.parametrize("block_size", [16, 64])
def test_attention_writes_and_reads_past_2_and_4_gib(target, order, block_size):
    layout = mqa.KVLayout(kv_heads=1, head_dim=64, block_size=block_size, order=order)
    blocks = [offset // layout.block_bytes + 1 for offset in (2**31, 2**32)]
    pool = torch.empty(blocks[-1] + 1, layout.block_bytes, dtype=torch.uint8)
    cache, slots = mqa.KVCache.from_blocks(layout, pool), torch.tensor(blocks) * block_size
    vectors = torch.randn(2, 1, 64).bfloat16()
    mqa.write_kv(cache, vectors, vectors, slots, backend=target.backend)
    assert all(torch.equal(stored.bfloat16(), vectors) for stored in cache.gather(slots))

    rows = mqa.Rows.decode([[block] for block in blocks], [1, 1])
    plan = mqa.plan_attention(cache, rows, heads=8, backend=target.backend)
    output = mqa.attend(torch.zeros(2, 8, 64).bfloat16(), cache, plan).output
    assert torch.equal(output, vectors.expand(2, 8, 64))
