"""Floats of eight and four bits."""

from dataclasses import dataclass
from itertools import pairwise

import torch


@dataclass(frozen=True)
class SmallFloat:
    """A float format without infinities."""

    name: str
    dtype: torch.dtype
    bits: int
    mantissa_bits: int
    bias: int
    largest: float
    has_negative_zero: bool
    """In FP8 without one, its code is the only NaN. With one, all magnitude bits set is NaN."""

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        """Rounds to the nearest code, ties to even, saturating. Returns bytes."""
        return values.float().clamp(-self.largest, self.largest).to(self.dtype).view(torch.uint8)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return codes.view(self.dtype).float()


class PackedFloat4(SmallFloat):
    """E2M1, two to a byte, the even element in the low nibble."""

    MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        codes = values.signbit().to(torch.uint8) * 8
        magnitudes = values.float().abs()
        for lower, (below, above) in enumerate(pairwise(self.MAGNITUDES)):
            tie = (below + above) / 2
            codes += magnitudes >= tie if lower % 2 else magnitudes > tie
        return codes[..., ::2] | codes[..., 1::2] << 4

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        magnitudes = torch.tensor(self.MAGNITUDES, device=codes.device)
        nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
        return torch.cat([magnitudes, -magnitudes])[nibbles.long()]


E2M1 = PackedFloat4("mxfp4", torch.uint8, 4, 1, 1, 6.0, has_negative_zero=True)
E4M3FN = SmallFloat("fp8_e4m3fn", torch.float8_e4m3fn, 8, 3, 7, 448.0, has_negative_zero=True)
E4M3FNUZ = SmallFloat(
    "fp8_e4m3fnuz", torch.float8_e4m3fnuz, 8, 3, 8, 240.0, has_negative_zero=False
)

FP8_BY_DTYPE = {flavour.dtype: flavour for flavour in (E4M3FN, E4M3FNUZ)}

MX_GROUP = 32
"""Elements that share one E8M0 scale."""
E8M0_ONE = 127
E8M0_NAN = 255


def dtype_named(name: str) -> torch.dtype:
    """Takes PyTorch's names, and `fp8_` for its `float8_`."""
    dtype: torch.dtype = getattr(torch, name.replace("fp8_", "float8_"))
    return dtype


def decode_e8m0(exponents: torch.Tensor) -> torch.Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()
