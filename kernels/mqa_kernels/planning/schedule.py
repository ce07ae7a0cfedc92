"""Dividing rows into work items, one for each GPU program."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from mqa_kernels.checks import Indices, check_choice, check_int
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.planning.rows import Rows

Schedule: TypeAlias = Literal["legacy", "balanced"]

MAX_SPLIT_KV = 4096
MAX_WORK_ITEMS = 2**21


def check_split(split_kv: object, schedule: object) -> None:
    """The rules for SplitKV, which hold for every operation."""
    if split_kv is not None:
        if schedule == "balanced":
            raise InvalidArgument(
                f"split_kv is {split_kv!r}; it cannot be set with the balanced (VarCtx) schedule"
            )
        check_int("split_kv", split_kv, 1, MAX_SPLIT_KV)
    check_choice("schedule", schedule, (None, "legacy", "balanced"))


@dataclass(frozen=True)
class Groups:
    """Runs of neighbouring rows that read the same keys, and the tiles of keys that they span."""

    first_row: Indices
    row_count: Indices
    sequence: Indices
    first_tile: Indices
    tile_count: Indices

    @classmethod
    def of(cls, rows: Rows, max_rows: int, joinable: np.ndarray | bool = True) -> "Groups":
        """Groups with tiles of one key. `joinable[r]` can forbid row r + 1 to join row r."""
        index = np.arange(len(rows))
        continues = np.zeros(len(rows), bool)
        continues[1:] = (
            joinable
            & (rows.sequences[1:] == rows.sequences[:-1])
            & (rows.starts[1:] < rows.ends[:-1])
            & (rows.starts[:-1] < rows.ends[1:])
        )
        place_in_run = index - np.maximum.accumulate(np.where(continues, 0, index))
        first_row = index[place_in_run % max_rows == 0]
        start = np.minimum.reduceat(rows.starts, first_row)
        end = np.maximum.reduceat(rows.ends, first_row)
        row_count = np.diff(first_row, append=len(rows))
        return cls(first_row, row_count, rows.sequences[first_row], start, end - start)

    def __len__(self) -> int:
        return len(self.first_row)

    def in_tiles(self, size: int) -> "Groups":
        first, stop = self.first_tile // size, -(-(self.first_tile + self.tile_count) // size)
        return replace(self, first_tile=first, tile_count=stop - first)

    def select(self, mask: np.ndarray) -> "Groups":
        return Groups(*(column[mask] for column in vars(self).values()))

    def spans(self) -> Iterator[tuple[slice, int, range]]:
        """Each group's rows, sequence and tiles."""
        for row, rows, sequence, tile, tiles in np.column_stack([*vars(self).values()]).tolist():
            yield slice(row, row + rows), sequence, range(tile, tile + tiles)

    def fixed_splits(self, split_kv: int) -> Indices:
        """`split_kv` pieces for each group, less those that would be empty."""
        return self.tile_count.clip(1, split_kv)

    def balanced_splits(self, programs: int, overhead_tiles: int) -> Indices:
        """Pieces of near-equal size that fill whole waves of `programs` at a time.

        Starting a program costs as much as `overhead_tiles`, which weighs against more waves.
        """
        if not len(self):
            return self.tile_count
        fewest_waves = -(-len(self) // programs)
        ideal = (self.tile_count.sum() + len(self) * overhead_tiles) / programs
        options: dict[float, Indices] = {}
        for waves in range(fewest_waves, fewest_waves + 6):
            size = self._piece_size(waves * programs)
            splits = self._splits(size)
            options.setdefault(self._duration(splits, programs, overhead_tiles), splits)
            if min(options) <= 1.04 * ideal + overhead_tiles or size <= overhead_tiles:
                break
        return options[min(options)]

    def _duration(self, splits: Indices, programs: int, overhead_tiles: int) -> float:
        """The busiest place's tiles, when each wave's longest piece goes to the least busy one."""
        sizes = np.sort((self.tile_count / splits + overhead_tiles).repeat(splits))[::-1]
        waves = np.append(sizes, np.zeros(-len(sizes) % programs)).reshape(-1, programs)
        return float((waves[::2].sum(axis=0) + waves[1::2, ::-1].sum(axis=0)).max())

    def _splits(self, piece_size: int) -> Indices:
        return np.maximum(-(-self.tile_count // piece_size), 1)

    def _piece_size(self, pieces: int) -> int:
        """The fewest tiles to a piece for which all groups fit in `pieces`."""
        total, longest = int(self.tile_count.sum()), int(self.tile_count.max())
        low = max(1, -(-total // pieces))
        high = (
            min(longest, -(-total // max(1, pieces - len(self)))) if pieces > len(self) else longest
        )
        while low < high:
            middle = (low + high) // 2
            low, high = (
                (low, middle) if self._splits(middle).sum() <= pieces else (middle + 1, high)
            )
        return low

    def cut(self, splits: Indices) -> "Pieces":
        total = int(splits.sum())
        if total > MAX_WORK_ITEMS:
            raise InvalidArgument(
                f"the batch divides into {total} work items; the limit is {MAX_WORK_ITEMS}. "
                "Lower split_kv or send fewer rows"
            )
        group = np.arange(len(self)).repeat(splits)
        part = np.arange(total) - (splits.cumsum() - splits)[group]
        first, tiles, parts = self.first_tile[group], self.tile_count[group], splits[group]
        start, stop = first + tiles * part // parts, first + tiles * (part + 1) // parts
        # Longest first, so that short pieces fill the last wave.
        order = np.argsort(-(tiles // parts), kind="stable")
        return Pieces(group[order], part[order], start[order], stop[order])


@dataclass(frozen=True)
class Pieces:
    """Piece i is part `part[i]` of group `group[i]`: its tiles `[first_tile[i], stop_tile[i])`."""

    group: Indices
    part: Indices
    first_tile: Indices
    stop_tile: Indices
