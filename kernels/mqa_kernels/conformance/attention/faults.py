"""Attention's known faults. With a query of zeros, the output is the mean of visible values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import mqa_kernels as mqa
from mqa_kernels import Backend, Device, KVCache, KVLayout, Rows, write_kv
from mqa_kernels.conformance.attention.checks import attention_of
from mqa_kernels.conformance.attention.variants import KV_CACHE
from mqa_kernels.conformance.compare import expect_equal
from mqa_kernels.conformance.family import Fault
from mqa_kernels.formats.floats import FP8_BY_DTYPE

_HEADS = 8

# Logarithms and exponentials are good to the last bits of float32. In bfloat16 this is equality.
_expect = partial(expect_equal, rtol=1.3e-6, atol=1e-5)


def known_faults(fp8: torch.dtype, device: Device) -> Iterator[Fault]:
    kv = KVLayout(kv_heads=1, head_dim=64, block_size=16)
    for kernel in ("unified", "paged_decode"):
        for name, case in (
            ("stale NaN leaks", stale_nan_leaks),
            ("sink counted per split", sink_counted_per_split),
            ("empty batch", empty_batch),
        ):
            yield Fault(f"{kernel}: {name}", kv, partial(case, kernel=kernel))
    yield Fault("unified: decode planned from device rows", kv, decode_of_device_rows)
    # With smaller blocks, Gluon would not serve FP8 on gfx942 and gfx950, and go unchecked.
    fp8_kv = replace(kv, dtype=fp8, block_size=64 if device.lanes == 64 else 16)
    yield Fault("unified: cache offset wraps", fp8_kv, cache_offset_wraps)
    if device.arch != "cpu":
        yield Fault("unified: FP8 sums drift at length", fp8_kv, sums_drift)
    for dtype, flavour in FP8_BY_DTYPE.items():
        stored = replace(kv, dtype=dtype)
        yield Fault(f"write: {flavour.name} overflows", stored, write_overflows)


def stale_nan_leaks(layout: KVLayout, device: Device, backend: Backend, kernel: str) -> None:
    cache = _with_values(layout, device, [16, 34, 35], [2, 2, 4])
    mean = partial(_mean, cache, backend, kernel=kernel)
    _expect("one key", mean(Rows.decode([[1]], [1])).output, 2)
    _expect("a window of two", mean(Rows.decode([[-1, 2]], [20]), window=2).output, 3)


def sink_counted_per_split(layout: KVLayout, device: Device, backend: Backend, kernel: str) -> None:
    cache = _with_values(layout, device, range(1000), [6] * 1000)
    mean = partial(
        _mean, cache, backend, Rows.decode([range(63)], [1000]), window=128, kernel=kernel
    )
    for split_kv in (1, 2, 8, 64):
        for sink, value, log_total in ((math.log(128), 3, math.log(256)), (100.0, 0, 100.0)):
            output, lse = mean(sink, split_kv=split_kv)
            _expect(f"output at SplitKV {split_kv}", output, value)
            _expect(f"log-sum-exp at SplitKV {split_kv}", lse, log_total)


def empty_batch(layout: KVLayout, device: Device, backend: Backend, kernel: str) -> None:
    cache = _with_values(layout, device, [0], [5])
    for lens in ([0] * 32, [], [1, 0, 1]):
        rows = Rows.decode(torch.zeros(len(lens), 1, dtype=torch.int32), lens)
        output, lse = _mean(cache, backend, rows, kernel=kernel)
        _expect(f"output of {len(lens)} rows", output, 5 * torch.tensor(lens).view(-1, 1, 1))
        _expect(f"log-sum-exp of {len(lens)} rows", lse, torch.tensor(lens).view(-1, 1).log())


def decode_of_device_rows(layout: KVLayout, device: Device, backend: Backend) -> None:
    """Such a batch has a planning kernel of its own, which `Rows` never reach."""
    cache = _with_values(layout, device, range(1000), [2] * 500 + [6] * 500)
    where, lens = device.torch_device, torch.tensor([1000, 0, 17, 800], dtype=torch.int32)
    tables = torch.arange(cache.num_blocks, dtype=torch.int32).repeat(len(lens), 1)
    rows: Any = mqa.DeviceRows.decode(tables.to(where), lens.to(where))
    means = torch.tensor([4, 0, 2, 3.5]).view(-1, 1, 1)
    for split_kv in (None, 3):
        output, lse = _mean(cache, backend, rows, split_kv=split_kv)
        _expect(f"output at SplitKV {split_kv}", output, means)
        _expect(f"log-sum-exp at SplitKV {split_kv}", lse, lens.view(-1, 1).log())


def cache_offset_wraps(layout: KVLayout, device: Device, backend: Backend) -> None:
    blocks = [offset // layout.block_bytes + 1 for offset in (2**31, 2**32)]
    shape = (blocks[-1] + 1, layout.block_bytes)
    pool = torch.empty(shape, dtype=torch.uint8, device=device.torch_device)
    cache, threes = KVCache.from_blocks(layout, pool), _vectors(layout, [3] * 3).to(pool.device)
    for block in blocks:
        pool[block], first = 0, block * layout.block_size
        write_kv(cache, threes, threes, range(first, first + 3), backend=backend)
        stored = cache.values[block, : layout.head_dim].cpu().float()
        expect_equal(f"the value in block {block}", stored, 3)
        for count in (1, 3):  # Three rows take the prefill kernel.
            output, _ = _mean(cache, backend, Rows.decode([[block]], [count], count))
            _expect(f"the output of {count} rows from block {block}", output, 3)


def sums_drift(layout: KVLayout, device: Device, backend: Backend) -> None:
    cache = _with_values(layout, device, range(2**17), [1] * 2**16 + [2] * 2**16)
    rows = Rows.decode([range(cache.num_blocks)], [2**17])
    _expect("the mean of 131,072 values", _mean(cache, backend, rows, split_kv=1).output, 1.5)


def write_overflows(layout: KVLayout, device: Device, backend: Backend) -> None:
    cache = KVCache.zeros(layout, 1, device.torch_device)
    large = _vectors(layout, [1000]).to(device.torch_device)
    write_kv(cache, large, -large, [0], backend=backend)
    largest = torch.finfo(layout.dtype).max
    expect_equal("1000", cache.keys[0, : layout.head_dim].cpu().float(), largest)
    expect_equal("-1000", cache.values[0, : layout.head_dim].cpu().float(), -largest)


def _vectors(layout: KVLayout, values: Sequence[float]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.bfloat16).view(-1, 1, 1).repeat(1, 1, layout.head_dim)


def _with_values(
    layout: KVLayout, device: Device, slots: Sequence[int], values: Sequence[float]
) -> KVCache:
    """A pool full of NaN, but for these values."""
    blocks = KV_CACHE.nan_blocks(layout, max(slots) // layout.block_size + 1)
    vectors = _vectors(layout, values)
    write_kv(KVCache.from_blocks(layout, blocks), vectors, vectors, slots, backend="torch")
    return KVCache.from_blocks(layout, blocks.to(device.torch_device))


def _mean(
    cache: KVCache, backend: Backend, rows: Rows, sink: float = -math.inf, **options: Any
) -> mqa.Attention:
    """A sink of -inf has no effect. Always passing one saves compiling a kernel without sinks."""
    q = torch.zeros(len(rows), _HEADS, cache.layout.head_dim, dtype=cache.layout.dtype)
    scoring = mqa.Scoring(sinks=torch.full((_HEADS,), sink, device=cache.keys.device))
    return attention_of(q, cache, rows, scoring, backend, **options)
