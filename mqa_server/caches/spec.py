"""What every kind of cache says about its blocks."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch

from mqa_kernels import InvalidArgument


@dataclass(frozen=True, kw_only=True)
class Spec:
    """Each family has a subclass, whose field names are used in its protobuf message, in config
    files and in tuning tables. Two specs are equal if their blocks have the same byte format.
    """

    kind: ClassVar[str]
    """Its name in messages, metrics and config files."""
    noun: ClassVar[str]
    """Its name in a sentence: "an index cache"."""
    holds_state: ClassVar[bool] = False
    """Whether a block holds only a sequence's latest positions, of which the server keeps track."""

    def __post_init__(self) -> None:
        _ = self.block_layout  # Making the layout checks the fields.

    def __str__(self) -> str:
        return f"{self.noun} with {', '.join(f'{n}={v}' for n, v in self.byte_format.items())}"

    @property
    def byte_format(self) -> dict[str, Any]:
        """The fields that decide what the bytes mean."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.compare}

    @property
    def block_layout(self) -> Any:
        """The kernel library's description of a block."""
        raise NotImplementedError

    @property
    def token_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that a write takes, and the shape of one token in each."""
        raise NotImplementedError

    @property
    def descale_names(self) -> tuple[str, ...]:
        """The scales that hold for a whole layer, by their fields in a request."""
        return ()

    @property
    def needs_unsigned_scales(self) -> bool:
        """Whether its kernels would misread a quantised key with a negative scale."""
        return False

    def wrap(self, blocks: torch.Tensor) -> Any:
        """The kernel library's cache over uint8 `[num_blocks, block_bytes]`."""
        raise NotImplementedError

    def with_layout(self, layout: str) -> "Spec":
        """This spec with another layout. `reorder` converts blocks between the two."""
        raise InvalidArgument(f"layout is set; blocks of {self.noun} move only in its own layout")

    def reorders_to(self, other: "Spec") -> bool:
        return self == other

    def reorder(self, blocks: torch.Tensor, target: "Spec") -> torch.Tensor:
        return blocks

    @classmethod
    def from_contiguous(cls, keys: torch.Tensor, scales: torch.Tensor) -> tuple["Spec", Any]:
        """The spec and the cache of quantised keys that are laid end to end."""
        raise InvalidArgument(f"cache is an index cache; it must be {cls.noun}")
