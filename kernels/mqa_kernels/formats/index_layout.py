"""One block of an indexer cache: the values of its keys, then four bytes of scales for each.

An FP8 key has one float32 scale. An FP4 key has an E8M0 byte for each 32 elements, padded to four.

The offset functions take integers, torch tensors or Triton tensors alike: the kernels compile them.
Their annotations are quoted because Triton would evaluate them.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

import torch

from mqa_kernels.checks import check_choice, check_int
from mqa_kernels.formats.blocks import MAX_BLOCK_SIZE
from mqa_kernels.formats.floats import E2M1, E4M3FN, E4M3FNUZ, MX_GROUP, SmallFloat, decode_e8m0

IndexFormat: TypeAlias = Literal["fp8_e4m3fn", "fp8_e4m3fnuz", "mxfp4"]
Index = TypeVar("Index", int, torch.Tensor)

ELEMENTS = {element.name: element for element in (E4M3FN, E4M3FNUZ, E2M1)}
FORMAT_BY_DTYPE: dict[torch.dtype, IndexFormat] = {
    E4M3FN.dtype: "fp8_e4m3fn",
    E4M3FNUZ.dtype: "fp8_e4m3fnuz",
    E2M1.dtype: "mxfp4",
}


@dataclass(frozen=True, kw_only=True)
class IndexLayout:
    format: IndexFormat = "fp8_e4m3fn"
    head_dim: int = 128
    block_size: int = 64
    shuffled: bool = False
    """AITER's preshuffled order, as against DeepGEMM's plain one."""

    def __post_init__(self) -> None:
        check_choice("format", self.format, ELEMENTS)
        check_int("head_dim", self.head_dim, 32, 128, multiple_of=MX_GROUP if self.fp4 else 16)
        check_int("block_size", self.block_size, 1, MAX_BLOCK_SIZE)
        if self.shuffled and self.fp4:
            check_choice("block_size of a shuffled mxfp4 cache", self.block_size, [64])
            check_choice("head_dim of a shuffled mxfp4 cache", self.head_dim, [128])
        elif self.shuffled:
            check_int(
                "block_size of a shuffled cache",
                self.block_size,
                16,
                MAX_BLOCK_SIZE,
                multiple_of=16,
            )

    @property
    def element(self) -> SmallFloat:
        return ELEMENTS[self.format]

    @property
    def fp4(self) -> bool:
        return self.format == "mxfp4"

    @property
    def key_bytes(self) -> int:
        return self.head_dim * self.element.bits // 8

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.uint8 if self.fp4 else torch.float32

    @property
    def scales_per_key(self) -> int:
        return 4 // self.scale_dtype.itemsize

    @property
    def value_bytes(self) -> int:
        return self.block_size * self.key_bytes

    @property
    def block_bytes(self) -> int:
        return self.value_bytes + self.block_size * 4


def value_offset(layout: "IndexLayout", token: "Index", byte: "Index") -> "Index":
    """Where a byte of a key lies among its block's values."""
    if not layout.shuffled:
        offset = token * layout.key_bytes + byte
    elif layout.fp4:
        offset = (byte // 16 * 64 + token) * 16 + byte % 16
    else:
        offset = (token // 16 * layout.key_bytes + byte // 16 * 16 + token % 16) * 16 + byte % 16
    return offset


def scale_offset(layout: "IndexLayout", token: "Index", group: "Index") -> "Index":
    """Where a scale of a key lies among its block's scales."""
    if layout.shuffled and layout.fp4:
        offset = group * 64 + token % 16 * 4 + token // 16
    else:
        offset = token * layout.scales_per_key + group
    return offset


def dequantize(element: SmallFloat, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """float64 vectors from their bytes `[..., key_bytes]` and scales `[..., scales_per_key]`."""
    values = element.decode(codes).double()
    if element != E2M1:
        return values * scales
    return values * decode_e8m0(scales).repeat_interleave(MX_GROUP, dim=-1)[..., : values.shape[-1]]
