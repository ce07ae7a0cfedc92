"""Copies between host and device, through pinned memory that every call reuses."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import torch

from mqa_client.wire.carriers import SharedMemory
from mqa_client.wire.tensors import CODES, DTYPES, Array
from mqa_server.fields import dtype_name

Bytes: TypeAlias = Any
"""bytes, a memoryview or a flat uint8 array."""

STAGING_BYTES = 4 << 20
"""Larger copies go in pieces of this size, between which other calls may run."""


def offsets(sizes: Iterable[int]) -> list[int]:
    """Where buffers start when laid end to end, aligned, and last where they end."""
    return [0, *accumulate(-(-size // 256) * 256 for size in sizes)]


def view_like(memory: torch.Tensor, start: int, like: torch.Tensor) -> torch.Tensor:
    return memory[start : start + like.nbytes].view(like.dtype).view(like.shape)


def host_view_like(memory: Array, start: int, like: torch.Tensor) -> Array:
    dtype = DTYPES[CODES[dtype_name(like.dtype)]]
    return memory[start : start + like.nbytes].view(dtype).reshape(tuple(like.shape))


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


class Staging:
    """Only the call that has the device may use this."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pinned = torch.empty(
            STAGING_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda"
        )
        self.array = self.pinned.numpy()

    def send(
        self, payloads: Sequence[Bytes], likes: Sequence[torch.Tensor], pause: Callable[[], None]
    ) -> list[torch.Tensor]:
        """Tensors on the device with these bytes, and the dtypes and shapes of `likes`."""
        *starts, total = offsets(like.nbytes for like in likes)
        memory = torch.empty(total, dtype=torch.uint8, device=self.device)
        for low in range(0, total, STAGING_BYTES):
            if low:
                pause()
            high = min(low + STAGING_BYTES, total)
            for start, payload in zip(starts, payloads, strict=True):
                piece = np.frombuffer(payload, np.uint8)[max(low - start, 0) : max(high - start, 0)]
                self.array[max(start - low, 0) :][: len(piece)] = piece
            memory[low:high].copy_(self.pinned[: high - low])
        return [view_like(memory, start, like) for start, like in zip(starts, likes, strict=True)]

    def fetch(self, tensor: torch.Tensor, pause: Callable[[], None]) -> Array:
        fetched = np.empty(tensor.nbytes, np.uint8)
        for number, piece in enumerate(bytes_of(tensor).split(STAGING_BYTES)):
            if number:
                pause()
            self.pinned[: len(piece)].copy_(piece)
            fetched[number * STAGING_BYTES :][: len(piece)] = self.array[: len(piece)]
        return host_view_like(fetched, 0, tensor)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


class PinnedLane(SharedMemory):
    """A lane whose first bytes the GPU reads and writes itself, which saves a copy each way."""

    def __init__(self, memory: memoryview, device: torch.device) -> None:
        super().__init__(memory)
        self.pinned = torch.frombuffer(memory, dtype=torch.uint8)[: STAGING_BYTES // 2]
        self.array = self.pinned.numpy()
        self._address = self.pinned.data_ptr()
        torch.cuda.set_device(device)
        self._runtime: Any = torch.cuda.cudart()
        torch.cuda.check_error(self._runtime.cudaHostRegister(self._address, len(self.array), 0))

    def find(self, payload: Bytes) -> torch.Tensor | None:
        """The payload, if it lies in the pinned part."""
        start = np.frombuffer(payload, np.uint8).ctypes.data - self._address
        end = start + len(payload)
        return self.pinned[start:end] if start >= 0 and end <= len(self.array) else None

    def close(self) -> None:
        self._runtime.cudaHostUnregister(self._address)
