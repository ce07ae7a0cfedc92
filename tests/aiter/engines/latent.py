"""Random batches over a latent cache, and their results."""

import torch

from mqa_kernels import (
    LatentCache,
    LatentLayout,
    LatentScoring,
    aiter,
    reference_latent,
    write_latent,
)
from tests.aiter.engines.case import Case
from tests.aiter.support import untouched
from tests.support import FORMATS, assert_attention, live_slots, poisoned_blocks

BF16 = torch.bfloat16
SCALE = 0.0625
MAX_KEYS = 40
WORK = (
    "work_meta_data", "work_indptr", "work_info_set",
    "reduce_indptr", "reduce_final_map", "reduce_partial_map",
)  # fmt: skip


def prefix_sums(counts):
    return torch.nn.functional.pad(torch.as_tensor(counts).cumsum(0), (1, 0)).int()


def end_to_end(lists, size):
    """In a buffer whose unused entries are far out of range."""
    entries = torch.cat(lists).int()
    return torch.nn.functional.pad(entries, (0, size - len(entries)), value=2**30)


class Pool:
    """Random keys in `slots`, and NaN in all others."""

    def __init__(self, format, block_size, num_blocks, slots):
        layout = LatentLayout(format=format, block_size=block_size)
        token = layout.token
        self.blocks = poisoned_blocks(layout, num_blocks, FORMATS.get(token.dtype), "cpu")
        self.cache = LatentCache.from_blocks(layout, self.blocks)
        write_latent(self.cache, torch.randn(len(slots), layout.head_dim), slots, backend="torch")
        self.dtype = torch.uint8 if token.group else token.dtype
        self.size, self.used = block_size, layout.data_bytes + layout.scale_bytes

    def declared(self, blocks):
        """`[num_blocks, block_size, 1, width]`, without a block's padding."""
        return blocks[:, : self.used].view(self.dtype).unflatten(1, (self.size, 1, -1))

    def keys(self, slots):
        return self.cache.gather(slots[slots >= 0].long())


class Queries:
    def __init__(self, rows, heads, head_dim, dtype):
        self.q = torch.randn(rows, heads, head_dim).to(dtype)
        self.out = untouched(rows, heads, 512, dtype=BF16)

    def attention(self, keys, **scoring):
        """`keys` are those of the first rows. Any further rows have none."""
        keys = [*keys, *[self.q[:0, 0].float()] * (len(self.q) - len(keys))]
        return reference_latent(self.q, keys, LatentScoring(**{"softmax_scale": SCALE} | scoring))

    def flash_lse(self, keys, **scoring):
        lse = self.attention(keys, **scoring).lse
        return lse.masked_fill(lse.isneginf(), torch.inf)

    def case(self, call, *expected, **tensors):
        own = {name: x for name, x in vars(self).items() if isinstance(x, torch.Tensor)}
        return Case(call, own | tensors, [*expected], close)


def close(actual, expected, _):
    if actual.shape[-1] == 512:
        assert_attention(actual.flatten(0, -2), expected.flatten(0, -2))
    else:
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)


