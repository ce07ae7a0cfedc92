"""The new tokens of one step."""

from functools import cached_property

import numpy as np

from mqa_client.wire.tensors import Array


def ranges(starts: Array, counts: Array) -> Array:
    """`range(start, start + count)` for each pair, end to end."""
    offsets = counts.cumsum() - counts
    values: Array = (starts - offsets).repeat(counts) + np.arange(counts.sum())
    return values


class Batch:
    """`rows`, `starts`, `counts` and `stops` have a value for each sequence in the step."""

    def __init__(self, rows: Array, starts: Array, counts: Array) -> None:
        self.rows, self.starts, self.counts = rows, starts, counts
        self.stops = starts + counts
        self.longest = int(self.stops.max(initial=0))
        is_uniform = len(counts) and not np.count_nonzero(counts != counts[0])
        self.common_count = int(counts[0]) if is_uniform else 0
        """Of every sequence, or 0 if they differ."""

    @cached_property
    def positions(self) -> Array:
        """Of each new token in its sequence."""
        return self.starts if self.common_count == 1 else ranges(self.starts, self.counts)

    @cached_property
    def token_rows(self) -> Array:
        """Each new token's row in the tables."""
        return self.rows if self.common_count == 1 else self.rows.repeat(self.counts)

    @property
    def cu_seqlens_q(self) -> Array:
        return np.concatenate([[0], self.counts.cumsum()])
