"""The state of V4's compressor, and one step's work for it."""

from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from mqa_kernels.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_int,
    check_range,
    check_same_device,
    check_tensor,
    host_indices,
)
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.latent.rotation import Rotation
from mqa_kernels.latent.vectors import Vectors, check_writable
from mqa_kernels.planning.device_rows import INDEX_DTYPES

RATIOS = (4, 128)
HEAD_DIMS = (128, 512)


def overlap(ratio: int) -> int:
    """How many groups of `ratio` tokens an entry pools. A token has columns for each."""
    return 2 if ratio == 4 else 1


class CompressorState(NamedTuple):
    """Two float32 rings `[state_slots, length, width]` that hold position p in row p mod length.

    Only the last dimension must be contiguous. A new sequence needs no clearing.
    """

    kv: torch.Tensor
    gates: torch.Tensor
    """With `ape` added."""

    @staticmethod
    def ring_shape(ratio: int, head_dim: int, speculative_tokens: int = 0) -> tuple[int, int]:
        """The length and width that allow a sequence to be cut back by `speculative_tokens`."""
        check_choice("ratio", check_int("ratio", ratio, 1, 128), RATIOS)
        check_choice("head_dim", head_dim, HEAD_DIMS)
        check_int("speculative_tokens", speculative_tokens, 0, 2**20)
        return overlap(ratio) * ratio + speculative_tokens, overlap(ratio) * head_dim

    @classmethod
    def zeros(
        cls,
        state_slots: int,
        ratio: int,
        head_dim: int,
        *,
        speculative_tokens: int = 0,
        device: torch.device | str = "cpu",
    ) -> "CompressorState":
        check_int("state_slots", state_slots, 1, 2**31 - 1)
        shape = state_slots, *cls.ring_shape(ratio, head_dim, speculative_tokens)
        return cls(*(torch.zeros(shape, dtype=torch.float32, device=device) for _ in range(2)))


class IndexTarget(NamedTuple):
    cache: IndexCache
    pow2: bool

    @property
    def num_slots(self) -> int:
        return self.cache.num_slots


Target: TypeAlias = Vectors | IndexTarget


class Compression(NamedTuple):
    kv: torch.Tensor
    gates: torch.Tensor
    ape: torch.Tensor | None
    state: CompressorState
    state_slots: torch.Tensor
    slots: torch.Tensor
    rotation: Rotation
    """Has the tokens' positions."""
    ratio: int
    head_dim: int

    @property
    def span(self) -> int:
        """The tokens that an entry pools."""
        return overlap(self.ratio) * self.ratio

    @property
    def kept(self) -> int:
        """How many of a sequence's last new tokens go into the rings.

        After a cut of `length - span` tokens, the next entry may pool `span - 1` before those.
        """
        return max(self.span, self.state.kv.shape[1] - 1)

    def positions(self) -> torch.Tensor:
        """Padding gets -1."""
        positions = self.rotation.positions.long() + self.rotation.offset
        return positions.clamp(min=-1).where(self.state_slots >= 0, -1)

    def makes_entry(self) -> torch.Tensor:
        positions = self.positions()
        return (positions >= 0) & (positions % self.ratio == self.ratio - 1) & (self.slots >= 0)


def check_compression(step: Compression, device: torch.device) -> None:
    tokens, (span, width) = len(step.slots), CompressorState.ring_shape(step.ratio, step.head_dim)
    check_tensor("kv", step.kv, (tokens, width), FLOAT_DTYPES)
    check_tensor("gates", step.gates, (tokens, width), FLOAT_DTYPES)
    check_tensor("state_slots", step.state_slots, (tokens,), INDEX_DTYPES)
    if step.ape is not None:
        check_tensor("ape", step.ape, (step.ratio, width), FLOAT_DTYPES)
    rings = {"state.kv": step.state.kv, "state.gates": step.state.gates}
    check_tensor("state.kv", step.state.kv, ("state_slots", "length", width), [torch.float32])
    check_tensor("state.gates", step.state.gates, step.state.kv.shape, [torch.float32])
    check_int("the length of state.kv", step.state.kv.shape[1], span, 2**31 - 1)
    for name, ring in rings.items():
        check_writable(name, ring)
    if step.state.kv.numel() and step.state.kv.data_ptr() == step.state.gates.data_ptr():
        raise InvalidArgument("state.kv and state.gates are the same memory; each needs its own")
    check_same_device(
        device, kv=step.kv, gates=step.gates, ape=step.ape, state_slots=step.state_slots, **rings
    )


def check_sequences(step: Compression) -> None:
    """Waits for the device, and raises unless each sequence's tokens lie together and in order."""
    states = host_indices("state_slots", step.state_slots)
    check_range("state_slots", states.clip(-1), -1, len(step.state.kv) - 1)
    positions = host_indices("positions", step.positions())
    states[positions < 0] = -1
    continues = np.diff(states, prepend=-1) == 0
    starts = states[(states >= 0) & ~continues]
    if len(apart := np.flatnonzero(np.bincount(starts) > 1)):
        raise InvalidArgument(
            f"state_slots holds {apart[0]} in several places; a sequence's tokens must lie together"
        )
    gaps = np.flatnonzero((states >= 0) & continues & (np.diff(positions, prepend=0) != 1))
    if len(gaps):
        before, at = positions[gaps[0] - 1 : gaps[0] + 1] - step.rotation.offset
        raise InvalidArgument(
            f"positions[{gaps[0]}] is {at}; it must follow the {before} of the same sequence"
        )
