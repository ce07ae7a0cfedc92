"""The host's share of the logits: checking a batch and dividing it, once for all layers."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mqa_kernels.backends import choose_backend
from mqa_kernels.checks import Indices, check_int
from mqa_kernels.device import Backend, Device
from mqa_kernels.formats.index_layout import IndexLayout
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.settings import IndexerSettings, indexer_settings
from mqa_kernels.planning.buffers import Buffers, bucket, padded_lines, padded_tables
from mqa_kernels.planning.chunks import LOGITS_CHUNK_FLOPS, cut_chunks
from mqa_kernels.planning.rows import MAX_CONTEXT, Rows
from mqa_kernels.planning.schedule import Groups, Schedule, check_split

MAX_HEADS = 128


@dataclass(frozen=True)
class LogitsPlan(Buffers):
    rows: Rows
    heads: int
    width: int
    layout: IndexLayout
    num_blocks: int
    device: Device
    backend: Backend
    settings: IndexerSettings
    wide: bool
    """Whether enough rows share their keys for `settings.wide` to serve."""
    schedule: Schedule
    split_kv: int
    """The value asked for, the legacy formula's, or the most pieces that balancing gave a row."""
    items: Indices
    """One line to a program: first row, row count, sequence, first tile, stop tile."""
    backend_is_default: bool = False
    """The caller named none, so Triton's kernel may stand in for one that does not build."""

    @property
    def arrays(self) -> list[Indices]:
        bounds = np.stack([self.rows.starts, self.rows.ends], axis=1)
        return [self.rows.block_tables, self.items, bounds]

    @property
    def signature(self) -> Hashable:
        return *(array.shape for array in self.arrays), self.width, self.wide

    @property
    def graph_bytes(self) -> int:
        return 4 * sum(array.size for array in self.arrays)

    @property
    def is_chunked(self) -> bool:
        return bool(self.cuts)

    def padded(self) -> "LogitsPlan":
        # The default width grows with each step. One that the caller chose is steady already.
        return replace(
            self,
            rows=replace(self.rows, block_tables=padded_tables(self.rows.block_tables)),
            items=padded_lines(self.items, [[0, 1, 0, 0, 0]]),
            width=bucket(self.width) if self.width == self.rows.longest else self.width,
        )

    @property
    def pair_flops(self) -> int:
        """The work of one row on one key."""
        return 2 * self.heads * self.layout.head_dim

    @cached_property
    def cuts(self) -> tuple[int, ...]:
        """The items at which a call that pauses starts a new run."""
        if len(self.rows) * self.width * self.pair_flops <= LOGITS_CHUNK_FLOPS:
            return ()
        tiling = self.settings.wide if self.wide else self.settings.narrow
        _, row_count, _, first_tile, stop_tile = self.items.T
        pairs = row_count * (stop_tile - first_tile) * tiling.tile
        wave = self.device.compute_units * tiling.programs_per_unit
        return cut_chunks(pairs * self.pair_flops, wave, LOGITS_CHUNK_FLOPS)


def legacy_split_kv(
    device: Device, num_rows: int, *, shuffled: bool = False, waves_per_eu: int = 2
) -> int:
    """AITER's SplitKV: the compute units a row gets, rounded up to fives, times the waves."""
    if device.arch == "gfx1250":
        waves_per_eu = 2 * (4 if shuffled else 1)
    units_per_row = max(1, device.compute_units // max(1, num_rows))
    return 5 * -(-units_per_row // 5) * waves_per_eu


def plan_logits(
    cache: IndexCache,
    rows: Rows,
    *,
    heads: int,
    width: int | None = None,
    split_kv: int | None = None,
    schedule: Schedule | None = None,
    backend: Backend | None = None,
    device: Device | None = None,
    settings: IndexerSettings | None = None,
) -> LogitsPlan:
    """Checks `rows` against `cache` and divides the work. The plan serves any cache like it.

    Args:
        heads: query heads in a row.
        width: columns of the result. The default is the longest row's end.
        split_kv: cut every row into this many pieces. Refused with the balanced schedule.
        schedule: "balanced" cuts long rows more than short ones. "legacy", the default, cuts
            every row alike: into `split_kv` pieces, or as `legacy_split_kv` says.
        device, settings: replace those of the cache's device, to compile for or tune another.
    """
    check_split(split_kv, schedule)
    device = device or cache.device
    backend_is_default = backend is None
    backend = choose_backend(device, cache.layout, backend)
    settings = settings or indexer_settings(device, cache.layout, backend, heads)
    rows = rows.checked(cache.layout.block_size, cache.num_blocks)
    width = check_int("width", rows.longest if width is None else width, rows.longest, MAX_CONTEXT)
    return plan_checked_rows(
        cache,
        rows,
        heads,
        width,
        split_kv,
        schedule or "legacy",
        backend,
        device,
        settings,
        backend_is_default=backend_is_default,
    )


def plan_checked_rows(
    cache: IndexCache,
    rows: Rows,
    heads: int,
    width: int,
    split_kv: int | None,
    schedule: Schedule,
    backend: Backend,
    device: Device,
    settings: IndexerSettings,
    *,
    backend_is_default: bool = False,
) -> LogitsPlan:
    check_int("the number of query heads", heads, 1, MAX_HEADS)
    runs = Groups.of(rows, 4).row_count
    wide = 2 * int(runs[runs > 2].sum()) > len(rows)
    tiling = settings.wide if wide else settings.narrow
    groups = Groups.of(rows, tiling.max_rows(heads)).in_tiles(tiling.tile)
    groups = groups.select(groups.tile_count > 0)
    if schedule == "balanced":
        programs = device.compute_units * tiling.programs_per_unit
        splits = groups.balanced_splits(programs, tiling.overhead_tiles)
        split_kv = int(splits.max(initial=1))
    else:
        split_kv = split_kv or legacy_split_kv(device, len(rows), shuffled=cache.layout.shuffled)
        splits = groups.fixed_splits(split_kv)
    pieces = groups.cut(splits)
    by_group = np.stack([groups.first_row, groups.row_count, groups.sequence], axis=1)
    items = np.column_stack([by_group[pieces.group], pieces.first_tile, pieces.stop_tile])

    return LogitsPlan(
        rows=rows,
        heads=heads,
        width=width,
        layout=cache.layout,
        num_blocks=cache.num_blocks,
        device=device,
        backend=backend,
        settings=settings,
        wide=wide,
        schedule=schedule,
        split_kv=int(split_kv),
        items=items,
        backend_is_default=backend_is_default,
    )
