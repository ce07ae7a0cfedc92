"""The last selection of each step, which stays on the device for the layers that reuse it.

They belong to the server and not to a stream, because a step's calls may travel on several.
"""

from collections import OrderedDict
from typing import NamedTuple

import torch

from mqa_kernels import InvalidArgument

MAX_SELECTIONS = 4096


class StepId(NamedTuple):
    id: int = 0
    """0 for a step that keeps nothing."""
    series: int = 0
    """Steps that follow each other share it, so that each replaces the selection of the last."""


class _Kept(NamedTuple):
    step: int
    cache: str
    layer: int
    indices: torch.Tensor


class Selections:
    """Only the call that holds the device may use this. The least recently used go first."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._kept = OrderedDict[int, _Kept]()

    def keep(self, step: StepId, cache: str, layer: int, indices: torch.Tensor) -> None:
        if not step.id:
            return
        self._drop(step.series)
        self._kept[step.series] = _Kept(step.id, cache, layer, indices)
        self._bytes += indices.nbytes
        while self._bytes > self._max_bytes or len(self._kept) > MAX_SELECTIONS:
            self._drop(next(iter(self._kept)))

    def find(self, step: StepId, shape: tuple[int, int]) -> _Kept:
        rows, k = shape
        if (kept := self._kept.get(step.series)) is None or kept.step != step.id:
            raise InvalidArgument(
                f"reuse_top_k is {k}, but the step has no selection: it must follow a "
                "select_attend in the same step, and the selections of all open steps must fit "
                f"max_scratch_bytes, which is {self._max_bytes}"
            )
        if kept.indices.shape != shape:
            raise InvalidArgument(
                f"reuse_top_k is {k} and q has {rows} rows; the step's last selection has "
                f"k = {kept.indices.shape[1]} and {len(kept.indices)} rows"
            )
        self._kept.move_to_end(step.series)
        return kept

    def forget(self, cache: str) -> None:
        for series in [series for series, kept in self._kept.items() if kept.cache == cache]:
            self._drop(series)

    def _drop(self, series: int) -> None:
        if kept := self._kept.pop(series, None):
            self._bytes -= kept.indices.nbytes


class SelectionUse(NamedTuple):
    """A job either makes its step's selection, int32 `[rows, k]`, or reuses it."""

    selections: Selections
    step: StepId
    cache: str
    """That of the call that selects."""
    shape: tuple[int, int]
    is_reused: bool

    def keep(self, layer: int, indices: torch.Tensor) -> None:
        self.selections.keep(self.step, self.cache, layer, indices)

    def check(self, layer: int) -> None:
        """Calls on several links can overtake each other, and a selecting call can fail."""
        kept = self.selections.find(self.step, self.shape)
        if (kept.cache, kept.layer) != (self.cache, layer):
            raise InvalidArgument(
                f"reuse_top_k is for the selection of layer {layer} of {self.cache!r}, but the "
                f"step's last is of layer {kept.layer} of {kept.cache!r}; a select_attend must "
                "succeed before the calls that reuse it, and they must return before the next"
            )

    def find(self) -> torch.Tensor:
        return self.selections.find(self.step, self.shape).indices
