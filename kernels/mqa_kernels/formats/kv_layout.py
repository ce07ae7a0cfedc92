"""One block of a KV cache: its keys, its values and, if it has them, a scale for each of both.

The offset functions take integers, torch tensors or Triton tensors alike: the kernels compile them.
Their annotations are quoted because Triton would evaluate them.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

import torch

from mqa_kernels.checks import check_choice, check_int
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.blocks import MAX_BLOCK_SIZE
from mqa_kernels.formats.floats import FP8_BY_DTYPE, SmallFloat

KVOrder: TypeAlias = Literal["plain", "shuffled", "shuffled_keys"]
Index = TypeVar("Index", int, torch.Tensor)

KV_DTYPES = (torch.bfloat16, torch.float16, *FP8_BY_DTYPE)


@dataclass(frozen=True, kw_only=True)
class KVStrides:
    """In elements, for blocks that are views of an engine's own tensors. 0 means no gaps."""

    key_token: int = 0
    key_head: int = 0
    value_token: int = 0
    value_head: int = 0
    """These four are for the plain order alone."""
    scale_head: int = 0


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
    value_head_dim: int | None = None
    """None for `head_dim`."""
    strides: KVStrides = KVStrides()

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, KV_DTYPES)
        check_choice("layout", self.order, ("plain", "shuffled", "shuffled_keys"))
        check_int("kv_heads", self.kv_heads, 1, 256)
        check_int("head_dim", self.head_dim, 32, 256, multiple_of=16)
        check_int("value_head_dim", self.value_dim, 32, 256, multiple_of=16)
        step = 1 if self.order == "plain" else 16
        check_int("block_size", self.block_size, step, MAX_BLOCK_SIZE, multiple_of=step)
        for name, stride in vars(self.strides).items():
            step = 1 if name == "scale_head" else self.pack
            check_int(f"the stride {name}", stride, 0, 2**31 - 1, multiple_of=step)
        check_int("the span of a block in elements", max(block_spans(self)), 1, 2**31 - 1)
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
        elements = self.head_dim + self.value_dim
        return self.vectors * (elements * self.dtype.itemsize + 8 * self.token_scales)

    @property
    def value_dim(self) -> int:
        return self.head_dim if self.value_head_dim is None else self.value_head_dim


def block_spans(layout: KVLayout) -> tuple[int, int, int]:
    """From the first to the last element of a block's keys, of its values and of their scales."""
    last = layout.kv_heads - 1, layout.block_size - 1
    return (
        key_offset(layout, *last, layout.head_dim - 1) + 1,
        value_offset(layout, *last, layout.value_dim - 1) + 1,
        scale_offset(layout, *last) + 1,
    )


def default_block_size(dtype: torch.dtype) -> int:
    return 128 // dtype.itemsize


def key_offset(layout: "KVLayout", head: "Index", token: "Index", dim: "Index") -> "Index":
    if layout.order != "plain":
        strip = head * (layout.head_dim // layout.pack) + dim // layout.pack
        offset = (strip * layout.block_size + token) * layout.pack + dim % layout.pack
    elif layout.strides.key_token > 0:
        offset = token * layout.strides.key_token + head * layout.strides.key_head + dim
    else:
        offset = (token * layout.kv_heads + head) * layout.head_dim + dim
    return offset


def value_offset(layout: "KVLayout", head: "Index", token: "Index", dim: "Index") -> "Index":
    if layout.order == "shuffled":
        strip = head * (layout.block_size // layout.pack) + token // layout.pack
        offset = (strip * layout.value_dim + dim) * layout.pack + token % layout.pack
    elif layout.order == "shuffled_keys":
        offset = (head * layout.value_dim + dim) * layout.block_size + token
    elif layout.strides.value_token > 0:
        offset = token * layout.strides.value_token + head * layout.strides.value_head + dim
    else:
        offset = (token * layout.kv_heads + head) * layout.value_dim + dim
    return offset


def scale_offset(layout: "KVLayout", head: "Index", token: "Index") -> "Index":
    if layout.strides.scale_head > 0:
        offset = head * layout.strides.scale_head + token
    else:
        offset = head * layout.block_size + token
    return offset
