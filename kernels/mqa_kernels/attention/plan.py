"""The host's share of attention: checking a batch and dividing it, once for all layers."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from mqa_kernels.attention.cache import KVCache
from mqa_kernels.attention.settings import AttentionSettings, TileSettings, attention_settings
from mqa_kernels.backends import choose_backend
from mqa_kernels.checks import Indices, check_choice, check_int, check_range
from mqa_kernels.device import Backend, Device
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.kv_layout import KVLayout
from mqa_kernels.planning.buffers import Buffers, bucket, padded_lines, padded_tables
from mqa_kernels.planning.chunks import ATTENTION_CHUNK_FLOPS, cut_chunks
from mqa_kernels.planning.rows import MAX_CONTEXT, Rows
from mqa_kernels.planning.schedule import Groups, Schedule, check_split

AttentionKernel: TypeAlias = Literal["unified", "paged_decode"]

MAX_GROUP = 64
"""Query heads to a KV head."""
PAGED_MAX_NEXT_N = 4


@dataclass(frozen=True)
class Launch:
    """One launch's share of the batch. Empty ones stay, so that a first call compiles them all."""

    settings: TileSettings
    items: Indices
    """Unified: a line for each piece of work. Paged decode: a line for each sequence."""
    pieces: int

    def padded(self) -> "Launch":
        items = padded_lines(self.items, [[0, 0, 0, 0, 0, 0, 0, 0, 1]])
        return Launch(self.settings, items, len(items))


@dataclass(frozen=True)
class AttentionPlan(Buffers):
    rows: Rows
    heads: int
    window: int
    """`MAX_CONTEXT` for none."""
    layout: KVLayout
    num_blocks: int
    device: Device
    backend: Backend
    kernel: AttentionKernel
    schedule: Schedule
    split_kv: int
    """The value asked for, or the most pieces that a row was cut into."""
    launches: tuple[Launch, ...]
    merges: Indices
    """A line for each row that was cut: the row, its first partial result, and how many it has."""
    partials: int

    @property
    def scratch_bytes(self) -> int:
        """Device memory that a call takes for partial results."""
        return self.partials * self.heads * (self.layout.head_dim + 1) * 4

    @property
    def arrays(self) -> list[Indices]:
        return [self.rows.block_tables, self.merges, *(launch.items for launch in self.launches)]

    @property
    def signature(self) -> Hashable:
        launches = ((launch.settings, launch.pieces) for launch in self.launches)
        return *(array.shape for array in self.arrays), self.kernel, self.partials, *launches

    @property
    def graph_bytes(self) -> int:
        return self.scratch_bytes + 4 * sum(array.size for array in self.arrays)

    @property
    def is_chunked(self) -> bool:
        return any(self.cuts)

    def padded(self) -> "AttentionPlan":
        is_fixed = self.kernel == "paged_decode"
        return replace(
            self,
            rows=replace(self.rows, block_tables=padded_tables(self.rows.block_tables)),
            launches=self.launches if is_fixed else tuple(map(Launch.padded, self.launches)),
            merges=padded_lines(self.merges, self.merges[-1:]),  # Merging twice does no harm.
            partials=bucket(self.partials),
        )

    @property
    def pair_flops(self) -> int:
        """The work of one row on one key."""
        return 4 * self.heads * self.layout.head_dim

    @cached_property
    def cuts(self) -> tuple[tuple[int, ...], ...]:
        """For each launch, the items at which a call that pauses starts a new run."""
        most_pairs = len(self.rows) * self.rows.block_tables.shape[1] * self.layout.block_size
        if self.kernel == "paged_decode" or most_pairs * self.pair_flops <= ATTENTION_CHUNK_FLOPS:
            return ((),) * len(self.launches)
        return tuple(map(self._cuts, self.launches))

    def _cuts(self, launch: Launch) -> tuple[int, ...]:
        row_count, first_tile, stop_tile = launch.items[:, [1, 5, 6]].T
        pairs = row_count * (stop_tile - first_tile) * launch.settings.tile
        wave = _wave(self.device, launch.settings, self.layout.kv_heads)
        return cut_chunks(pairs * self.pair_flops, wave, ATTENTION_CHUNK_FLOPS)


