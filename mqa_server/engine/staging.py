"""Copies between host and device, through pinned memory that every call reuses."""

import math
import mmap
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes  # noqa: F401  It gives NumPy the names of bfloat16 and FP8.
import numpy as np
import numpy.typing as npt
import torch

from mqa_client.wire.buffers import SMALL_BYTES, allocate

Array: TypeAlias = npt.NDArray[Any]
Bytes: TypeAlias = Any
"""bytes, a memoryview or a flat uint8 array."""

STAGING_BYTES = 2 << 20
"""Larger copies go in chunks of this size, between which other calls may run."""
DIRECT_BYTES = 16 << 20
"""The same for a lane's transfers, whose chunks take no copy on the host. With smaller ones, two
lanes finish their requests together, and the bus then idles while the client copies both."""


class TensorType(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def meta(self) -> torch.Tensor:
        """A tensor without data, which is all that checks and plans need."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def view(self, memory: torch.Tensor, start: int) -> torch.Tensor:
        return memory[start : start + self.nbytes].view(self.dtype).view(self.shape)


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


def offsets(sizes: Iterable[int]) -> list[int]:
    """Where aligned buffers start when laid end to end, followed by where the last one ends."""
    return [0, *accumulate(-(-size // 256) * 256 for size in sizes)]


def host_view(memory: Array, start: int, like: torch.Tensor) -> Array:
    return memory[start : start + like.nbytes].view(numpy_dtype(like.dtype)).reshape(like.shape)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def pin(memory: torch.Tensor) -> None:
    """Lets the GPU read and write this host memory, until `unpin`."""
    runtime: Any = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))


def unpin(memory: torch.Tensor) -> None:
    runtime: Any = torch.cuda.cudart()
    runtime.cudaHostUnregister(memory.data_ptr())


class LaneBuffer:
    """Where a lane's transfers arrive and leave from: its shared memory, or what its socket fills.

    The GPU copies straight to and from it. It takes no memory until its first large transfer.
    """

    def __init__(self, shared: memoryview | None, size: int = 0) -> None:
        self.is_shared = shared is not None
        self.array: Array = allocate(size) if shared is None else np.frombuffer(shared, np.uint8)
        self.is_pinned = False

    def touch(self) -> None:
        """Takes the page faults now. Pinning would take them while it holds the device."""
        if not self.is_pinned:
            self.array[:: mmap.PAGESIZE] |= 0

    def pin_for(self, device: torch.device) -> None:
        if device.type == "cuda" and not self.is_pinned:
            pin(torch.from_numpy(self.array))
            self.is_pinned = True

    def close(self) -> None:
        if self.is_pinned:
            unpin(torch.from_numpy(self.array))
            self.is_pinned = False


class Staging:
    """Only the call that holds the device may use this."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pinned = torch.empty(
            STAGING_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda"
        )
        self.array = self.pinned.numpy()

    def send(
        self,
        payloads: Sequence[Bytes],
        types: Sequence[TensorType],
        pause: Callable[[], None],
        lane: LaneBuffer | None = None,
    ) -> list[torch.Tensor]:
        """Tensors on the device, with these bytes and types."""
        arrays = [np.frombuffer(payload, np.uint8) for payload in payloads]
        in_lane = [
            lane is not None and len(x) > SMALL_BYTES and np.may_share_memory(x, lane.array)
            for x in arrays
        ]
        others = [x for x, is_in_lane in zip(arrays, in_lane, strict=True) if not is_in_lane]
        staged, tensors = iter(self._send_together(others, pause)), []
        for array, is_in_lane, kind in zip(arrays, in_lane, types, strict=True):
            if lane is not None and is_in_lane:
                lane.pin_for(self.device)
                memory = torch.empty(len(array), dtype=torch.uint8, device=self.device)
                _copy_in_chunks(memory, torch.from_numpy(array), pause)
            else:
                memory = next(staged)
            tensors.append(kind.view(memory, 0))
        return tensors

    def _send_together(self, arrays: list[Array], pause: Callable[[], None]) -> list[torch.Tensor]:
        """Small arrays share one copy over the bus."""
        *starts, total = offsets(map(len, arrays))
        memory = torch.empty(total, dtype=torch.uint8, device=self.device)
        for low in range(0, total, STAGING_BYTES):
            if low:
                pause()
            high = min(low + STAGING_BYTES, total)
            for start, array in zip(starts, arrays, strict=True):
                chunk = array[max(low - start, 0) : max(high - start, 0)]
                self.array[max(start - low, 0) :][: len(chunk)] = chunk
            memory[low:high].copy_(self.pinned[: high - low])
        return [memory[start:] for start in starts]

    def fetch(
        self, tensor: torch.Tensor, pause: Callable[[], None], lane: LaneBuffer | None = None
    ) -> Array:
        """With `lane`, the result may lie at the start of that, until the lane's next call."""
        if lane is not None and tensor.nbytes <= len(lane.array):
            lane.pin_for(self.device)
            _copy_in_chunks(torch.from_numpy(lane.array[: tensor.nbytes]), bytes_of(tensor), pause)
            return host_view(lane.array, 0, tensor)
        fetched = allocate(tensor.nbytes)
        for number, chunk in enumerate(bytes_of(tensor).split(STAGING_BYTES)):
            if number:
                pause()
            self.pinned[: len(chunk)].copy_(chunk)
            fetched[number * STAGING_BYTES :][: len(chunk)] = self.array[: len(chunk)]
        return host_view(fetched, 0, tensor)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


def _copy_in_chunks(target: torch.Tensor, source: torch.Tensor, pause: Callable[[], None]) -> None:
    """Each chunk's copy has finished before the pause that follows it."""
    for low in range(0, len(source), DIRECT_BYTES):
        if low:
            pause()
        target[low : low + DIRECT_BYTES].copy_(source[low : low + DIRECT_BYTES])
