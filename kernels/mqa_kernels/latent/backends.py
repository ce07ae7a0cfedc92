"""What a back end of latent attention provides."""

from collections.abc import Sequence
from typing import Protocol

import torch

from mqa_kernels.device import Backend
from mqa_kernels.latent import torch_backend
from mqa_kernels.latent.cache import LatentCache
from mqa_kernels.latent.call import PackedTables, Results
from mqa_kernels.latent.key_list import KeyList
from mqa_kernels.latent.plan import LatentPlan, SparseLaunch
from mqa_kernels.latent.scoring import LatentScoring
from mqa_kernels.planning.chunks import Pause


class LatentBackend(Protocol):
    """Both fill every row of the results, and call `pause` between the chunks of long work."""

    def dense(
        self,
        results: Results,
        q: torch.Tensor,
        cache: LatentCache,
        plan: LatentPlan,
        scoring: LatentScoring,
        pause: Pause | None,
        tables: PackedTables | None,
    ) -> None: ...

    def sparse(
        self,
        results: Results,
        q: torch.Tensor,
        lists: Sequence[KeyList],
        scoring: LatentScoring,
        how: SparseLaunch,
        pause: Pause | None,
    ) -> None: ...


def load(backend: Backend) -> LatentBackend:
    if backend == "torch":
        return torch_backend
    # Imported late: Triton exists only on Linux, and a CPU needs none.
    from mqa_kernels.latent import triton_backend

    return triton_backend
