"""Which positions of its sequence each block of a compressor cache holds.

The blocks themselves do not tell, and a step that pooled the wrong rows would spoil an entry for
good. Only the call that holds the device may use this.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mqa_kernels import InvalidArgument
from mqa_kernels.checks import Indices

_ANY = 2**31 - 1


class HeldPositions:
    def __init__(self, layers: int, num_blocks: int) -> None:
        self.ranges = np.zeros((layers, num_blocks, 2), np.int32)
        """The first position, and the one after the last."""

    def imported(self, layer: int, blocks: Indices, positions: Sequence[int]) -> None:
        """`positions` has two for each block. Blocks that come without may hold any."""
        self.ranges[layer, blocks] = np.reshape(positions or (0, _ANY), (-1, 2))

    def copy(self, layer: int | None, sources: Indices, targets: Indices) -> None:
        layers = slice(None) if layer is None else layer
        self.ranges[layers, targets] = self.ranges[layers, sources]


class Continuation(NamedTuple):
    """What a step reads and writes. Each array has a value for each sequence with new tokens."""

    held: HeldPositions
    sequences: Indices
    blocks: Indices
    first_read: Indices
    """It reads from here up to its start."""
    starts: Indices
    stops: Indices
    first_kept: Indices
    """Earlier positions are overwritten."""

    def checked_firsts(self, name: str, layer: int) -> Indices:
        """The first position that each block would hold afterwards. `name` is the cache's field."""
        firsts, stops = self.held.ranges[layer].take(self.blocks, 0).T
        if ((firsts <= self.first_read) & (self.starts <= stops)).all():
            return np.maximum(firsts, self.first_kept)  # type: ignore[no-any-return]
        is_bad = (firsts > self.first_read) | (self.starts > stops)
        if (is_refused := is_bad & (self.first_read < self.starts)).any():
            n = is_refused.argmax()
            held = f"positions {firsts[n]} to {stops[n] - 1}" if stops[n] else "no positions"
            raise InvalidArgument(
                f"state_ids[{self.sequences[n]}] is {self.blocks[n]}, and that block holds {held} "
                f"in layer {layer} of {name}; new tokens from position {self.starts[n]} need "
                f"{self.first_read[n]} to {self.starts[n] - 1}, so start where the last step ended"
            )
        return np.maximum(np.where(is_bad, self.starts, firsts), self.first_kept)

    def record(self, layer: int, firsts: Indices) -> None:
        first, stop = self.held.ranges[layer].T
        first[self.blocks], stop[self.blocks] = firsts, self.stops
