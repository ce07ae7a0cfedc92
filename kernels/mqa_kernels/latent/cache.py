"""One layer of a latent cache."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from mqa_kernels.checks import check_same_device
from mqa_kernels.device import Device
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.blocks import check_blocks, check_part, zero_blocks
from mqa_kernels.formats.floats import decode_e8m0
from mqa_kernels.formats.latent_layout import LatentLayout


class Fields(NamedTuple):
    """Views `[num_blocks, block_size, n]` of what a token holds. A field that it lacks is empty."""

    codes: torch.Tensor
    """In the format's dtype, but FP8 as uint8."""
    scales: torch.Tensor
    rope: torch.Tensor
    """bfloat16: the elements that follow the codes."""


@dataclass(frozen=True)
class LatentCache:
    """Views of the caller's memory, one row to a block. Blocks may lie any distance apart."""

    layout: LatentLayout
    data: torch.Tensor
    """uint8 `[num_blocks, layout.data_bytes]`"""
    scales: torch.Tensor | None = None
    """uint8 `[num_blocks, layout.scale_bytes]`, for a format whose scales follow its data."""
    _whole: list[torch.Tensor] = field(default_factory=list, init=False, repr=False, compare=False)
    """The tensor that `from_blocks` was given, if any."""

    def __post_init__(self) -> None:
        layout, blocks = self.layout, self.num_blocks
        check_part("data", self.data, (blocks, layout.data_bytes), torch.uint8, alignment=16)
        if self.scales is not None:
            check_part("scales", self.scales, (blocks, layout.scale_bytes), torch.uint8, 4)
            check_same_device(self.data.device, scales=self.scales)
        elif layout.scale_bytes:
            raise InvalidArgument(f"scales is None; a {layout.format} cache must have them")

    @classmethod
    def from_blocks(cls, layout: LatentLayout, blocks: torch.Tensor) -> "LatentCache":
        """Wraps uint8 `[num_blocks, layout.block_bytes]`, with or without a block's padding."""
        used = layout.data_bytes + layout.scale_bytes
        check_blocks(blocks, used if blocks.shape[-1:] == (used,) else layout.block_bytes)
        scales = blocks[:, layout.data_bytes : used] if layout.scale_bytes else None
        cache = cls(layout, blocks[:, : layout.data_bytes], scales)
        cache._whole.append(blocks)
        return cache

    @classmethod
    def zeros(
        cls, layout: LatentLayout, num_blocks: int, device: torch.device | str = "cpu"
    ) -> "LatentCache":
        return cls.from_blocks(layout, zero_blocks(num_blocks, layout.block_bytes, device))

    @property
    def num_blocks(self) -> int:
        return len(self.data)

    @property
    def num_slots(self) -> int:
        return self.num_blocks * self.layout.block_size

    @property
    def device(self) -> Device:
        return Device.of(self.data.device)

    def gather(self, slots: torch.Tensor) -> torch.Tensor:
        """float32 keys `[*slots.shape, head_dim]`. A per-tensor descale is left to the caller."""
        layout, token = self.layout, self.layout.token
        places = slots // layout.block_size, slots % layout.block_size
        codes, scales, rope = (view[places] for view in fields_of(self))
        keys = codes.view(token.dtype).float()
        if token.group:
            factors = decode_e8m0(scales) if scales.dtype == torch.uint8 else scales
            keys *= factors.repeat_interleave(token.group, dim=-1)[..., : token.codes]
        return torch.cat([keys, rope.float()], dim=-1)


def fields_of(cache: LatentCache) -> Fields:
    layout, token = cache.layout, cache.layout.token
    tokens = cache.data.unflatten(1, (layout.block_size, token.data_bytes))
    rope_at = token.code_bytes + token.scale_bytes * token.has_inline_scales
    codes, scales, rope = tokens.tensor_split([token.code_bytes, rope_at], dim=2)
    if cache.scales is not None and layout.scale_bytes:
        scales = cache.scales.unflatten(1, (layout.block_size, token.scale_bytes))
    return Fields(
        codes if layout.fp8 else codes.view(token.dtype),
        scales.view(token.scale_dtype),
        rope.view(torch.bfloat16),
    )


def operands(cache: LatentCache) -> tuple[str, int, torch.Tensor, torch.Tensor | None]:
    """The cache as an operator takes it: with one tensor where there is one, as an index cache."""
    tensors = (cache._whole[0], None) if cache._whole else (cache.data, cache.scales)
    return cache.layout.format, cache.layout.block_size, *tensors


def from_operands(
    format: str, block_size: int, data: torch.Tensor, scales: torch.Tensor | None
) -> LatentCache:
    layout = LatentLayout(format=format, block_size=block_size)  # type: ignore[arg-type]
    if scales is None:
        return LatentCache.from_blocks(layout, data)
    return LatentCache(layout, data, scales)
