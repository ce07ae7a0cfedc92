"""One layer of an indexer's key cache."""

from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from mqa_kernels.checks import check_same_device, check_tensor
from mqa_kernels.device import Device
from mqa_kernels.formats.blocks import check_blocks, check_part, zero_blocks
from mqa_kernels.formats.floats import FP8_BY_DTYPE
from mqa_kernels.formats.index_layout import (
    FORMAT_BY_DTYPE,
    IndexLayout,
    scale_offset,
    value_offset,
)
from mqa_kernels.planning.rows import CONTIGUOUS_BLOCK

_Places: TypeAlias = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class IndexCache:
    """Views of the caller's memory, one row to a block. Blocks may lie any distance apart."""

    layout: IndexLayout
    values: torch.Tensor
    """uint8 `[num_blocks, layout.value_bytes]`"""
    scales: torch.Tensor
    """float32 `[num_blocks, block_size]`, or for FP4 uint8 `[num_blocks, block_size * 4]`"""
    _whole: list[torch.Tensor] = field(default_factory=list, init=False, repr=False, compare=False)
    """The tensor that `from_blocks` was given, if any."""

    def __post_init__(self) -> None:
        layout, blocks = self.layout, self.num_blocks
        scales = layout.block_size * layout.scales_per_key
        alignment = 16 if layout.shuffled else 4
        check_part("values", self.values, (blocks, layout.value_bytes), torch.uint8, alignment)
        check_part("scales", self.scales, (blocks, scales), layout.scale_dtype, 4)
        check_same_device(self.values.device, scales=self.scales)

    @classmethod
    def from_blocks(cls, layout: IndexLayout, blocks: torch.Tensor) -> "IndexCache":
        """Wraps uint8 `[num_blocks, layout.block_bytes]`: the bytes of AITER and DeepGEMM."""
        check_blocks(blocks, layout.block_bytes)
        values, scales = blocks.tensor_split([layout.value_bytes], dim=1)
        cache = cls(layout, values, scales.view(layout.scale_dtype))
        cache._whole.append(blocks)
        return cache

    @classmethod
    def zeros(
        cls, layout: IndexLayout, num_blocks: int, device: torch.device | str = "cpu"
    ) -> "IndexCache":
        return cls.from_blocks(layout, zero_blocks(num_blocks, layout.block_bytes, device))

    @classmethod
    def contiguous(cls, keys: torch.Tensor, key_scales: torch.Tensor) -> "IndexCache":
        """Quantised keys laid end to end, for `Rows.contiguous`. Copied unless n is 64·m.

        FP8 keys `[n, head_dim]` have float32 scales `[n]`. FP4 keys, uint8 `[n, head_dim / 2]`,
        have uint8 scales `[n, 4]`.
        """
        check_tensor("keys", keys, ("keys", "head_dim"), FORMAT_BY_DTYPE)
        fp8 = keys.dtype in FP8_BY_DTYPE
        layout = IndexLayout(
            format=FORMAT_BY_DTYPE[keys.dtype],
            head_dim=keys.shape[1] * (1 if fp8 else 2),
            block_size=CONTIGUOUS_BLOCK,
        )
        scales_shape = (len(keys),) if fp8 else (len(keys), 4)
        check_tensor("key_scales", key_scales, scales_shape, [layout.scale_dtype])
        blocks = max(1, -(-len(keys) // CONTIGUOUS_BLOCK))

        def in_blocks(part: torch.Tensor) -> torch.Tensor:
            if missing := blocks * CONTIGUOUS_BLOCK - len(part):
                part = torch.cat([part, part.new_zeros((missing, *part.shape[1:]))])
            return part.contiguous().view(blocks, -1)

        return cls(layout, in_blocks(keys.view(torch.uint8)), in_blocks(key_scales))

    @property
    def num_blocks(self) -> int:
        return len(self.values)

    @property
    def num_slots(self) -> int:
        return self.num_blocks * self.layout.block_size

    @property
    def device(self) -> Device:
        return Device.of(self.values.device)

    def gather(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The bytes `[n, key_bytes]` and scales `[n, scales_per_key]` of keys, in natural order."""
        values, scales = self._places(slots)
        return self.values[values], self.scales[scales]

    def scatter(self, slots: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
        """The inverse of `gather`."""
        value_places, scale_places = self._places(slots)
        self.values[value_places], self.scales[scale_places] = codes, scales

    def _places(self, slots: torch.Tensor) -> tuple[_Places, _Places]:
        layout = self.layout
        block, token = slots[:, None] // layout.block_size, slots[:, None] % layout.block_size
        byte = torch.arange(layout.key_bytes, device=slots.device)
        group = torch.arange(layout.scales_per_key, device=slots.device)
        return (block, value_offset(layout, token, byte)), (
            block,
            scale_offset(layout, token, group),
        )


def operands(cache: IndexCache) -> tuple[torch.Tensor, torch.Tensor | None]:
    """An operator gets one tensor where there is one.

    `torch.compile` refuses to write to two views of it that differ in dtype, and otherwise copies
    the second at every call.
    """
    return (cache._whole[0], None) if cache._whole else (cache.values, cache.scales)


def from_operands(
    layout: IndexLayout, values: torch.Tensor, scales: torch.Tensor | None
) -> IndexCache:
    if scales is None:
        return IndexCache.from_blocks(layout, values)
    return IndexCache(layout, values, scales)


def reorder_blocks(blocks: torch.Tensor, source: IndexLayout, target: IndexLayout) -> torch.Tensor:
    """Converts blocks between the plain and the shuffled order of one format."""
    if source == target:
        return blocks
    order = torch.empty(source.block_bytes, dtype=torch.int64, device=blocks.device)
    order[_natural_order(target, blocks.device)] = _natural_order(source, blocks.device)
    return blocks[:, order]


def _natural_order(layout: IndexLayout, device: torch.device) -> torch.Tensor:
    """The offset in a block of each byte of each key, scales included."""
    token = torch.arange(layout.block_size, device=device)[:, None]
    byte, size = torch.arange(layout.key_bytes, device=device), layout.scale_dtype.itemsize
    scales = scale_offset(layout, token, byte[:4] // size) * size + byte[:4] % size
    return torch.cat([value_offset(layout, token, byte), layout.value_bytes + scales], dim=1)
