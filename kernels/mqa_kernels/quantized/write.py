"""Storing quantised tokens as they are."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from mqa_kernels.checks import IndexLike, check_same_device, check_tensor
from mqa_kernels.device import Backend, Device
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.planning.slots import DeviceSlots, Slots, check_slots, slots_tensor
from mqa_kernels.quantized.parts import parts_for


def check_quantized(layout: Any, tensors: Mapping[str, torch.Tensor], tokens: int) -> None:
    parts = parts_for(layout)
    needed = f"quantised tokens for this cache have {' and '.join(parts) or 'no form'}"
    if stray := tensors.keys() - parts.keys():
        raise InvalidArgument(f"{min(stray)} is set; {needed}")
    for name, part in parts.items():
        if name not in tensors:
            raise InvalidArgument(f"{name} is missing; {needed}")
        check_tensor(name, tensors[name], (tokens, *part.shape), [part.dtype])


def write_quantized(
    cache: Any,
    tensors: Mapping[str, torch.Tensor],
    slots: Slots | DeviceSlots | IndexLike,
    *,
    backend: Backend | None = None,
) -> None:
    """Copies the tensors that `parts_for` names, each `[tokens, ...]`, to `slots` `[tokens]`."""
    layout, device, slots = cache.layout, cache.device, slots_tensor(slots, cache)
    chosen = device.backend(backend)
    check_slots(slots, cache.num_slots, device, chosen)
    check_quantized(layout, tensors, len(slots))
    check_same_device(device.torch_device, **tensors)
    scatter = _scatter
    if chosen != "torch":
        # Imported late: Triton exists only on Linux, and a CPU needs none.
        from mqa_kernels.quantized.triton_backend import scatter
    for name, part in parts_for(layout).items():
        stored = torch.uint8 if part.dtype.itemsize == 1 else part.dtype
        source = tensors[name].view(stored).reshape(len(slots), math.prod(part.shape))
        target, offsets = getattr(cache, part.target).view(stored), _offsets(layout, name, device)
        scatter(source.contiguous(), slots.contiguous(), target, *offsets, device)


@cache
def _offsets(layout: Any, name: str, device: Device) -> tuple[torch.Tensor, torch.Tensor]:
    """The two terms of `Part.offset`, as tables. Graphs point at them, so they are never freed."""
    part = parts_for(layout)[name]
    of_tokens = part.offset(torch.arange(layout.block_size), 0)
    of_elements = part.offset(0, torch.arange(math.prod(part.shape)))
    return of_tokens.int().to(device.torch_device), of_elements.int().to(device.torch_device)


def _scatter(
    source: torch.Tensor,
    slots: torch.Tensor,
    target: torch.Tensor,
    token_offsets: torch.Tensor,
    element_offsets: torch.Tensor,
    device: Device,
) -> None:
    kept, block_size = slots[slots >= 0, None].long(), len(token_offsets)
    target[kept // block_size, token_offsets[kept % block_size] + element_offsets] = source[
        slots >= 0
    ]
