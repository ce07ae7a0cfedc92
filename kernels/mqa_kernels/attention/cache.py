"""One layer of a KV cache."""

from dataclasses import dataclass, field

import torch

from mqa_kernels.checks import check_same_device, check_tensor
from mqa_kernels.device import Device
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.blocks import check_blocks, check_part, zero_blocks
from mqa_kernels.formats.kv_layout import (
    KV_DTYPES,
    KVLayout,
    KVStrides,
    block_spans,
    key_offset,
    scale_offset,
    value_offset,
)


@dataclass(frozen=True)
class KVCache:
    """Views of the caller's memory, one row to a block. Blocks may lie any distance apart."""

    layout: KVLayout
    keys: torch.Tensor
    """`[num_blocks, layout.vectors * layout.head_dim]`, and the values likewise."""
    values: torch.Tensor
    key_scales: torch.Tensor | None = None
    """float32 `[num_blocks, layout.vectors]` if the layout has token scales."""
    value_scales: torch.Tensor | None = None
    _whole: list[torch.Tensor] = field(default_factory=list, init=False, repr=False, compare=False)
    """The tensor that `from_blocks` was given, if any."""

    def __post_init__(self) -> None:
        layout = self.layout
        keys, values, scales = block_spans(layout)
        parts = {"keys": (keys, layout.dtype), "values": (values, layout.dtype)}
        if layout.token_scales:
            parts |= dict.fromkeys(["key_scales", "value_scales"], (scales, torch.float32))
        elif self.key_scales is not None or self.value_scales is not None:
            raise InvalidArgument("the cache has scales, but its layout has token_scales=False")
        for name, (size, dtype) in parts.items():
            part = getattr(self, name)
            if part is None:
                raise InvalidArgument(f"{name} is missing; the layout has token_scales=True")
            alignment = 4 if dtype == torch.float32 else 16
            check_part(name, part, (self.num_blocks, size), dtype, alignment)
            check_same_device(self.keys.device, **{name: part})

    @classmethod
    def from_blocks(cls, layout: KVLayout, blocks: torch.Tensor) -> "KVCache":
        """Wraps uint8 `[num_blocks, layout.block_bytes]`: keys, values, then any scales."""
        check_blocks(blocks, layout.block_bytes)
        size = layout.vectors * layout.dtype.itemsize
        ends = [size * layout.head_dim, size * (layout.head_dim + layout.value_dim)]
        keys, values, rest = blocks.tensor_split(ends, dim=1)
        scales = rest.view(torch.float32).tensor_split(2, dim=1) if layout.token_scales else ()
        cache = cls(layout, keys.view(layout.dtype), values.view(layout.dtype), *scales)
        cache._whole.append(blocks)
        return cache

    @classmethod
    def from_tensors(cls, keys: torch.Tensor, values: torch.Tensor) -> "KVCache":
        """Wraps an engine's `[num_blocks, block_size, kv_heads, head_dim]`, with any strides.

        The two may be views of one tensor, and the values may have another head size.
        """
        check_tensor("keys", keys, ("num_blocks", "block_size", "kv_heads", "head_dim"), KV_DTYPES)
        check_tensor("values", values, (*keys.shape[:3], "value_head_dim"), [keys.dtype])
        _, block_size, kv_heads, head_dim = keys.shape
        layout = KVLayout(
            kv_heads=kv_heads,
            head_dim=head_dim,
            block_size=block_size,
            dtype=keys.dtype,
            value_head_dim=None if values.shape[3] == head_dim else values.shape[3],
            strides=KVStrides(**_strides("key", keys), **_strides("value", values)),
        )
        parts = (
            part.as_strided((len(part), span), (part.stride(0), 1))
            for part, span in zip((keys, values), block_spans(layout), strict=False)
        )
        return cls(layout, *parts)

    @classmethod
    def zeros(
        cls, layout: KVLayout, num_blocks: int, device: torch.device | str = "cpu"
    ) -> "KVCache":
        return cls.from_blocks(layout, zero_blocks(num_blocks, layout.block_bytes, device))

    @property
    def num_blocks(self) -> int:
        return len(self.keys)

    @property
    def num_slots(self) -> int:
        return self.num_blocks * self.layout.block_size

    @property
    def device(self) -> Device:
        return Device.of(self.keys.device)

    def gather(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and values at some slots, as float32 `[n, kv_heads, head_dim]`."""
        keys, values, *scales = (
            part[index].view(dtype).float() for part, index, dtype in self._parts(slots)
        )
        return (keys * scales[0], values * scales[1]) if scales else (keys, values)

    def scatter(self, slots: torch.Tensor, *parts: torch.Tensor) -> None:
        """Stores keys and values of the cache's dtype, then any scales `[n, kv_heads, 1]`."""
        for (part, index, _), new in zip(self._parts(slots), parts, strict=True):
            part[index] = new.view(part.dtype)

    def _parts(
        self, slots: torch.Tensor
    ) -> list[tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor], torch.dtype]]:
        """Each tensor of the cache, where `slots` lie in it, and the dtype that it stands for."""
        layout = self.layout
        slots = slots[:, None, None]
        block, token = slots // layout.block_size, slots % layout.block_size
        head = torch.arange(layout.kv_heads, device=slots.device)[:, None]
        dim = torch.arange(max(layout.head_dim, layout.value_dim), device=slots.device)
        indexable = torch.uint8 if layout.fp8 else layout.dtype
        parts = [
            (
                self.keys.view(indexable),
                (block, key_offset(layout, head, token, dim[: layout.head_dim])),
                layout.dtype,
            ),
            (
                self.values.view(indexable),
                (block, value_offset(layout, head, token, dim[: layout.value_dim])),
                layout.dtype,
            ),
        ]
        for scales in (self.key_scales, self.value_scales):
            if scales is not None:
                parts.append((scales, (block, scale_offset(layout, head, token)), torch.float32))
        return parts


def operands(
    cache: KVCache,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
    """An operator gets one tensor where there is one, for the reasons in `indexer.cache`."""
    if cache._whole:
        return cache._whole[0], None, None, None
    return cache.keys, cache.values, cache.key_scales, cache.value_scales


def from_operands(
    layout: KVLayout, keys: torch.Tensor, values: torch.Tensor | None, *scales: torch.Tensor | None
) -> KVCache:
    if values is None:
        return KVCache.from_blocks(layout, keys)
    return KVCache(layout, keys, values, *scales)


def _strides(name: str, part: torch.Tensor) -> dict[str, int]:
    if part[:1].is_contiguous():
        return {}
    _, token, head, element = part.stride()
    sizes = zip(part.shape[1:3], (token, head), strict=True)
    token, head = (stride if size > 1 else part.shape[3] for size, stride in sizes)
    if element != 1 or min(token, head) < part.shape[3]:
        raise InvalidArgument(
            f"{name}s has strides {part.stride()}; each vector must be contiguous, and apart"
        )
    return {f"{name}_token": token, f"{name}_head": head}
