"""What a writer reads and writes. A cache and a tensor of queries are described alike."""

from typing import Literal, NamedTuple

import torch

from mqa_kernels.checks import Scalar
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.latent_layout import ROPE_DIM
from mqa_kernels.latent.cache import LatentCache, fields_of

SCALE_FLOOR = 1e-4
"""FlashMLA's least scale for a group of codes, before it is rounded up to a power of two."""


class Vectors(NamedTuple):
    """Views `[tokens, heads, n]`, or of a cache `[num_blocks, block_size, n]`, in their own dtypes.

    FP8 elements are divided by their group's scale or, if there are no groups, by `descale`.
    """

    nope: torch.Tensor
    """The elements that RoPE leaves alone. There may be none."""
    rope: torch.Tensor
    descale: Scalar = 1.0
    scales: torch.Tensor | None = None
    group: int = 0

    @classmethod
    def of(
        cls, tensor: torch.Tensor, descale: Scalar = 1.0, *, rope_first: bool = False
    ) -> "Vectors":
        """Splits `[tokens, heads, head_dim]`, or `[tokens, head_dim]` as one head."""
        tensor = tensor if tensor.ndim == 3 else tensor[:, None]
        if rope_first:
            return cls(tensor[..., ROPE_DIM:], tensor[..., :ROPE_DIM], descale)
        return cls(tensor[..., :-ROPE_DIM], tensor[..., -ROPE_DIM:], descale)

    @classmethod
    def in_cache(cls, cache: LatentCache, descale: Scalar = 1.0) -> "Vectors":
        token, (codes, scales, rope) = cache.layout.token, fields_of(cache)
        codes = codes.view(token.dtype)
        nope, rope = (codes, rope) if token.codes < token.head_dim else cls.of(codes)[:2]
        return cls(nope, rope, descale, scales if token.group else None, token.group)

    @property
    def num_slots(self) -> int:
        return self.rope.shape[:2].numel()


class Move(NamedTuple):
    source: Vectors
    target: Vectors
    placing: Literal["at_slot", "if_slot", "always"]
    """A vector goes to its token's slot; or keeps its place, if the token has a slot, or always."""


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The kernels take any stride but the last. A tensor with another is copied."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def check_writable(name: str, tensor: torch.Tensor) -> None:
    """Each vector must be contiguous, and apart from the others."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if tensor.numel() and size > 1 and (stride < reach or tensor.stride(-1) != 1):
            raise InvalidArgument(
                f"{name} has strides {tensor.stride()}; "
                "the last must be 1, and no elements may overlap"
            )
        reach += stride * (size - 1)
