"""What a back end of the latent writers provides. Arguments arrive checked."""

from collections.abc import Sequence
from typing import Protocol, cast

import torch

from mqa_kernels.checks import checks_wait
from mqa_kernels.device import Backend, Device
from mqa_kernels.latent import write_torch
from mqa_kernels.latent.compressor import Compression, Target
from mqa_kernels.latent.rotation import Transform, check_positions
from mqa_kernels.latent.vectors import Move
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


def load(backend: Backend) -> WriteBackend:
    if backend == "torch":
        return write_torch
    # Imported late: Triton exists only on Linux, and a CPU needs none.
    from mqa_kernels.latent import write_triton

    return write_triton


def checks_values(backend: Backend) -> bool:
    return backend == "torch" or checks_wait()


def run_moves(
    moves: Sequence[Move], slots: torch.Tensor | None, transform: Transform, backend: str | None
) -> None:
    """Checks slots and positions where that costs nothing. The slots are the first move's."""
    device = Device.of(moves[0].target.rope.device)
    chosen = device.backend(cast(Backend | None, backend))
    if slots is not None:
        check_slots(slots, moves[0].target.num_slots, device, chosen)
        slots = slots.contiguous()
    if checks_values(chosen):
        check_positions(transform.rotation, None if slots is None else slots >= 0)
    load(chosen).move(moves, slots, transform, device)
