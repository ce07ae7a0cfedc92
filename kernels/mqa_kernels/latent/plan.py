"""Planning latent attention, once for all layers."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from mqa_kernels.backends import choose_backend
from mqa_kernels.checks import check_int, check_range, check_type
from mqa_kernels.device import Backend, Device
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.latent_layout import VALUE_DIM, LatentLayout
from mqa_kernels.latent.cache import LatentCache
from mqa_kernels.latent.settings import LatentSettings, LatentTile, latent_settings
from mqa_kernels.planning import chunks
from mqa_kernels.planning.batch import Batch, BatchShape
from mqa_kernels.planning.causal import causal_divisions, softmax_division
from mqa_kernels.planning.columns import Counts, Row
from mqa_kernels.planning.device_rows import DeviceRows
from mqa_kernels.planning.plan import Plan, Spec
from mqa_kernels.planning.rows import MAX_CONTEXT, Rows
from mqa_kernels.planning.schedule import MAX_WORK_ITEMS, Schedule, check_softmax_split

MAX_HEADS = 128


@dataclass(frozen=True, kw_only=True)
class LatentSpec(Spec):
    """It has a narrow and a wide division, as unified attention has."""

    layout: LatentLayout
    settings: tuple[LatentTile, ...]

    @property
    def pair_flops(self) -> int:
        return pair_flops(self.heads, self.layout)

    @property
    def chunk_flops(self) -> int:
        return chunks.ATTENTION_CHUNK_FLOPS

    @property
    def scratch_bytes(self) -> int:
        return self._partials * self.heads * (VALUE_DIM + 1) * 4

    def holds(self, rows: Rows) -> bool:
        return not rows.starts.any()

    @property
    def _partials(self) -> int:
        return sum(counts.partials for counts in self.counts)


@dataclass(frozen=True, kw_only=True)
class SparseSpec(LatentSpec):
    """It has one division and no items: every row is split alike, and nothing is shared."""

    k: int

    def may_be_long(self, division: object) -> bool:
        return False  # It is cut by rows, and not by items.

    def holds(self, rows: Rows) -> bool:
        return True

    @property
    def _partials(self) -> int:
        return self.batch.shape.rows * self.split_kv * (self.split_kv > 1)


class SparseLaunch(NamedTuple):
    device: Device
    backend: Backend
    backend_is_default: bool
    settings: LatentTile
    splits: int
    keys_per_row: int
    """As far as shapes tell."""


class LatentPlan(Plan[LatentSpec]):
    pass


class SparsePlan(Plan[SparseSpec]):
    @property
    def row_ends(self) -> torch.Tensor:
        """A view `[rows]`. As a `KeyList`'s lengths, it skips the padding that `select` leaves."""
        return Row(*self.spec.batch.arrays(self.buffer).rows.T).end  # type: ignore[no-any-return]

    @property
    def is_chunked(self) -> bool:
        spec = self.spec
        return rows_per_chunk(spec.k * spec.pair_flops, self.device) < self.num_rows


def plan_latent(
    cache: LatentCache,
    rows: Rows | DeviceRows,
    *,
    heads: int,
    window: int | None = None,
    split_kv: int | None = None,
    schedule: Schedule | None = None,
    backend: Backend | None = None,
    device: Device | None = None,
    settings: LatentSettings | None = None,
) -> LatentPlan:
    """Checks causal `rows` against `cache` and divides the work, for `attend_latent`.

    The arguments are those of `plan_attention`.
    """
    check_softmax_split(split_kv, schedule)
    check_type("rows", rows, Rows, DeviceRows)
    if isinstance(rows, Rows):
        check_range("row_starts", rows.starts, 0, 0)
    elif rows.row_starts is not None:
        raise InvalidArgument("rows has row_starts; dense attention takes decode or prefill rows")
    batch = batch_of(cache, rows, window, backend, device)
    return LatentPlan.of(latent_spec(cache.layout, batch, heads, split_kv, settings), rows)