class Dense(Queries):
    """Sequences with so many rows, in any order. The last has no keys, as a graph's padding."""

    def __init__(self, queries, format="bfloat16", block_size=1, q_dtype=BF16, heads=16, spare=0):
        self.counts = torch.tensor(queries)[torch.randperm(len(queries))]
        self.lens = (self.counts + torch.randint(MAX_KEYS - max(queries), (len(queries),))).int()
        self.lens[-1] = 0
        super().__init__(sum(queries) + spare, heads, 576, q_dtype)
        columns = -(-MAX_KEYS // block_size)
        self.tables = torch.randperm(len(queries) * columns).view(-1, columns).int()
        slots = live_slots(self.tables, self.lens, block_size)
        self.pool = Pool(format, block_size, self.tables.numel(), slots)
        self.slots, self.blocks = slots.split(self.lens.tolist()), self.pool.blocks

        pages = -(-self.lens // block_size)
        self.qo_indptr, self.kv_indptr = prefix_sums(self.counts), prefix_sums(pages)
        lists = [table[:count] for table, count in zip(self.tables, pages, strict=True)]
        self.kv_indices = end_to_end(lists, self.tables.numel())
        self.last = (self.lens - 1) % block_size + 1
        self.scales = torch.rand(2, 1) + 0.5

    def keys(self, causal=True):
        return [
            self.pool.keys(slots[: max(0, len(slots) - later * causal)])
            for slots, count in zip(self.slots, self.counts, strict=True)
            for later in reversed(range(count))
        ]

    def shard_keys(self, totals, world_size, rank):
        """Those that each row sees, if these sequences are one rank's share of longer ones."""
        return [
            self.pool.keys(slots[torch.arange(len(slots)) * world_size + rank < total - later])
            for slots, count, total in zip(self.slots, self.counts, totals, strict=True)
            for later in reversed(range(count))
        ]

    @property
    def descales(self):
        """A layer has both scales whatever its types, and only FP8 needs them."""
        is_fp8 = self.q.itemsize == 1, self.pool.dtype.itemsize == 1
        pairs = zip(("q_descale", "kv_descale"), self.scales, is_fp8, strict=True)
        return {name: scale for name, scale, applies in pairs if applies}

    def packed(self, t):
        """The first seven arguments of `mla_decode_fwd`."""
        lists = t.qo_indptr, t.kv_indptr, t.kv_indices, t.last
        return t.q, self.pool.declared(t.blocks), t.out, *lists


def scheduled(t, max_seqlen_q, **options):
    """The work and reduce arguments of `mla_decode_fwd`, made as engines make them."""
    heads, dtype = t.q.shape[1], t.q.dtype
    info = aiter.get_mla_metadata_info_v1(len(t.last), max_seqlen_q, heads, dtype, dtype, False)
    work = [t.q.new_empty(shape, dtype=kind) for shape, kind in info]
    aiter.get_mla_metadata_v1(
        t.qo_indptr, t.kv_indptr, t.last, heads, 1, True, work[0], work[2], work[1], *work[3:],
        max_seqlen_qo=max_seqlen_q, uni_seqlen_qo=max_seqlen_q, dtype_q=dtype, **options,
    )  # fmt: skip
    return dict(zip(WORK, work, strict=True))


class Lists:
    """Up to `k` slots for each row. The last row has none, as a graph's padding."""

    def __init__(self, format, block_size=1, rows=4, k=24, holes=False):
        num_blocks = -(-2 * k // block_size) + 1
        live = torch.randperm(num_blocks * block_size)[: 2 * k]
        self.pool = Pool(format, block_size, num_blocks, live)
        self.lengths = torch.randint(1, k + 1, (rows,)).int()
        self.lengths[-1] = 0
        self.indices = live[torch.rand(rows, 2 * k).argsort()[:, :k]].int()
        self.indices[holes & (torch.rand(rows, k) < 0.2)] = -1
        self.lists = [own[:n] for own, n in zip(self.indices, self.lengths, strict=True)]

    def tensors(self, prefix=""):
        """The lists in each form that engines use. `indices` holds more than `lengths` count."""
        is_unused = torch.arange(self.indices.shape[1]) >= self.lengths[:, None]
        forms = {
            "blocks": self.pool.blocks,
            "indices": self.indices,
            "lengths": self.lengths,
            "padded": self.indices.masked_fill(is_unused, -1),
            "indptr": prefix_sums(self.lengths),
            "entries": end_to_end(self.lists, self.indices.numel()),
        }
        return {prefix + name: tensor for name, tensor in forms.items()}


class Sparse(Queries):
    """Rows that attend to one `Lists`, or two. The second's tensors are named `extra_`."""

    def __init__(self, *sources, q_dtype=BF16, heads=16):
        first = sources[0]
        super().__init__(len(first.lists), heads, first.pool.cache.layout.head_dim, q_dtype)
        self.sinks, self.scales = torch.randn(heads) + 2, torch.rand(2, 1) + 0.5
        for source, prefix in zip(sources, ("", "extra_"), strict=False):
            vars(self).update(source.tensors(prefix))
        self.declared, self.extra_declared = first.pool.declared, sources[-1].pool.declared
        self.keys = [
            torch.cat([source.pool.keys(source.lists[row]) for source in sources])
            for row in range(len(self.q))
        ]

    def output(self, **scoring):
        return self.attention(self.keys, **scoring).output

    def peaks(self):
        scores = (q.double() @ keys.double().T for q, keys in zip(self.q, self.keys, strict=True))
        padded = (torch.nn.functional.pad(x, (0, 1), value=-torch.inf) for x in scores)
        return torch.stack([x.amax(1) for x in padded]) * SCALE
