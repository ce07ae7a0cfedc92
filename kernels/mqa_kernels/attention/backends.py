"""What an attention back end provides."""

from typing import Protocol

import torch

from mqa_kernels.attention import torch_backend
from mqa_kernels.attention.cache import KVCache
from mqa_kernels.attention.plan import AttentionPlan
from mqa_kernels.attention.scoring import Scoring
from mqa_kernels.checks import Scalar
from mqa_kernels.device import Backend, Device
from mqa_kernels.planning.chunks import Pause


class AttentionBackend(Protocol):
    def attend(
        self,
        q: torch.Tensor,
        cache: KVCache,
        plan: AttentionPlan,
        scoring: Scoring,
        pause: Pause | None,
        output: torch.Tensor,
        lse: torch.Tensor,
    ) -> None:
        """Fills every row of `output` and `lse`. Calls `pause` between the chunks of long work."""

    def write(
        self,
        cache: KVCache,
        keys: torch.Tensor,
        values: torch.Tensor,
        slots: torch.Tensor,
        device: Device,
        k_descale: Scalar,
        v_descale: Scalar,
    ) -> None:
        """Converts keys and values to the cache's type, and stores them in their slots.

        A token whose slot is outside the cache is skipped.
        """


def load(backend: Backend) -> AttentionBackend:
    if backend == "torch":
        return torch_backend
    # Imported late: Triton exists only on Linux, and a CPU needs none.
    from mqa_kernels.attention import triton_backend

    return triton_backend