def plan_sparse(
    cache: LatentCache,
    rows: Rows | DeviceRows,
    *,
    heads: int,
    k: int,
    window: int | None = None,
    split_kv: int | None = None,
    schedule: Schedule | None = None,
    backend: Backend | None = None,
    device: Device | None = None,
    settings: LatentSettings | None = None,
) -> SparsePlan:
    """Checks `rows` against `cache`, for a `KeyList` of positions.

    `k` is about the most keys that a row will attend to. It decides only the split, which is the
    same for all rows under either schedule.
    """
    check_softmax_split(split_kv, schedule)
    check_type("rows", rows, Rows, DeviceRows)
    heads, k = check_heads(heads), check_int("k", k, 0, MAX_CONTEXT)
    batch = replace(batch_of(cache, rows, window, backend, device), has_items=False)
    settings = settings or latent_settings(batch.device, cache.layout, batch.backend)
    tile, count = settings.for_row(heads), len(rows)
    splits = sparse_splits(count, heads, k, tile, batch.device, split_kv)
    division = softmax_division(batch, tile, 1, 1, range(1, 2), 0, splits)
    spec = SparseSpec(
        batch=replace(batch, divisions=(division,)),
        layout=cache.layout,
        heads=heads,
        split_kv=splits,
        counts=(Counts(0, 0, 0, 0),),
        settings=(tile,),
        k=k,
    )
    return SparsePlan.of(spec, rows)


def batch_of(
    cache: LatentCache,
    rows: Rows | DeviceRows,
    window: int | None = None,
    backend: Backend | None = None,
    device: Device | None = None,
) -> Batch:
    check_type("cache", cache, LatentCache)
    window = check_int("window", MAX_CONTEXT if window is None else window, 1, 2**31 - 1)
    device, block_size = device or cache.device, cache.layout.block_size
    return Batch(
        device=device,
        backend=choose_backend(device, cache.layout, backend),
        backend_is_default=backend is None,
        shape=BatchShape.of(rows, block_size, None),
        block_size=block_size,
        num_blocks=cache.num_blocks,
        window=min(window, MAX_CONTEXT),
    )


def latent_spec(
    layout: LatentLayout,
    batch: Batch,
    heads: int,
    split_kv: int | None = None,
    settings: LatentSettings | None = None,
) -> LatentSpec:
    heads = check_heads(heads)
    settings = settings or latent_settings(batch.device, layout, batch.backend)
    narrow, wide = settings.for_row(heads), settings.wide
    rows_held = max(1, narrow.queries // heads), max(1, wide.queries // heads)
    groups, split_kv = head_groups(heads, narrow), int(split_kv or 0)
    divisions = causal_divisions(batch, (narrow, wide), rows_held, groups, split_kv)
    return LatentSpec(
        batch=replace(batch, divisions=divisions),
        layout=layout,
        heads=heads,
        split_kv=split_kv,
        counts=tuple(division.capacity for division in divisions),
        settings=(narrow, wide),
    )


def check_heads(heads: int) -> int:
    return check_int("the number of query heads", heads, 1, MAX_HEADS)


def head_groups(heads: int, settings: LatentTile) -> int:
    """How many programs share the heads of a row."""
    return -(-heads // settings.queries)


def pair_flops(heads: int, layout: LatentLayout) -> int:
    return 2 * heads * (layout.head_dim + VALUE_DIM)


@functools.lru_cache(1024)
def sparse_splits(
    rows: int, heads: int, keys: int, settings: LatentTile, device: Device, wanted: int | None
) -> int:
    """`wanted` as far as there are tiles for it, or else the split that should end soonest."""
    programs = max(1, rows) * head_groups(heads, settings)
    tiles = max(1, -(-keys // settings.tile))
    if wanted:
        return max(1, min(int(wanted), tiles, MAX_WORK_ITEMS // programs))
    wave = device.compute_units * settings.programs_per_unit

    def time(splits: int) -> int:
        waves, merge = -(-programs * splits // wave), settings.overhead_tiles * (splits > 1)
        return waves * (-(-tiles // splits) + settings.overhead_tiles) + merge

    return min(range(1, max(1, min(tiles, 2 * wave // programs)) + 1), key=time)


def rows_per_chunk(row_flops: int, device: Device) -> int:
    """For a sparse call that pauses. A row to each compute unit is the least worth launching."""
    fitting = chunks.ATTENTION_CHUNK_FLOPS // max(1, row_flops)
    return max(1, fitting // device.compute_units) * device.compute_units
