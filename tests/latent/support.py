"""Running latent attention on a target, and judging it by the reference."""

import numpy as np
import torch

from mqa_kernels import LatentScoring, Rows, reference_latent
from tests.support import assert_attention, random_latent_cache

SCORING = LatentScoring(softmax_scale=0.1)


def out_for(target, q):
    """NaN, so that a row left unwritten shows. The interpreter truncates to bfloat16."""
    dtype = torch.float32 if target.interpreted or q.dtype == torch.float32 else torch.bfloat16
    return torch.full((*q.shape[:2], 512), torch.nan, dtype=dtype, device=target.device)


def random_queries(target, rows, heads, layout, dtype=None):
    """The kernels round queries to 16 bits. These lose nothing by it."""
    dtype = dtype or (torch.float16 if "float16" in layout.format[:7] else torch.bfloat16)
    return torch.randn(rows, heads, layout.head_dim).bfloat16().to(dtype).to(target.device)


def random_batch(target, layout, batch):
    """`batch` has a (new tokens, length) for each sequence."""
    counts, lens = zip(*batch, strict=True)
    cache, tables = random_latent_cache(layout, lens, target.device)
    return cache, Rows.prefill(tables, lens, np.cumsum([0, *counts]))


def slots_of(cache, rows):
    """For each row, the slot of each of its keys."""
    size, device = cache.layout.block_size, cache.data.device
    return [torch.from_numpy(rows.slots(row, size)).to(device) for row in range(len(rows))]


def assert_matches(result, q, keys, scoring=SCORING):
    expected = reference_latent(q, keys, scoring)
    assert_attention(result.output.flatten(0, 1), expected.output.flatten(0, 1))
    torch.testing.assert_close(result.lse.double(), expected.lse, rtol=1e-5, atol=1e-4)
