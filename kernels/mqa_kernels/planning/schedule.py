"""How rows are divided into work items, one for each GPU program."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from mqa_kernels.checks import check_choice, check_int
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.planning.columns import Counts

Schedule: TypeAlias = Literal["legacy", "balanced"]

MAX_SPLIT_KV = 4096
MAX_WORK_ITEMS = 2**18
"""A fixed split is lowered until the items fit, since more would keep no GPU busier."""


def check_split(split_kv: object, schedule: object) -> None:
    """The rules for SplitKV, which hold for every operation."""
    if split_kv is not None:
        if schedule == "balanced":
            raise InvalidArgument(
                f"split_kv is {split_kv!r}; it cannot be set with the balanced (VarCtx) schedule"
            )
        check_int("split_kv", split_kv, 1, MAX_SPLIT_KV)
    check_choice("schedule", schedule, (None, "legacy", "balanced"))


def check_softmax_split(split_kv: object, schedule: object) -> None:
    check_split(split_kv, schedule)
    if schedule == "legacy" and split_kv is None:
        raise InvalidArgument(
            "schedule is 'legacy'; attention has no formula, so it needs split_kv"
        )


@dataclass(frozen=True, kw_only=True)
class Division:
    """The scheduler's orders for one launch. They follow from shapes alone.

    Neighbouring rows that read the same keys form a group. Each group's tiles of keys are split
    among one or more items.
    """

    rows: range
    group_rows: int
    """The most rows in a group."""
    group_sizes: range
    """This launch takes the groups with so many rows, and leaves the rest to another."""
    max_groups: int
    tile: int
    max_tiles: int
    """In one group."""
    split_kv: int
    """0 for the balanced schedule."""
    wave: int
    """Items that run at once."""
    overhead_tiles: int
    """Starting a program takes as long as this many tiles."""
    softmax: bool = False
    """A group's rows must be causal, empty rows need items too, and splits must be merged."""

    @property
    def spare_items(self) -> int:
        """How many items splitting may add to one for each group. Unused ones cost a little."""
        most = self.max_groups * (min(self.split_kv or self.max_tiles, self.max_tiles) - 1)
        if self.split_kv:
            return max(0, min(most, MAX_WORK_ITEMS - self.max_groups))
        if self.softmax and self.max_tiles <= self.overhead_tiles:
            return 0  # A merge would take longer than it saves.
        return max(0, min(most, self.wave * (1 if 4 * self.max_groups <= self.wave else 2)))

    @property
    def capacity(self) -> Counts:
        """No lengths can make the counts exceed these."""
        spare, items = self.spare_items, self.max_groups + self.spare_items
        merges = min(self.max_groups, spare) if self.softmax else 0
        partials = (merges + spare) * self.group_sizes[-1] if merges else 0
        return Counts(items, merges, partials, 0)
