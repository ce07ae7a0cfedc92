"""Conventions that many of AITER's functions share."""

from collections.abc import Collection
from dataclasses import replace

import torch

from mqa_kernels.checks import (
    FLOAT_DTYPES,
    Indices,
    Shape,
    check_choice,
    check_float,
    check_int,
    check_same_device,
    check_tensor,
    host_indices,
)
from mqa_kernels.device import Device
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.floats import E4M3FN, FP8_BY_DTYPE

INT32_MAX = 2**31 - 1
BYTE_DTYPES = (torch.uint8, *FP8_BY_DTYPE)


def check_count(name: str, value: object) -> int:
    return check_int(name, value, 1, INT32_MAX)


def check_unset(name: str, value: object, reason: str) -> None:
    if value is not None and value is not False:
        raise InvalidArgument(f"{name} is set; {reason}")


def check_output(
    name: str,
    out: torch.Tensor,
    shape: Shape,
    dtypes: Collection[torch.dtype],
    device: torch.device,
) -> None:
    check_tensor(name, out, shape, dtypes)
    check_same_device(device, **{name: out})
    broadcast = (size > 1 and not step for size, step in zip(out.shape, out.stride(), strict=True))
    if out.numel() and any(broadcast):
        raise InvalidArgument(f"{name} has strides {out.stride()}; its elements must not overlap")


def leading(name: str, buffer: torch.Tensor, size: int, dim: int = 0) -> torch.Tensor:
    """The part in use of a buffer that an engine allocates once, for its largest batch."""
    if buffer.ndim <= dim or buffer.shape[dim] < size:
        raise InvalidArgument(
            f"{name} has shape {list(buffer.shape)}; dimension {dim} must be {size} or more"
        )
    return buffer.narrow(dim, 0, size)


def by_block(name: str, cache: torch.Tensor) -> torch.Tensor:
    """A view with one row to a block. `flatten` alone might copy, and a write would be lost."""
    if not cache[:1].is_contiguous():
        raise InvalidArgument(f"{name} has strides {cache.stride()}; each block must be contiguous")
    return cache.flatten(1)


def as_fp8(name: str, cache: torch.Tensor, flavour: torch.dtype | None = None) -> torch.Tensor:
    """Bytes carry no flavour, so they get the one given, or else the device's own."""
    check_choice(f"the dtype of {name}", cache.dtype, BYTE_DTYPES)
    if cache.dtype != torch.uint8:
        return cache
    return cache.view(flavour or (Device.of(cache.device).native_fp8 or E4M3FN).dtype)


def scalar(name: str, scale: torch.Tensor | None) -> float:
    """The value of a one-element scale, or 1 if there is none."""
    if scale is None:
        return 1.0
    check_tensor(name, scale, (1,) * scale.ndim, FLOAT_DTYPES)
    value = float(scale)
    check_float(name, value)
    return value


def host_slots(slot_mapping: torch.Tensor) -> Indices:
    """AITER skips every negative slot; the writers here skip -1."""
    return host_indices("slot_mapping", slot_mapping, ("tokens",)).clip(-1)


def device_with_units(device: torch.device, total_cu_count: int | None) -> Device:
    actual = Device.of(device)
    if total_cu_count is None:
        return actual
    return replace(actual, compute_units=check_count("TotalCuCount", total_cu_count))
