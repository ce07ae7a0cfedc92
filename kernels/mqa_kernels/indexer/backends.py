"""What an indexer back end provides."""

from typing import Protocol

import torch

from mqa_kernels.device import Backend, Device
from mqa_kernels.indexer import torch_backend
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.segments import Ranges, Selection
from mqa_kernels.planning.chunks import Pause
from mqa_kernels.planning.plan import Work


class IndexerBackend(Protocol):
    def logits(
        self,
        q: torch.Tensor,
        q_scales: torch.Tensor | None,
        weights: torch.Tensor,
        cache: IndexCache,
        work: Work,
        pause: Pause | None,
        out: torch.Tensor,
    ) -> None:
        """Stores the logits inside each row's range, and nothing else. Pauses between chunks."""

    def mask(self, work: Work, out: torch.Tensor) -> None:
        """Stores -inf outside each row's range."""

    def write(
        self,
        cache: IndexCache,
        keys: torch.Tensor,
        slots: torch.Tensor | None,
        device: Device,
        *,
        pow2: bool,
        floor: float,
    ) -> None:
        """Quantises keys into their slots, or into the first slots if there are none.

        A key whose slot is outside the cache is skipped.
        """

    def gather(
        self,
        cache: IndexCache,
        tables: torch.Tensor,
        offsets: torch.Tensor,
        keys: torch.Tensor,
        scales: torch.Tensor,
    ) -> None:
        """Copies sequence b's keys, as bytes, and their scales to the rows from `offsets[b]`."""

    def top_k(self, logits: torch.Tensor, ranges: Ranges, result: Selection) -> None:
        """Fills `result`."""


def load(backend: Backend) -> IndexerBackend:
    if backend == "torch":
        return torch_backend
    # Imported late: Triton exists only on Linux, and a CPU needs none.
    from mqa_kernels.indexer import triton_backend

    return triton_backend
