"""The indexer's known faults. With `_probe`'s queries, a key's logit is one of its elements."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

import mqa_kernels as mqa
from mqa_kernels import Backend, Device, IndexCache, IndexLayout, Rows, mqa_logits, plan_logits
from mqa_kernels.conformance.compare import expect_equal
from mqa_kernels.conformance.family import Fault
from mqa_kernels.conformance.indexer.checks import logits_of
from mqa_kernels.conformance.indexer.variants import INDEX_CACHE, IndexerVariant, Queries
from mqa_kernels.conformance.samples import Rng, is_interpreted
from mqa_kernels.formats.floats import E4M3FN, FP8_BY_DTYPE
from mqa_kernels.formats.index_layout import FORMAT_BY_DTYPE

_HEADS = 64
_OUTSIDE = -torch.inf


def known_faults(fp8: torch.dtype, device: Device) -> Iterator[Fault]:
    index = IndexLayout(format=FORMAT_BY_DTYPE[fp8])
    yield Fault("logits: cache offset wraps", index, cache_offset_wraps)
    yield Fault("logits: output offset wraps", index, output_offset_wraps)
    for size in (64, 16):
        name = f"logits: table read per token, blocks of {size}"
        yield Fault(name, replace(index, block_size=size), table_read_per_token)
    for order in ("plain", "shuffled"):
        layout = replace(index, shuffled=order == "shuffled")
        yield Fault(f"logits: written {order}, read otherwise", layout, layouts_differ)
    yield Fault("logits: store runs past the row", index, store_runs_past_the_row)
    yield Fault("logits: empty batch", index, empty_batch)
    yield Fault("logits: bits follow the batch", index, bits_follow_the_batch)
    for dtype in FP8_BY_DTYPE:
        layout = IndexLayout(format=FORMAT_BY_DTYPE[dtype])
        yield Fault(f"logits: {layout.format} read as the other", layout, flavours_confused)

    yield Fault("top-k: padding row's length is negative", index, negative_length)
    yield Fault("top-k: radix bin overflows", index, radix_bin_overflows)
    yield Fault("top-k: ties follow thread order", index, ties_follow_thread_order)
    yield Fault("top-k: NaN becomes an index", index, nan_becomes_an_index)


def cache_offset_wraps(layout: IndexLayout, device: Device, backend: Backend) -> None:
    blocks = (254_201, 508_401)  # The first past 2 GiB, and past 4.
    shape = (blocks[-1] + 1, layout.block_bytes)
    pool = torch.empty(shape, dtype=torch.uint8, device=device.torch_device)
    cache = IndexCache.from_blocks(layout, pool)
    key = torch.zeros(1, layout.head_dim, dtype=torch.bfloat16, device=pool.device)
    key[0, 0] = 3
    for block in blocks:
        pool[block] = 0
        mqa.write_index_keys(cache, key, [block * layout.block_size], backend=backend)
        stored = layout.element.decode(cache.values[block, :1].cpu()) * cache.scales[block, 0].cpu()
        expect_equal(f"the key in block {block}", stored, 3)
        logits = logits_of(_probe(1), cache, Rows.decode([[block]], [1]), backend)
        expect_equal(f"the logit from block {block}", logits, 3)


def output_offset_wraps(layout: IndexLayout, device: Device, backend: Backend) -> None:
    cache, rows = _with_logits(layout, device, [0], [3]), Rows.decode([[0]] * 513, [1] * 513)
    q, weights, _ = _probe(513).to(device)
    out = torch.empty((513, 2**20), device=q.device)
    out[:, 0] = 0
    plan = plan_logits(cache, rows, heads=_HEADS, width=2**20, backend=backend)
    expect_equal("column 0", mqa_logits(q, weights, cache, plan, out=out, clean=False)[:, 0], 3)


def table_read_per_token(layout: IndexLayout, device: Device, backend: Backend) -> None:
    size, token = layout.block_size, torch.arange(65)
    table = torch.arange(64 // size * 2, -1, -2)
    slots = table[token // size] * size + token % size
    cache = _with_logits(layout, device, slots.tolist(), range(1, 66))
    for split_kv in (1, 2, 10, 1000):
        logits = logits_of(_probe(1), cache, Rows.decode(table[None], [65]), backend, split_kv)
        expect_equal(f"logits at SplitKV {split_kv}", logits, token + 1)


def layouts_differ(layout: IndexLayout, device: Device, backend: Backend) -> None:
    cache = IndexCache.zeros(layout, 1, device.torch_device)
    keys = torch.zeros(64, layout.head_dim, dtype=torch.bfloat16, device=device.torch_device)
    keys[17, 18] = 1
    mqa.write_index_keys(cache, keys, range(64), backend=backend)
    byte = 2322 if layout.shuffled else 2194
    expect_equal("bytes in use", cache.values[0] != 0, torch.arange(layout.value_bytes) == byte)
    logits = logits_of(_probe(1, element=18), cache, Rows.decode([[0]], [64]), backend)
    expect_equal("logits", logits, torch.arange(64) == 17)


def store_runs_past_the_row(layout: IndexLayout, device: Device, backend: Backend) -> None:
    cache = _with_logits(layout, device, range(128), [3] * 128)
    q, weights, _ = _probe(2).to(device)
    guarded = torch.full((400,), 7.0, device=q.device)
    rows = Rows.decode([[0, 1], [1, -5]], [65, 3])
    plan = plan_logits(cache, rows, heads=_HEADS, backend=backend)
    mqa_logits(q, weights, cache, plan, out=guarded[:130].view(2, 65))
    expect_equal("two rows and a guard", guarded, [3] * 68 + [_OUTSIDE] * 62 + [7] * 270)


def empty_batch(layout: IndexLayout, device: Device, backend: Backend) -> None:
    cache = _with_logits(layout, device, range(3), [1, 2, 3])
    for lens in ([0] * 32, [], [3, 0, 3]):
        rows = Rows.decode(torch.zeros(len(lens), 1, dtype=torch.int32), lens)
        q, weights, _ = _probe(len(lens)).to(device)
        plan = plan_logits(cache, rows, heads=_HEADS, width=3, backend=backend)
        right = torch.tensor([[1, 2, 3] if n else [_OUTSIDE] * 3 for n in lens]).view(-1, 3)
        expect_equal(f"logits of {len(lens)} rows", mqa_logits(q, weights, cache, plan), right)


def bits_follow_the_batch(layout: IndexLayout, device: Device, backend: Backend) -> None:
    variant, rng = IndexerVariant(layout=layout, heads=_HEADS), Rng()
    sample, queries = variant.sample([330], rng), variant.queries(12, rng)
    cache, rows = variant.place(sample.blocks, device), sample.rows([12])
    together = logits_of(queries, cache, rows, backend)
    for row in (1, 6, 11):
        (alone,) = logits_of(queries.of_rows([row]), cache, rows[[row]], backend)
        expect_equal(f"row {row} alone", alone, together[row, : len(alone)])


def flavours_confused(layout: IndexLayout, device: Device, backend: Backend) -> None:
    """Every finite byte is a key, and the query is the byte 0x38: 1 in fn, and 0.5 in fnuz."""
    codes = torch.arange(256, dtype=torch.uint8)
    values = layout.element.decode(codes)
    blocks = torch.zeros(4, layout.block_bytes, dtype=torch.uint8)
    keys = torch.nn.functional.pad(codes[:, None], (0, layout.head_dim - 1))
    IndexCache.from_blocks(layout, blocks).scatter(codes.long(), keys, torch.ones(256, 1))
    q, weights = torch.zeros(1, _HEADS, layout.head_dim, dtype=torch.uint8), torch.zeros(1, _HEADS)
    # relu(x) - relu(-x) is x.
    q[0, :2, 0], weights[0, :2] = torch.tensor([0x38, 0xB8]), torch.tensor([1, -1])
    queries = Queries(q.view(layout.element.dtype), weights, torch.ones(1, _HEADS))
    cache = IndexCache.from_blocks(layout, blocks.to(device.torch_device))
    (logits,) = logits_of(queries, cache, Rows.decode([range(4)], [256]), backend)
    expect_equal("0x38 squared", logits[0x38], 1.0 if layout.element == E4M3FN else 0.25)
    finite = values.isfinite()
    expect_equal("each byte", logits.where(finite, 0), (values * values[0x38]).where(finite, 0))


def negative_length(layout: IndexLayout, device: Device, backend: Backend) -> None:
    cache = _with_logits(layout, device, range(3), [1, 2, 3])
    q, weights, _ = _probe(4).to(device)
    rows = Rows.decode([[0], [0]], [3, 0], 4)
    plan = mqa.plan_select(cache, rows, heads=_HEADS, k=4, backend=backend)
    right = [[0, 1, -1, -1], [0, 1, 2, -1], [-1] * 4, [-1] * 4]
    expect_equal("indices", mqa.select(q, weights, cache, plan).indices, right)


def radix_bin_overflows(_: object, device: Device, backend: Backend) -> None:
    rising, order = 1 + torch.arange(16_385) * 2.0**-20, Rng().permutation(16_385)
    best, rows = torch.arange(14_337, 16_385), 1 if is_interpreted(device, backend) else 33
    chosen = _select(rising, [16_385] * rows, 2048, device, backend).indices
    expect_equal("indices", chosen, best)
    chosen = _select(rising[order], [16_385] * rows, 2048, device, backend).indices
    expect_equal("indices, permuted", chosen, order.argsort()[best].sort().values)
    chosen = _select(rising, [2047, 2048, 2049], 2048, device, backend).indices
    expect_equal("lengths near k", chosen, [[*range(2047), -1], [*range(2048)], [*range(1, 2049)]])


def ties_follow_thread_order(_: object, device: Device, backend: Backend) -> None:
    logits = torch.zeros(4096)
    logits[::2], logits[4000] = -0.0, 1
    for rows in (1, 5):
        chosen = _select(logits, [4096] * rows, 4, device, backend).indices
        expect_equal(f"indices of {rows} rows", chosen, [0, 1, 2, 4000])


def nan_becomes_an_index(_: object, device: Device, backend: Backend) -> None:
    nan = torch.nan
    selection = _select(torch.tensor([nan, 1, nan, -2, nan, nan]), [6], 4, device, backend)
    expect_equal("indices", selection.indices, [1, 3, -1, -1])
    expect_equal("NaN count", selection.nan_counts.sum(), 4)


def _probe(rows: int, element: int = 0) -> Queries:
    q, weights = torch.zeros(rows, _HEADS, 128, dtype=torch.bfloat16), torch.zeros(rows, _HEADS)
    q[:, 0, element] = weights[:, 0] = 1
    return Queries(q, weights)


def _with_logits(
    layout: IndexLayout, device: Device, slots: Sequence[int], logits: Sequence[float]
) -> IndexCache:
    """A cache whose keys are `[1, 0, 0, ...]`, with their logits for scales."""
    blocks = INDEX_CACHE.nan_blocks(layout, max(slots) // layout.block_size + 1)
    codes = layout.element.encode(torch.eye(1, layout.head_dim)).expand(len(slots), -1)
    scales = torch.tensor(logits, dtype=torch.float32)[:, None]
    IndexCache.from_blocks(layout, blocks).scatter(torch.tensor(slots), codes, scales)
    return IndexCache.from_blocks(layout, blocks.to(device.torch_device))


def _select(
    row: torch.Tensor, ends: Sequence[int], k: int, device: Device, backend: Backend
) -> mqa.Selection:
    """From a copy of `row` for each end."""
    logits = row.repeat(len(ends), 1).to(device.torch_device)
    return mqa.top_k(logits, [0] * len(ends), ends, k, backend=backend)
