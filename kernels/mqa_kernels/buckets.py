"""Padding plans to a few sizes, so that one captured graph serves many batches.

Two padded plans with the same `signature` make the same launches. Only their arrays differ.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import torch

from mqa_kernels.attention.plan import AttentionPlan, Launch
from mqa_kernels.checks import Indices
from mqa_kernels.indexer.plan import LogitsPlan
from mqa_kernels.indexer.select import RowGroup, SelectPlan
from mqa_kernels.rows import Rows
from mqa_kernels.upload import Uploadable

Plan: TypeAlias = LogitsPlan | SelectPlan | AttentionPlan


def bucket(size: int) -> int:
    """The next of four sizes to an octave."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


def padded(plan: Plan) -> Plan:
    """The same work, and some empty work. Logits may gain columns."""
    if isinstance(plan, LogitsPlan):
        # The default width grows with each step. One that the caller chose is steady already.
        follows = plan.width == plan.rows.longest
        return _padded_logits(plan, bucket(plan.width) if follows else plan.width)
    if isinstance(plan, SelectPlan):
        return replace(plan, groups=tuple(map(_padded_group, plan.groups)))
    launches = (
        plan.launches if plan.kernel == "paged_decode" else map(_padded_launch, plan.launches)
    )
    return replace(
        plan,
        rows=_padded_rows(plan.rows),
        launches=tuple(launches),
        merges=_padded_lines(plan.merges, plan.merges[-1:]),  # Merging a row twice does no harm.
        partials=bucket(plan.partials),
    )


def parts(plan: Plan) -> list[Uploadable]:
    if isinstance(plan, SelectPlan):
        return [part for group in plan.groups for part in (group.logits, group.top_k)]
    return [plan]


def signature(plan: Plan) -> Hashable:
    """What a plan puts in its launches, beyond the options that it was made with."""
    shapes = tuple(array.shape for part in parts(plan) for array in part.arrays)
    if isinstance(plan, LogitsPlan):
        return shapes, plan.width, plan.wide
    if isinstance(plan, SelectPlan):
        return shapes, *((signature(group.logits), group.top_k.is_short) for group in plan.groups)
    return shapes, plan.kernel, plan.partials, *((x.settings, x.pieces) for x in plan.launches)


def reading(plan: Plan, tensors: Iterator[torch.Tensor]) -> Plan:
    """A copy that reads the next tensors in place of the arrays of its `parts`."""
    if not isinstance(plan, SelectPlan):
        return plan.reading([next(tensors) for _ in plan.arrays])
    groups = [
        RowGroup(
            rows,
            logits.reading([next(tensors) for _ in logits.arrays]),
            top_k.reading([next(tensors) for _ in top_k.arrays]),
        )
        for rows, logits, top_k in plan.groups
    ]
    return replace(plan, groups=tuple(groups))


def _padded_lines(lines: Indices, filler: Indices | list[list[int]]) -> Indices:
    return np.vstack([lines, np.repeat(filler, bucket(len(lines)) - len(lines), axis=0)])


def _padded_rows(rows: Rows) -> Rows:
    tables = rows.block_tables
    return replace(rows, block_tables=np.pad(tables, [(0, bucket(n) - n) for n in tables.shape]))


def _padded_logits(plan: LogitsPlan, width: int) -> LogitsPlan:
    no_tiles = [[0, 1, 0, 0, 0]]
    return replace(
        plan, rows=_padded_rows(plan.rows), items=_padded_lines(plan.items, no_tiles), width=width
    )


def _padded_group(group: RowGroup) -> RowGroup:
    logits, rounds = _padded_logits(group.logits, bucket(group.logits.width)), group.top_k.rounds
    if len(rounds) == 2:
        rounds = (_padded_lines(rounds[0], [[0, 0, 0, 0]]), rounds[1])
    return RowGroup(group.rows, logits, replace(group.top_k, rows=logits.rows, rounds=rounds))


def _padded_launch(launch: Launch) -> Launch:
    no_rows = [[0, 0, 0, 0, 0, 0, 0, 0, 1]]
    items = _padded_lines(launch.items, no_rows)
    return Launch(launch.settings, items, len(items))
