"""One block of a latent cache.

A token is one vector that all heads share: the key. Its first 512 elements are also the value.
A key of 576 is 512 latent elements and then 64 of RoPE. V4's key of 512 ends in its 64 of RoPE.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

from mqa_kernels.checks import check_choice, check_int
from mqa_kernels.formats.blocks import MAX_BLOCK_SIZE
from mqa_kernels.formats.floats import E4M3FN, E4M3FNUZ, FP8_BY_DTYPE, SmallFloat

LatentFormat: TypeAlias = Literal[
    "bfloat16",
    "float16",
    "fp8_e4m3fn",
    "fp8_e4m3fnuz",
    "fp8_656",
    "bfloat16_512",
    "float16_512",
    "fp8_512",
    "fp8_512_fnuz",
    "fp8_584",
    "fp8_584_fnuz",
    "fp8_544",
    "fp8_544_fnuz",
]

VALUE_DIM = 512
ROPE_DIM = 64


@dataclass(frozen=True)
class Token:
    """A token's data is its codes, then any scales that are inline, then any bfloat16 RoPE."""

    head_dim: int
    dtype: torch.dtype
    codes: int
    """How many of the first elements are stored as `dtype`. The rest are bfloat16."""
    group: int = 0
    """Codes that share a scale, or 0 if there are no scales."""
    scale_dtype: torch.dtype = torch.float32
    """uint8 stands for E8M0: the byte e is worth 2 ** (e - 127)."""
    has_inline_scales: bool = False
    """Otherwise the scales of all tokens follow the data of the whole block."""

    @property
    def scale_bytes(self) -> int:
        """The 584-byte token has seven scales, and room for eight."""
        return VALUE_DIM // self.group * self.scale_dtype.itemsize if self.group else 0

    @property
    def code_bytes(self) -> int:
        return self.codes * self.dtype.itemsize

    @property
    def data_bytes(self) -> int:
        rope_bytes = 2 * (self.head_dim - self.codes)
        return self.code_bytes + self.scale_bytes * self.has_inline_scales + rope_bytes


TOKENS: dict[LatentFormat, Token] = {
    "bfloat16": Token(576, torch.bfloat16, 576),
    "float16": Token(576, torch.float16, 576),
    "fp8_e4m3fn": Token(576, E4M3FN.dtype, 576),
    "fp8_e4m3fnuz": Token(576, E4M3FNUZ.dtype, 576),
    "fp8_656": Token(576, E4M3FN.dtype, 512, group=128, has_inline_scales=True),
    "bfloat16_512": Token(512, torch.bfloat16, 512),
    "float16_512": Token(512, torch.float16, 512),
    "fp8_512": Token(512, E4M3FN.dtype, 512),
    "fp8_512_fnuz": Token(512, E4M3FNUZ.dtype, 512),
    "fp8_584": Token(512, E4M3FN.dtype, 448, group=64, scale_dtype=torch.uint8),
    "fp8_584_fnuz": Token(512, E4M3FNUZ.dtype, 448, group=64, scale_dtype=torch.uint8),
    "fp8_544": Token(512, E4M3FN.dtype, 512, group=64),
    "fp8_544_fnuz": Token(512, E4M3FNUZ.dtype, 512, group=64),
}


@dataclass(frozen=True, kw_only=True)
class LatentLayout:
    format: LatentFormat = "bfloat16"
    block_size: int = 64

    def __post_init__(self) -> None:
        check_choice("format", self.format, TOKENS)
        check_int("block_size", self.block_size, 1, MAX_BLOCK_SIZE)

    @property
    def token(self) -> Token:
        return TOKENS[self.format]

    @property
    def head_dim(self) -> int:
        return self.token.head_dim

    @property
    def fp8(self) -> SmallFloat | None:
        return FP8_BY_DTYPE.get(self.token.dtype)

    @property
    def takes_descale(self) -> bool:
        """Whether it is FP8 with one scale for the whole tensor, which the caller keeps."""
        return self.fp8 is not None and not self.token.group

    @property
    def data_bytes(self) -> int:
        return self.block_size * self.token.data_bytes

    @property
    def scale_bytes(self) -> int:
        """Of the scales that follow a block's data."""
        return 0 if self.token.has_inline_scales else self.block_size * self.token.scale_bytes

    @property
    def block_bytes(self) -> int:
        """FlashMLA pads a block of 584-byte tokens to a multiple of 576."""
        unit = self.token.data_bytes if self.token.scale_dtype == torch.uint8 else 1
        return -(-(self.data_bytes + self.scale_bytes) // unit) * unit
