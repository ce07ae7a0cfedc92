"""Copies between host and device, through pinned memory that every call reuses."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes  # noqa: F401  It gives NumPy the names of bfloat16 and FP8.
import numpy as np
import numpy.typing as npt
import torch

Array: TypeAlias = npt.NDArray[Any]
Bytes: TypeAlias = Any
"""bytes, a memoryview or a flat uint8 array."""

STAGING_BYTES = 4 << 20
"""Larger copies go in chunks of this size, between which other calls may run."""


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


class Staging:
    """Only the call that holds the device may use this."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pinned = torch.empty(
            STAGING_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda"
        )
        self.array = self.pinned.numpy()

    def send(
        self, payloads: Sequence[Bytes], types: Sequence[TensorType], pause: Callable[[], None]
    ) -> list[torch.Tensor]:
        """Tensors on the device, with these bytes and types."""
        *starts, total = offsets(kind.nbytes for kind in types)
        memory = torch.empty(total, dtype=torch.uint8, device=self.device)
        for low in range(0, total, STAGING_BYTES):
            if low:
                pause()
            high = min(low + STAGING_BYTES, total)
            for start, payload in zip(starts, payloads, strict=True):
                chunk = np.frombuffer(payload, np.uint8)[max(low - start, 0) : max(high - start, 0)]
                self.array[max(start - low, 0) :][: len(chunk)] = chunk
            memory[low:high].copy_(self.pinned[: high - low])
        return [kind.view(memory, start) for start, kind in zip(starts, types, strict=True)]

    def fetch(self, tensor: torch.Tensor, pause: Callable[[], None]) -> Array:
        fetched = np.empty(tensor.nbytes, np.uint8)
        for number, chunk in enumerate(bytes_of(tensor).split(STAGING_BYTES)):
            if number:
                pause()
            self.pinned[: len(chunk)].copy_(chunk)
            fetched[number * STAGING_BYTES :][: len(chunk)] = self.array[: len(chunk)]
        return host_view(fetched, 0, tensor)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
