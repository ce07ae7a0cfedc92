"""Latent attention's known faults. With a query of zeros, the output is the mean of its keys."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

import mqa_kernels as mqa
from mqa_kernels import Attention, Backend, Device, KeyList, LatentCache, LatentLayout, Rows
from mqa_kernels.conformance.compare import expect_equal
from mqa_kernels.conformance.family import Fault
from mqa_kernels.conformance.latent.checks import nans_for
from mqa_kernels.conformance.latent.variants import LATENT_CACHE
from mqa_kernels.formats.floats import FP8_BY_DTYPE

_HEADS = 16
_SCORING = mqa.LatentScoring(softmax_scale=1.0)

# Logarithms and exponentials are good to the last bits of float32. In bfloat16 this is equality.
_expect = partial(expect_equal, rtol=1.3e-6, atol=1e-5)


def known_faults(fp8: torch.dtype, device: Device) -> Iterator[Fault]:
    layout = LatentLayout()
    yield Fault("sparse: a first tile of padding", layout, first_tile_is_padding)
    yield Fault("sparse: -1 reads before the pool", layout, reads_before_the_pool)
    yield Fault("sparse: splits read stale scratch", layout, stale_scratch)
    yield Fault("latent: draft tokens see too much", layout, draft_tokens)
    yield Fault("latent: padding rows are left unwritten", layout, padding_rows)
    for own in (layout, replace(layout, format=FP8_BY_DTYPE[fp8].name)):  # type: ignore[arg-type]
        yield Fault(f"latent: {own.format} cache offset wraps", own, cache_offset_wraps)


def first_tile_is_padding(layout: LatentLayout, device: Device, backend: Backend) -> None:
    cache = _with_values(layout, device, [5, 9], [2, 4])
    for split_kv in (1, 2, 16):
        output, lse = _mean_of_slots(cache, backend, [-1] * 256 + [5, 9], split_kv)
        _expect(f"output at SplitKV {split_kv}", output, 3)
        _expect(f"log-sum-exp at SplitKV {split_kv}", lse, math.log(2))


def reads_before_the_pool(layout: LatentLayout, device: Device, backend: Backend) -> None:
    size = layout.block_size
    whole = _with_values(layout, device, [*range(size + 1), size + 5, size + 9], [math.inf, 2, 4])
    cache = LatentCache(layout, whole.data[1:])
    _expect("two keys around -1", _mean_of_slots(cache, backend, [5, -1, 9]).output, 3)
    output, lse = _mean_of_slots(cache, backend, [-1] * 3)
    _expect("the output of no key", output, 0)
    _expect("the log-sum-exp of no key", lse, -math.inf)


def stale_scratch(layout: LatentLayout, device: Device, backend: Backend) -> None:
    pool, count, runs = (1024, 256, 1) if device.arch == "cpu" else (65536, 2048, 20)
    slots = range(7, pool, pool // count)
    cache = _with_values(layout, device, slots, [1])
    for split_kv in (1, 8, 16, 32):
        for _ in range(runs):
            # Freed at once, and so the memory that the call is likely to get for its partials.
            torch.full((split_kv, _HEADS, 512), torch.nan, device=device.torch_device)
            output, _ = _mean_of_slots(cache, backend, slots, split_kv)
            _expect(f"the mean of ones at SplitKV {split_kv}", output, 1)


def draft_tokens(layout: LatentLayout, device: Device, backend: Backend) -> None:
    cache = _with_values(layout, device, range(68), range(68))
    for new in (2, 4, 5, 8):
        output, _ = _mean_of_rows(cache, backend, Rows.decode([[0, 1]], [68], new))
        _expect(f"{new} new tokens", output, (68 - new + torch.arange(new)).view(-1, 1, 1) / 2)


def padding_rows(layout: LatentLayout, device: Device, backend: Backend) -> None:
    cache, lens = _with_values(layout, device, [0], [5]), torch.tensor([1] * 3 + [0] * 5)
    output, _ = _mean_of_rows(cache, backend, Rows.decode([[0]] * 8, lens))
    _expect("three rows and five of padding", output, 5 * lens.view(-1, 1, 1))


def cache_offset_wraps(layout: LatentLayout, device: Device, backend: Backend) -> None:
    """At the first slots that start past 2 GiB and past 4 GiB."""
    size = layout.block_size
    slots = [offset // layout.token.data_bytes + 1 for offset in (2**31, 2**32)]
    shape = (slots[-1] // size + 1, layout.block_bytes)
    pool = torch.empty(shape, dtype=torch.uint8, device=device.torch_device)
    cache, three = LatentCache.from_blocks(layout, pool), _keys([3]).to(pool.device)
    for slot in slots:
        pool[slot // size] = 0
        mqa.write_latent(cache, three, [slot], backend=backend)
        expect_equal(f"slot {slot}", cache.gather(torch.tensor([slot], device=pool.device)), 3)
        _expect(f"listing slot {slot}", _mean_of_slots(cache, backend, [slot]).output, 3)
        rows = Rows.decode([[slot // size]], [slot % size + 1])
        _expect(f"a window on slot {slot}", _mean_of_rows(cache, backend, rows, 1).output, 3)


def _keys(values: Sequence[float]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.bfloat16)[:, None].repeat(1, 576)


def _with_values(
    layout: LatentLayout, device: Device, slots: Sequence[int], values: Sequence[float]
) -> LatentCache:
    """A pool full of NaN, but for these keys. The first value fills the slots that lack one."""
    blocks = LATENT_CACHE.nan_blocks(layout, max(slots) // layout.block_size + 1)
    keys = _keys([values[0]] * (len(slots) - len(values)) + list(values))
    mqa.write_latent(LatentCache.from_blocks(layout, blocks), keys, slots, backend="torch")
    return LatentCache.from_blocks(layout, blocks.to(device.torch_device))


def _mean_of_slots(
    cache: LatentCache, backend: Backend, slots: Sequence[int], split_kv: int | None = None
) -> Attention:
    q = cache.data.new_zeros((1, _HEADS, 576), dtype=torch.bfloat16)
    keys = KeyList(cache, torch.tensor([slots], dtype=torch.int32, device=q.device))
    out = nans_for(q, backend)
    return mqa.attend_sparse(q, keys, _SCORING, split_kv=split_kv, backend=backend, out=out)


def _mean_of_rows(
    cache: LatentCache, backend: Backend, rows: Rows, window: int | None = None
) -> Attention:
    q = cache.data.new_zeros((len(rows), _HEADS, 576), dtype=torch.bfloat16)
    plan = mqa.plan_latent(cache, rows, heads=_HEADS, window=window, backend=backend)
    return mqa.attend_latent(q, cache, plan, _SCORING, out=nans_for(q, backend))
