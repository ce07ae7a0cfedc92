"""Compressor caches. A block is the state that one of V4's compressors keeps for one sequence."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

import torch

from mqa_kernels import CompressorState, Device, InvalidArgument
from mqa_kernels.checks import check_int
from mqa_server.caches.spec import Spec
from mqa_server.operations.family import Family

MAX_SPECULATIVE_TOKENS = 1024


class RingLayout(NamedTuple):
    """A block is two float32 rings of this shape, and counts as one slot."""

    length: int
    width: int
    head_dim: int
    block_size: int = 1

    @property
    def block_bytes(self) -> int:
        return 2 * 4 * self.length * self.width


class Rings(NamedTuple):
    state: CompressorState
    num_slots: int
    device: Device


@dataclass(frozen=True, kw_only=True)
class CompressorSpec(Spec):
    kind = "compressor"
    noun = "a compressor cache"
    holds_state = True

    ratio: int
    head_dim: int = 512
    speculative_tokens: int = 0

    @cached_property
    def block_layout(self) -> RingLayout:
        check_int("speculative_tokens", self.speculative_tokens, 0, MAX_SPECULATIVE_TOKENS)
        shape = CompressorState.ring_shape(self.ratio, self.head_dim, self.speculative_tokens)
        return RingLayout(*shape, self.head_dim)

    @property
    def token_shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def wrap(self, blocks: torch.Tensor) -> Rings:
        rings = blocks.view(torch.float32).unflatten(1, (2, *self.block_layout[:2]))
        return Rings(CompressorState(*rings.unbind(1)), len(blocks), Device.of(blocks.device))


def _refuse(*_: object) -> NoReturn:
    raise InvalidArgument("cache is a compressor cache, whose only kernels are those of v4_attend")


FAMILY = Family(
    spec=CompressorSpec,
    operations=(),
    prepare_write=_refuse,
    shape_options=(),
    row_types=_refuse,
    usual_spec={"ratio": 4},
)
