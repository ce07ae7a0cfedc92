"""The keys of each row in sparse attention."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch

from mqa_kernels.checks import (
    check_planned_for,
    check_range,
    check_rising,
    check_same_device,
    check_tensor,
    check_type,
    host_indices,
)
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.latent import cache as caches
from mqa_kernels.latent.cache import LatentCache
from mqa_kernels.latent.plan import SparsePlan
from mqa_kernels.planning.columns import Row
from mqa_kernels.planning.device_rows import INDEX_DTYPES


@dataclass(frozen=True)
class KeyList:
    """Some keys of a cache for each row. -1 is skipped wherever it stands; a repeat counts twice.

    With a `plan`, an index is a position in the row's sequence, as `select` returns it. Without
    one, it is a slot. A kernel skips an index that is outside the row's range, or the cache.
    """

    cache: LatentCache
    indices: torch.Tensor | None = None
    """int32 or int64 `[rows, k]`, or `[entries]` with `offsets`. None for a plan's whole ranges."""
    _: KW_ONLY
    plan: SparsePlan | None = None
    lengths: torch.Tensor | None = None
    """`[rows]`, or one for every so many rows. Indices past a length may be anything."""
    offsets: torch.Tensor | None = None
    """`[rows + 1]`: row r has the entries from `offsets[r]` up to `offsets[r + 1]`."""
    skips_outside: bool = False
    """Otherwise an index out of range raises, where that costs nothing: see `check`."""

    def __post_init__(self) -> None:
        check_type("cache", self.cache, LatentCache)
        if self.plan is not None:
            check_type("plan", self.plan, SparsePlan)

    def check(self) -> None:
        """Waits for the device, and raises if an offset, or an index in use, is out of range."""
        if self.indices is None:
            return
        rows = len(self.indices) if self.offsets is None else max(0, len(self.offsets) - 1)
        check_shapes(self, rows)
        indices = host_indices("indices", self.indices)
        if self.offsets is not None:
            offsets = host_indices("offsets", self.offsets)
            check_range("offsets", offsets, 0, len(indices))
            check_rising("offsets", offsets)
        for row, (first, stop, low, high) in enumerate(zip(*bounds_of(self, rows), strict=True)):
            own = indices.ravel()[first:stop]
            if len(bad := np.flatnonzero((own != -1) & ((own < low) | (own >= high)))):
                where = [row, int(bad[0])] if self.offsets is None else [int(first + bad[0])]
                raise InvalidArgument(
                    f"indices{where} is {own[bad[0]]}; it must be -1"
                    + (f", or from {low} to {high - 1}" if low < high else ": the row has no keys")
                )


def check_shapes(keys: KeyList, rows: int) -> None:
    indices, plan, lengths, offsets = keys.indices, keys.plan, keys.lengths, keys.offsets
    device = keys.cache.data.device
    check_same_device(device, indices=indices, lengths=lengths, offsets=offsets)
    if plan is not None:
        check_planned_for(keys.cache, plan)
        check_same_device(device, plan=plan.buffer)
        if plan.num_rows != rows:
            raise InvalidArgument(f"there are {rows} rows; the plan is for {plan.num_rows}")
    if indices is None:
        if plan is None or lengths is not None or offsets is not None:
            raise InvalidArgument("indices is None; that needs a plan, and no lengths or offsets")
        return
    check_tensor("indices", indices, (rows, "k") if offsets is None else ("entries",), INDEX_DTYPES)
    if offsets is not None:
        check_tensor("offsets", offsets, (rows + 1,), INDEX_DTYPES)
    if lengths is not None:
        check_tensor("lengths", lengths, ("rows",), INDEX_DTYPES)
        if rows and (not len(lengths) or rows % len(lengths)):
            raise InvalidArgument(
                f"lengths has {len(lengths)} entries; that must divide the {rows} rows of q"
            )


def most_keys(keys: KeyList, *, evenly: bool = True) -> int:
    """For a row, as far as shapes tell. `evenly` takes rows with `offsets` to be equally long."""
    if keys.indices is None:
        assert keys.plan is not None
        batch = keys.plan.spec.batch
        return min(batch.window, batch.shape.max_keys)
    if keys.offsets is None:
        return keys.indices.shape[1]
    sharers = max(1, len(keys.offsets) - 1) if evenly else 1
    return -(-len(keys.indices) // sharers)


def bounds_of(keys: KeyList, rows: int) -> tuple[np.ndarray, ...]:
    """On the host: where each row's entries start and stop among all, and the range they need."""
    low, high = np.zeros(rows, np.int64), np.full(rows, keys.cache.num_slots)
    if keys.plan is not None:
        row: Row = next(keys.plan.work()).host_rows()
        low, high = row.start, row.end
    if keys.indices is None:
        return low, high, low, high
    if keys.offsets is None:
        offsets = np.arange(rows + 1) * keys.indices.shape[1]
    else:
        offsets = host_indices("offsets", keys.offsets).clip(0, len(keys.indices))
    first, counts = offsets[:-1], np.diff(offsets)
    if keys.lengths is not None and rows:
        lengths = host_indices("lengths", keys.lengths)
        counts = np.minimum(counts, lengths.repeat(rows // len(lengths)))
    return first, first + counts.clip(0), low, high


def operands(keys: KeyList | None) -> tuple[Any, ...]:
    """The list as an operator takes it."""
    if keys is None:
        return (None,) * 11
    plan = (None,) * 3 if keys.plan is None else keys.plan.operands
    lists = keys.indices, keys.lengths, keys.offsets, keys.skips_outside
    return *caches.operands(keys.cache), *plan, *lists


def from_operands(*given: Any) -> KeyList | None:
    cache, plan, (indices, lengths, offsets, skips_outside) = given[:4], given[4:7], given[7:]
    if cache[0] is None:
        return None
    return KeyList(
        caches.from_operands(*cache),
        indices,
        plan=None if plan[0] is None else SparsePlan.named(*plan),
        lengths=lengths,
        offsets=offsets,
        skips_outside=skips_outside,
    )
