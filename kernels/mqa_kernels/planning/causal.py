"""Dividing causal rows between a launch for rows that come alone, and one for longer stretches."""

from typing import Protocol

from mqa_kernels.planning.batch import Batch
from mqa_kernels.planning.schedule import Division


class Tiling(Protocol):
    @property
    def tile(self) -> int: ...
    @property
    def programs_per_unit(self) -> int: ...
    @property
    def overhead_tiles(self) -> int: ...


def causal_divisions(
    batch: Batch,
    tilings: tuple[Tiling, Tiling],
    rows_held: tuple[int, int],
    programs_per_item: int,
    split_kv: int,
) -> tuple[Division, ...]:
    """The narrow launch's and the wide one's. Their programs hold so many rows."""
    shape, (few, many) = batch.shape, rows_held
    if shape.max_query_len <= few:
        most = max(1, shape.max_query_len)
        shares = [(range(1, most + 1), shape.rows), (range(most + 1, most + 2), 0)]
    else:
        # A causal run makes full groups, and at most one that is not.
        most, full = max(few, many), shape.rows // max(few, many)
        narrow = min(shape.rows, shape.causal_runs + (full if most == few else 0))
        wide = min(shape.rows // (few + 1), full + shape.causal_runs) if most > few else 0
        shares = [(range(1, few + 1), narrow), (range(few + 1, max(most, few + 1) + 1), wide)]
    return tuple(
        softmax_division(batch, own, programs_per_item, most, sizes, groups, split_kv)
        for own, (sizes, groups) in zip(tilings, shares, strict=True)
    )


def softmax_division(
    batch: Batch,
    tiling: Tiling,
    programs_per_item: int,
    group_rows: int,
    sizes: range,
    max_groups: int,
    split_kv: int,
) -> Division:
    tiles = -(-batch.shape.max_keys // tiling.tile)
    return Division(
        rows=range(batch.shape.rows),
        group_rows=group_rows,
        group_sizes=sizes,
        max_groups=max_groups,
        tile=tiling.tile,
        max_tiles=min(tiles, (batch.window + group_rows - 3) // tiling.tile + 2),
        split_kv=split_kv,
        wave=max(1, batch.device.compute_units * tiling.programs_per_unit // programs_per_item),
        overhead_tiles=tiling.overhead_tiles,
        softmax=True,
    )
