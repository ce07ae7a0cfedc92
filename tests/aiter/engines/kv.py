"""Random batches over a KV cache, and their results."""

import torch

from mqa_kernels import KVCache, Rows, Scoring, reference_attention
from tests.aiter.engines.case import UNDEFINED, Case
from tests.aiter.support import UNTOUCHED, untouched
from tests.support import FN, assert_attention, live_slots

BF16 = torch.bfloat16
SOFTMAX_SCALE = 0.125
MAX_KEYS = 48


def powers_of_two(*shape):
    """As scales, they keep a dequantised cache exact in bfloat16."""
    return 2.0 ** torch.randint(-2, 2, shape)


def shuffled_keys(keys):
    return keys.unflatten(3, (-1, 16 // keys.itemsize)).permute(0, 2, 3, 1, 4).contiguous()


def shuffled_values(values):
    return values.unflatten(1, (-1, 16 // values.itemsize)).permute(0, 3, 1, 4, 2).contiguous()


def transposed_values(values):
    return values.permute(0, 2, 3, 1).contiguous()


class Batch:
    """Sequences with so many queries, in any order, then one of padding. Unused slots hold NaN.

    The padding has `padding_queries`, as many keys, and a table of zeros.
    """

    def __init__(
        self, queries, padding_queries=0, dtype=BF16, block_size=16, dims=(64, 64), kv_heads=2
    ):
        counts = torch.tensor(queries)[torch.randperm(len(queries))]
        lens = counts + torch.randint(MAX_KEYS - max(queries), counts.shape)
        padding = torch.tensor([padding_queries])
        counts, self.lens = torch.cat([counts, padding]), torch.cat([lens, padding]).int()
        self.offsets = torch.cat([0 * padding, counts.cumsum(0)]).int()
        columns = -(-MAX_KEYS // block_size)
        blocks = len(queries) * columns + 1
        tables = 1 + torch.randperm(blocks - 1).view(-1, columns)
        self.tables = torch.cat([tables, 0 * tables[:1]]).int()

        is_unused = torch.ones(blocks, block_size, 1, 1, dtype=torch.bool)
        is_unused.view(-1)[live_slots(self.tables, self.lens, block_size)] = False
        self.k, self.v = (
            torch.randn(blocks, block_size, kv_heads, dim).masked_fill(is_unused, torch.nan)
            for dim in dims
        )
        self.k, self.v = self.k.to(dtype), self.v.to(dtype)
        # Padding without queries still has rows in a graph's buffers.
        rows = int(self.offsets[-1]) + (0 if padding_queries else min(queries))
        self.q = torch.randn(rows, 4 * kv_heads, dims[0]).to(BF16)
        self.out = untouched(rows, 4 * kv_heads, dims[1], dtype=BF16)
        self.is_uniform = len(set(queries)) == 1

    def attention(self, window=None, k_scales=1, v_scales=1, **scoring):
        """In a uniform batch the padding's rows are 0. In any other they are left."""
        plain = (self.k.float() * k_scales).to(BF16), (self.v.float() * v_scales).to(BF16)
        rows = Rows.prefill(self.tables, self.lens, self.offsets, len(self.q))
        scoring = Scoring(softmax_scale=SOFTMAX_SCALE, **scoring)
        cache = KVCache.from_tensors(*plain)
        output = reference_attention(self.q, cache, rows, scoring, window=window).output
        output[self.offsets[-1] :] = 0 if self.is_uniform else UNTOUCHED
        return output

    def case(self, call, expected, **tensors):
        own = {name: x for name, x in vars(self).items() if isinstance(x, torch.Tensor)}
        return Case(call, own | tensors, [expected], _close_attention)


def _close_attention(actual, expected, result):
    # FP8 has three bits of mantissa.
    assert_attention(actual, expected, 2**-4 if result.dtype == FN else 5e-3)


class Tokens:
    """Eight tokens' fused QKV, for a cache of four blocks. The last three are padding."""

    def __init__(self, padding_slot=-1):
        self.qkv = torch.randn(8, 12 * 64).to(BF16)
        self.slots = torch.cat([1 + torch.randperm(63)[:5], torch.full((3,), padding_slot)])
        self.k, self.v = (x.float() for x in split_qkv(self.qkv)[1:])

    def stored(self, tokens):
        """An untouched plain cache after the write. Padding leaves its slot undefined."""
        cache = untouched(64, *tokens.shape[1:])
        cache[self.slots[:5]] = tokens[:5].float()
        cache[self.slots[5:][self.slots[5:] >= 0]] = UNDEFINED
        return cache.unflatten(0, (4, 16))

    def per_token(self, tokens):
        """The plain FP8 cache, and its scales `[num_blocks, block_size, kv_heads]`."""
        scales = tokens.abs().amax(2) / 448
        return self.stored(tokens * (1 / scales[..., None])).to(FN), self.stored(scales)

    def case(self, call, expected, **tensors):
        return Case(call, {"qkv": self.qkv, "slots": self.slots} | tensors, expected)


def split_qkv(qkv):
    """Column slices, as a fused projection leaves them."""
    return qkv.unflatten(1, (-1, 64)).split([8, 2, 2], dim=1)


def blank_like(cache):
    return untouched(*cache.shape, dtype=cache.dtype)