def _wave(device: Device, settings: TileSettings, kv_heads: int) -> int:
    """Pieces that run at once. Each takes a program for every KV head."""
    return max(1, device.compute_units * settings.programs_per_unit // kv_heads)


def suits_paged_decode(rows: Rows, heads: int, layout: KVLayout) -> bool:
    """Whether every sequence has the same few rows, as the paged decode kernel requires."""
    batch = len(rows.block_tables)
    next_n = len(rows) // batch if batch else 1
    if not 1 <= next_n <= PAGED_MAX_NEXT_N or next_n * heads > MAX_GROUP * layout.kv_heads:
        return False
    causal_ends = (rows.first_new[::next_n, None] + np.arange(1, next_n + 1)).clip(0)
    return np.array_equal(rows.sequences, np.arange(batch).repeat(next_n)) and np.array_equal(
        rows.ends, causal_ends.ravel()
    )


def plan_attention(
    cache: KVCache,
    rows: Rows,
    *,
    heads: int,
    window: int | None = None,
    split_kv: int | None = None,
    schedule: Schedule | None = None,
    kernel: AttentionKernel = "unified",
    backend: Backend | None = None,
    device: Device | None = None,
    settings: AttentionSettings | None = None,
) -> AttentionPlan:
    """Checks `rows` against `cache` and divides the work. The plan serves any cache like it.

    Args:
        heads: query heads, a multiple of the cache's KV heads.
        window: a row sees only its last `window` keys, its own among them.
        split_kv: cut every row into this many pieces. Refused with the balanced schedule.
        schedule: "balanced", the default without `split_kv`, cuts long rows more than short ones.
        kernel: "paged_decode" runs a fixed grid of sequences by pieces, and is for decode alone.
        device, settings: replace those of the cache's device, to compile for or tune another.
    """
    check_split(split_kv, schedule)
    if schedule == "legacy" and split_kv is None:
        raise InvalidArgument(
            "schedule is 'legacy'; attention has no formula, so it needs split_kv"
        )
    check_choice("kernel", kernel, ("unified", "paged_decode"))
    layout, kv_heads = cache.layout, cache.layout.kv_heads
    check_int(
        "the number of query heads", heads, kv_heads, MAX_GROUP * kv_heads, multiple_of=kv_heads
    )
    check_range("row_starts", rows.starts, 0, 0)
    window = (
        MAX_CONTEXT
        if window is None
        else min(check_int("window", window, 1, 2**31 - 1), MAX_CONTEXT)
    )
    if kernel == "paged_decode" and not suits_paged_decode(rows, heads, layout):
        raise InvalidArgument(
            f"kernel is 'paged_decode'; every sequence must have the same 1 to {PAGED_MAX_NEXT_N} "
            f"causal rows, with at most {MAX_GROUP} query vectors to a KV head"
        )
    device = device or cache.device
    backend = choose_backend(device, layout, backend)
    settings = settings or attention_settings(device, layout, backend)
    # A program holds all the query heads of a KV head.
    least = 1 << (heads // kv_heads - 1).bit_length()
    wide = settings.wide.holding(least)
    fits_narrow = least <= settings.narrow.max_queries
    narrow = settings.narrow.holding(least) if fits_narrow else replace(wide, queries=least)

    batch = len(rows.block_tables)
    rows = rows.windowed(window).checked(layout.block_size, cache.num_blocks)
    divider = _Divider(rows, heads // kv_heads, kv_heads, device, split_kv)
    if kernel == "unified":
        launches = divider.unified(narrow, wide)
    else:
        many = (narrow if narrow.max_queries >= MAX_GROUP else wide).holding(MAX_GROUP)
        launches = divider.paged_decode(batch, narrow, many)
    merges = divider.merges()
    return AttentionPlan(
        rows=rows,
        heads=heads,
        window=window,
        layout=layout,
        num_blocks=cache.num_blocks,
        device=device,
        backend=backend,
        kernel=kernel,
        schedule="legacy" if split_kv else "balanced",
        split_kv=int(split_kv or divider.parts.max(initial=1)),
        launches=launches,
        merges=merges,
        partials=int(merges[:, 2].sum()),
    )


class _Divider:
    """Cuts rows into pieces, and numbers the partial results of the rows that get several."""

    def __init__(
        self, rows: Rows, group_size: int, kv_heads: int, device: Device, split_kv: int | None
    ) -> None:
        self.rows = rows
        self.group_size = group_size
        self.kv_heads = kv_heads
        self.device = device
        self.split_kv = split_kv
        self.parts = np.ones(len(rows), np.int64)

    def unified(self, narrow: TileSettings, wide: TileSettings) -> tuple[Launch, ...]:
        rows = self.rows
        # The kernel works out a group's ranges from its first row's end.
        causal = (np.diff(rows.ends) == 1) & (np.diff(rows.first_new) == 0)
        runs = Groups.of(rows, wide.queries // self.group_size, causal)
        is_narrow = runs.row_count * self.group_size <= narrow.queries
        shares = []
        for settings, mask in ((narrow, is_narrow), (wide, ~is_narrow)):
            groups = runs.select(mask).in_tiles(settings.tile)
            splits = self._splits(groups, settings)
            self.parts[mask.repeat(runs.row_count)] = splits.repeat(groups.row_count)
            shares.append((settings, groups, groups.cut(splits)))

        launches, first_partial = [], self._first_partial()
        for settings, groups, pieces in shares:
            row = groups.first_row[pieces.group]
            items = np.column_stack([
                row, groups.row_count[pieces.group], rows.sequences[row], rows.ends[row],
                rows.first_new[row], pieces.first_tile, pieces.stop_tile,
                first_partial[row] + pieces.part, self.parts[row],
            ])  # fmt: skip
            launches.append(Launch(settings, items, len(items)))
        return tuple(launches)

    def paged_decode(
        self, batch: int, narrow: TileSettings, wide: TileSettings
    ) -> tuple[Launch, ...]:
        next_n = len(self.rows) // batch if batch else 1
        settings = narrow if next_n * self.group_size <= narrow.queries else wide
        tiles = -(-int((self.rows.ends - self.rows.starts).max(initial=1)) // settings.tile)
        parts = max(1, min(self.split_kv or self._programs(settings) // max(1, batch), tiles))
        self.parts[:] = parts
        items = np.column_stack([self.rows.sequences, self.rows.first_new])[::next_n]
        idle = Launch(wide if settings is narrow else narrow, items[:0], 0)
        return Launch(settings, items, batch * parts), idle

    def merges(self) -> Indices:
        lines = np.column_stack([np.arange(len(self.parts)), self._first_partial(), self.parts])
        return lines[self.parts > 1]

    def _first_partial(self) -> Indices:
        partials = np.where(self.parts > 1, self.parts, 0)
        return np.asarray(partials.cumsum() - partials)

    def _programs(self, settings: TileSettings) -> int:
        return _wave(self.device, settings, self.kv_heads)

    def _splits(self, groups: Groups, settings: TileSettings) -> Indices:
        if self.split_kv:
            return groups.fixed_splits(self.split_kv)
        return groups.balanced_splits(self._programs(settings), settings.overhead_tiles)
