"""Random batches over an indexer's keys, and their results by plain arithmetic."""

import torch

from mqa_kernels.formats.floats import E2M1
from mqa_kernels.formats.index_layout import dequantize
from tests.aiter.engines.case import UNDEFINED, Case, close_logits, exact
from tests.aiter.support import untouched
from tests.support import FN

HEADS = 64
WIDTH = 128
K = 8


def pack(codes, scale_bytes, shuffled=False, last_dim=None):
    """Blocks `[num_blocks, block_size, last_dim]`: all their codes, then all their scales."""
    blocks, size, key_bytes = codes.shape
    if shuffled:
        codes = codes.view(blocks, -1, 16, key_bytes // 16, 16).transpose(2, 3)
    spare = codes.new_zeros(blocks, size * ((last_dim or key_bytes + 4) - key_bytes - 4))
    return torch.cat([codes.flatten(1), scale_bytes.flatten(1), spare], 1).view(blocks, size, -1)


def shuffled_scales(scales):
    """AITER's arrangement of `[..., heads, 4]`, with NaN as padding."""
    padded = torch.nn.functional.pad(scales, (0, 0, 0, -scales.shape[-2] % 64), value=255)
    return padded.unflatten(-2, (-1, 16)).transpose(-1, -3).unsqueeze(-4)


def _vectors(shape, fp4):
    """Codes, four bytes of scales for each vector, and what they stand for."""
    if fp4:
        codes = torch.randint(256, (*shape, 64), dtype=torch.uint8)
        scales = torch.randint(125, 129, (*shape, 4), dtype=torch.uint8)
        return codes, scales, dequantize(E2M1, codes, scales)
    codes, scales = torch.randn(*shape, 128).to(FN), torch.rand(*shape, 1) + 0.5
    return codes.view(torch.uint8), scales.view(torch.uint8), codes.double() * scales


class Batch:
    """Two sequences and one of padding, each with `next_n` causal rows."""

    def __init__(self, next_n=1, block_size=64, fp4=False, padding_length=0, heads=HEADS):
        columns = -(-WIDTH // block_size)
        tables = 1 + torch.randperm(2 * columns).view(2, -1)
        self.tables = torch.cat([tables, 0 * tables[:1]]).int()
        self.lens = torch.tensor([*torch.randint(next_n, WIDTH + 1, (2,)), padding_length]).int()
        self.ends = (self.lens[:, None] + torch.arange(1 - next_n, 1)).clamp(min=0).int()
        self.sequences = torch.arange(3).repeat_interleave(next_n).int()
        self.starts = 0 * self.sequences
        self.codes, self.scales, self._keys = _vectors((2 * columns + 1, block_size), fp4)
        self.q, self.q_scales, self._queries = _vectors((3, next_n, heads), fp4)
        if not fp4:
            self.q = self.q.view(FN)
            self._queries = self.q.double()
        self.weights = torch.randn(3 * next_n, heads)
        self.out = untouched(3 * next_n, WIDTH)

    def cache(self, shuffled=False, last_dim=None):
        return pack(self.codes, self.scales, shuffled, last_dim)[:, :, None]

    def fp4_for_aiter(self):
        """Also rounds the weights to bfloat16, as these functions' callers have them."""
        self.weights = self.weights.bfloat16()
        return {
            "q_scales": shuffled_scales(self.q_scales).contiguous(),
            "codes": self.codes.view(-1, 1, 64, 4, 16).transpose(2, 3).contiguous(),
            "scales": self.scales.view(-1, 4, 16, 4).transpose(1, 3).reshape(-1, 1, 4, 64),
        }

    def with_starts(self):
        self.starts = (torch.rand(len(self.starts)) * self.ends.flatten()).int()
        return self

    def terms(self, outside=UNDEFINED):
        """Each head's share of the logits, `[heads, rows, WIDTH]`."""
        keys = self._keys[self.tables[self.sequences]].flatten(1, 2)[:, :WIDTH]
        terms = (self._queries.flatten(0, 1) @ keys.mT).relu() * self.weights[..., None]
        inside = _inside(self.starts, self.ends.flatten(), WIDTH)
        return terms.transpose(0, 1).where(inside, outside)

    def logits(self, outside=UNDEFINED):
        logits = self.terms().sum(0)
        return logits.where(~logits.isnan(), outside)

    def case(self, call, *expected, **tensors):
        own = {name: x for name, x in vars(self).items() if not name.startswith("_")}
        return Case(call, own | tensors, [*expected], close_logits)


class Ragged:
    """Six rows over keys laid end to end. As in an engine, each tensor is a slice of rows."""

    LONGEST = 70

    def __init__(self, fp4=False, keys=150):
        """A multiple of 64 keys is read in place."""
        self.k, self.k_scales, self._keys = _vectors((1 + keys,), fp4)
        self.q, self.q_scales, self._queries = _vectors((7, HEADS), fp4)
        if fp4:
            self.q, self.k = self.q.view(torch.int8), self.k.view(torch.int8)
            self.q_scales = self.q_scales.view(torch.int32)[..., 0]
            self.k_scales = self.k_scales.view(torch.int32)
        else:
            self.q, self.k = self.q.view(FN), self.k.view(FN)
            self._queries, self.k_scales = self.q.double(), self.k_scales.view(torch.float32)
        self.weights = torch.randn(7, HEADS)
        self.starts = torch.randint(keys - self.LONGEST, (7,)).int()
        self.ends = self.starts + torch.randint(self.LONGEST + 1, (7,)).int()

    def logits(self, outside=UNDEFINED):
        terms = (self._queries @ self._keys[1:].T).relu() * self.weights[..., None]
        return terms.sum(1).where(_inside(self.starts, self.ends, terms.shape[2]), outside)[1:]

    def compressed(self):
        return self.logits().gather(1, self.starts[1:, None] + torch.arange(self.LONGEST))

    def case(self, call, expected):
        """`call` gets q, its scales, k, its scales `[keys, 1]`, the weights, starts and ends."""
        names = ("q", "q_scales", "k", "k_scales", "weights", "starts", "ends")

        def sliced(t):
            return call(*[getattr(t, name)[1:] for name in names])

        return Case(sliced, {name: getattr(self, name) for name in names}, [expected], close_logits)


def _inside(starts, ends, width):
    return (torch.arange(width) >= starts[:, None]) & (torch.arange(width) < ends[:, None])


def top_k_case(call, batch, padding=None, **tensors):
    """Logits with garbage outside the rows, and a buffer of indices that is wider than K."""
    inside = _inside(batch.starts, batch.ends.flatten(), WIDTH)
    rows = len(inside)
    logits = torch.randperm(rows * WIDTH).view(rows, -1).float().where(inside, 1e9)
    buffer = untouched(rows + 1, 2 * K, dtype=torch.int32)
    indices, values = buffer.clone(), torch.full((rows, K), padding or 0.0)
    indices[1:, :K] = -1
    for row, columns in enumerate(torch.arange(WIDTH)[own] for own in inside):
        best = columns[logits[row, columns].argsort(descending=True)[:K]].sort().values
        indices[1 + row, : len(best)], values[row, : len(best)] = best, logits[row, best]
    own = {"logits": logits, "buffer": buffer, "values": untouched(rows, K)}
    own |= {"lens": batch.lens, "starts": batch.starts, "ends": batch.ends.flatten()}
    return Case(call, own | tensors, [indices] if padding is None else [indices, values])


def write_case(call, slots, pow2, block_size=64, shuffled=True, last_dim=132):
    """Eight keys, of which five are written. Any further slot ends up undefined."""
    k = torch.randn(8, 128).bfloat16()
    scales = k.float().abs().amax(1, keepdim=True) / 448
    scales = scales.log2().ceil().exp2() if pow2 else scales
    before, after = [], []
    for new in ((k.float() * (1 / scales)).to(FN).view(torch.uint8), scales.view(torch.uint8)):
        before.append(torch.randint(256, (2, block_size, new.shape[1]), dtype=torch.uint8))
        after.append(before[-1].double())
        after[-1].flatten(0, 1)[slots[:5]] = new[:5].double()
        after[-1].flatten(0, 1)[slots[5:][slots[5:] >= 0]] = UNDEFINED
    cache, expected = (pack(*parts, shuffled, last_dim) for parts in (before, after))
    return Case(call, {"k": k, "slots": slots, "cache": cache}, [expected])


def gather_case(call, batch, last_dim=132):
    """The buffers have room for more keys than the batch has."""
    offsets = torch.cat([0 * batch.lens[:1], batch.lens.cumsum(0)]).int()
    is_live = _inside(0 * batch.lens, batch.lens, WIDTH)
    buffers = {
        "dst_k": untouched(2 * WIDTH + 3, 128, dtype=torch.uint8),
        "dst_scale": untouched(2 * WIDTH + 3, 4, dtype=torch.uint8),
    }
    expected = [buffer.clone() for buffer in buffers.values()]
    for wanted, part in zip(expected, (batch.codes, batch.scales), strict=True):
        wanted[: offsets[-1]] = part[batch.tables].flatten(1, 2)[is_live]
    cache = batch.cache(True, last_dim)[:, :, 0]
    tensors = buffers | {"cache": cache, "tables": batch.tables, "offsets": offsets}
    return Case(call, tensors, expected, exact)
