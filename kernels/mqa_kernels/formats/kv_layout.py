"""One block of a KV cache: its keys, its values and, if it has them, a scale for each of both.

The offset functions take integers, torch tensors or Triton tensors alike: the kernels compile them.
Their annotations are quoted because Triton would evaluate them.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

import torch

from mqa_kernels.checks import check_choice, check_int
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.floats import FP8_BY_DTYPE, SmallFloat

KVOrder: TypeAlias = Literal["plain", "shuffled", "shuffled_keys"]
Index = TypeVar("Index", int, torch.Tensor)

KV_DTYPES = (torch.bfloat16, torch.float16, *FP8_BY_DTYPE)


@dataclass(frozen=True, kw_only=True)
class KVLayout:
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: torch.dtype = torch.bfloat16
    order: KVOrder = "plain"
    """With x elements to 16 bytes, a block's keys and values are laid out as:

    plain          [token, head, dim]              [token, head, dim]
    shuffled       [head, dim / x, token, x]       [head, token / x, dim, x]
    shuffled_keys  [head, dim / x, token, x]       [head, dim, token]
    """
    token_scales: bool = False
    """Every FP8 key and value has a float32 scale of its own, laid out as [head, token]."""

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, KV_DTYPES)
        check_choice("layout", self.order, ("plain", "shuffled", "shuffled_keys"))
        check_int("kv_heads", self.kv_heads, 1, 256)
        check_int("head_dim", self.head_dim, 32, 256)
        check_choice("head_dim", self.head_dim, (32, 64, 128, 256))
        check_int("block_size", self.block_size, 16, 1024, multiple_of=16)
        if self.token_scales and not self.fp8:
            raise InvalidArgument(f"token_scales needs an FP8 cache; dtype is {self.dtype}")

    @property
    def fp8(self) -> SmallFloat | None:
        return FP8_BY_DTYPE.get(self.dtype)

    @property
    def pack(self) -> int:
        """Elements in 16 bytes."""
        return 16 // self.dtype.itemsize

    @property
    def vectors(self) -> int:
        """Keys in a block, over all heads."""
        return self.block_size * self.kv_heads

    @property
    def block_bytes(self) -> int:
        return 2 * self.vectors * (self.head_dim * self.dtype.itemsize + 4 * self.token_scales)


def default_block_size(dtype: torch.dtype) -> int:
    return 128 // dtype.itemsize


def key_offset(layout: "KVLayout", head: "Index", token: "Index", dim: "Index") -> "Index":
    if layout.order == "plain":
        offset = (token * layout.kv_heads + head) * layout.head_dim + dim
    else:
        strip = head * (layout.head_dim // layout.pack) + dim // layout.pack
        offset = (strip * layout.block_size + token) * layout.pack + dim % layout.pack
    return offset


def value_offset(layout: "KVLayout", head: "Index", token: "Index", dim: "Index") -> "Index":
    if layout.order == "plain":
        offset = (token * layout.kv_heads + head) * layout.head_dim + dim
    elif layout.order == "shuffled":
        strip = head * (layout.block_size // layout.pack) + token // layout.pack
        offset = (strip * layout.head_dim + dim) * layout.pack + token % layout.pack
    else:
        offset = (head * layout.head_dim + dim) * layout.block_size + token
    return offset


def scale_offset(layout: "KVLayout", head: "Index", token: "Index") -> "Index":
    return head * layout.block_size + token
