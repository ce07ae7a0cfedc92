"""What the kernels require of the memory behind a cache."""

from collections.abc import Sequence

import torch

from mqa_kernels.checks import check_int, check_tensor
from mqa_kernels.errors import InvalidArgument

MAX_BLOCK_SIZE = 8192


def check_part(
    name: str, part: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, alignment: int
) -> None:
    """`part` must have a row for each block, contiguous and `alignment` bytes aligned."""
    check_tensor(name, part, shape, [dtype])
    offsets = (part.storage_offset() * dtype.itemsize, part.stride(0) * dtype.itemsize)
    if not part[:1].is_contiguous() or any(offset % alignment for offset in offsets):
        raise InvalidArgument(
            f"{name} has strides {part.stride()} and offset {part.storage_offset()}; "
            f"each block must be contiguous and {alignment}-byte aligned"
        )


def check_blocks(blocks: torch.Tensor, block_bytes: int) -> None:
    check_tensor("blocks", blocks, ("num_blocks", block_bytes), [torch.uint8])
    check_part("blocks", blocks, blocks.shape, torch.uint8, alignment=4)


def zero_blocks(num_blocks: int, block_bytes: int, device: torch.device | str) -> torch.Tensor:
    check_int("num_blocks", num_blocks, 1, 2**31 - 1)
    return torch.zeros((num_blocks, block_bytes), dtype=torch.uint8, device=device)
