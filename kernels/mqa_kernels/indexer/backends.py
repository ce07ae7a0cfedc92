"""What an indexer back end provides."""

from typing import Protocol

import torch

from mqa_kernels.device import Backend, Device
from mqa_kernels.indexer import torch_backend
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.plan import LogitsPlan
from mqa_kernels.indexer.top_k_plan import Selection, TopKPlan
from mqa_kernels.planning.chunks import Pause


class IndexerBackend(Protocol):
    def logits(
        self,
        q: torch.Tensor,
        q_scales: torch.Tensor | None,
        weights: torch.Tensor,
        cache: IndexCache,
        plan: LogitsPlan,
        pause: Pause | None,
        out: torch.Tensor,
    ) -> None:
        """Stores the logits inside each row's range, and nothing else. Pauses between runs."""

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
        """Quantises keys into their slots, or into the first slots if there are none."""

    def top_k(self, logits: torch.Tensor, plan: TopKPlan, result: Selection) -> None:
        """Fills `result`."""


def load(backend: Backend) -> IndexerBackend:
    if backend == "torch":
        return torch_backend
    # Imported late: Triton exists only on Linux, and a CPU needs none.
    from mqa_kernels.indexer import triton_backend

    return triton_backend
