"""What a back end of the latent writers provides. Arguments arrive checked."""

from collections.abc import Sequence
from typing import Protocol, cast

import torch

from mqa_kernels.checks import checks_wait
from mqa_kernels.device import Backend, Device
from mqa_kernels.latent import write_torch
from mqa_kernels.latent.compressor import Compression, IndexTarget, Target
from mqa_kernels.latent.indexer_inputs import IndexerInputs
from mqa_kernels.latent.rotation import Rotation, Transform, check_positions
from mqa_kernels.latent.vectors import Move, dense
from mqa_kernels.planning.slots import check_slots


class WriteBackend(Protocol):
    """A token whose slot is outside the cache is skipped."""

    def move(
        self,
        moves: Sequence[Move],
        slots: torch.Tensor | None,
        transform: Transform,
        device: Device,
    ) -> None:
        """Makes one move, or two over the same tokens, in one launch."""

    def compress(
        self, step: Compression, transform: Transform, target: Target, device: Device
    ) -> None:
        """`transform` has the entries' positions. A token with no state slot is skipped."""

    def write_indexer(
        self,
        inputs: IndexerInputs,
        slots: torch.Tensor,
        rotation: Rotation,
        target: IndexTarget,
        device: Device,
    ) -> None: ...


def load(backend: Backend) -> WriteBackend:
    if backend == "torch":
        return write_torch
    # Imported late: Triton exists only on Linux, and a CPU needs none.
    from mqa_kernels.latent import write_triton

    return write_triton


def checks_values(backend: Backend) -> bool:
    return backend == "torch" or checks_wait()


def checked_backend(
    device: Device,
    requested: str | None,
    slots: torch.Tensor | None,
    capacity: int,
    rotation: Rotation | None,
) -> WriteBackend:
    """Checks the values of slots and positions first, where that costs nothing."""
    chosen = device.backend(cast(Backend | None, requested))
    if slots is not None:
        check_slots(slots, capacity, device, chosen)
    if checks_values(chosen):
        check_positions(rotation, None if slots is None else slots >= 0)
    return load(chosen)


def run_moves(
    moves: Sequence[Move], slots: torch.Tensor | None, transform: Transform, requested: str | None
) -> None:
    """The slots are those of the first move's target."""
    device, capacity = Device.of(moves[0].target.rope.device), moves[0].target.num_slots
    backend = checked_backend(device, requested, slots, capacity, transform.rotation)
    backend.move(moves, None if slots is None else dense(slots), transform, device)
