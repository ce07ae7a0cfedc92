"""The host memory through which graphs get their inputs and give their results."""

import mmap
import struct
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from mqa_client.wire import bound as wire
from mqa_server.engine.staging import Array, Bytes, LaneBuffer, TensorType, numpy_dtype, pin, unpin

CONTROL_BYTES = 1 << 20
"""Room for the checked copy of a call's indices."""
LAYER = struct.Struct("<iiI")
"""At the start of the control memory: the layer's first block and slot, and the sequence number."""
SEQUENCE, NAN_COUNT = 2, 3
"""Words of the control memory."""


class Layout(NamedTuple):
    """Where a job's tensors lie in a workspace. Those that are checked on the host come first."""

    tensors: dict[str, int]
    checked_end: int
    request_end: int
    results: dict[str, int]
    reply_end: int

    @classmethod
    def of(
        cls,
        tensors: Mapping[str, TensorType],
        checked: frozenset[str],
        results: Mapping[str, TensorType],
    ) -> "Layout | None":
        """None if they do not fit, or there are no results to wait for."""
        first, checked_end = _place(
            {n: x for n, x in tensors.items() if n in checked}, wire.TENSORS_AT
        )
        rest, request_end = _place(
            {n: x for n, x in tensors.items() if n not in checked}, checked_end
        )
        places, reply_end = _place(results, wire.RESULTS_AT)
        if (
            checked_end > CONTROL_BYTES
            or request_end > wire.TENSORS_AT + wire.MAX_TENSOR_BYTES
            or not 0 < reply_end - wire.RESULTS_AT <= wire.MAX_TENSOR_BYTES
        ):
            return None
        return cls(first | rest, checked_end, request_end, places, reply_end)

    def pack_checked(self, data: Mapping[str, Bytes]) -> bytearray:
        """The control memory from `wire.TENSORS_AT` on."""
        packed = bytearray(self.checked_end - wire.TENSORS_AT)
        for name, payload in data.items():
            start = self.tensors[name] - wire.TENSORS_AT
            packed[start : start + len(payload)] = payload
        return packed


def _place(types: Mapping[str, TensorType], start: int) -> tuple[dict[str, int], int]:
    places = {}
    for name, kind in types.items():
        places[name] = start
        start += kind.nbytes + -kind.nbytes % wire.ALIGNMENT
    return places, start


class Workspace:
    """One for each stream and lane, and one for all unary calls. It serves one call at a time."""

    def __init__(self, shared: memoryview | None = None) -> None:
        """`shared` is memory that the client can write at any moment."""
        self.is_shared = shared is not None
        self.memory = shared or memoryview(mmap.mmap(-1, wire.MEMORY_BYTES, mmap.MAP_PRIVATE))
        self.words = self.memory.cast("I")
        self.sequence = 0
        """What the next graph writes to the word that says done."""
        self.trusts_graphs = True
        self.lane_buffer: LaneBuffer | None = None

    @cached_property
    def pinned(self) -> torch.Tensor:
        """`memory` as int32, which kernels can then read and write."""
        pin(tensor := torch.frombuffer(self.memory, dtype=torch.int32))
        return tensor

    @cached_property
    def pinned_control(self) -> torch.Tensor:
        """What no client may write: the layer, and the scales and the like once checked."""
        return torch.zeros(CONTROL_BYTES // 4, dtype=torch.int32, pin_memory=True)

    @cached_property
    def control(self) -> memoryview:
        return self.pinned_control.numpy().data.cast("B")

    @cached_property
    def finished(self) -> Any:
        return torch.cuda.Event()

    @property
    def is_pinned(self) -> bool:
        return "pinned" in vars(self) or bool(self.lane_buffer and self.lane_buffer.is_pinned)

    def results(self, layout: Layout, types: Mapping[str, TensorType]) -> dict[str, Array]:
        return {
            name: np.ndarray(kind.shape, numpy_dtype(kind.dtype), self.memory, layout.results[name])
            for name, kind in types.items()
        }

    def nan_count(self) -> int:
        """Of the last graph."""
        return int(self.control.cast("i")[NAN_COUNT])

    def close(self) -> None:
        if (pinned := vars(self).pop("pinned", None)) is not None:
            unpin(pinned)
        if self.lane_buffer:
            self.lane_buffer.close()
