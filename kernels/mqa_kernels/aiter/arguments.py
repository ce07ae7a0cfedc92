"""Conventions that many of AITER's functions share."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from mqa_kernels.checks import (
    FLOAT_DTYPES,
    IndexLike,
    Scalar,
    Shape,
    check_choice,
    check_float,
    check_int,
    check_same_device,
    check_shape,
    check_tensor,
    checks_wait,
    holds_one,
    host_indices,
)
from mqa_kernels.device import Device
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.floats import E4M3FN, FP8_BY_DTYPE
from mqa_kernels.planning.device_rows import INDEX_DTYPES
from mqa_kernels.planning.slots import DeviceSlots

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


def current_units() -> int:
    return Device.of("cuda" if torch.cuda.is_available() else "cpu").compute_units


# What `torch.compiler.assume_constant_result` does, without the seconds that its import takes.
vars(current_units)["_dynamo_marked_constant"] = True


def may_read(tensor: torch.Tensor) -> bool:
    """Whether values are checked on the host: when that costs nothing, or the user asks for it."""
    return checks_wait() or Device.of(tensor.device).backend() == "torch"


def scalar(name: str, scale: torch.Tensor | None) -> Scalar:
    """A scale of one element, which may be expanded to any shape. None is 1."""
    if scale is None:
        return 1.0
    check_choice(f"the dtype of {name}", scale.dtype, FLOAT_DTYPES)
    if not holds_one(scale):
        check_shape(name, scale.shape, (1,) * scale.ndim)
    element = scale.as_strided((), ())
    if may_read(scale):
        check_float(name, value := float(element))
        return value
    return element.float()


def indices_on(
    device: torch.device, name: str, values: IndexLike, shape: Shape | None = None
) -> torch.Tensor:
    """An engine's int32 or int64 tensor as it is. Other integers are copied."""
    if not (isinstance(values, torch.Tensor) and values.dtype in INDEX_DTYPES):
        values = torch.from_numpy(host_indices(name, values))
    if shape is not None:
        check_shape(name, values.shape, shape)
    return values.to(device)


def slots_for(slot_mapping: torch.Tensor, *tokens: torch.Tensor) -> tuple[Any, ...]:
    """The slots, then the tokens, as many as both have: a padded graph has more of one."""
    slots = indices_on(tokens[0].device, "slot_mapping", slot_mapping, ("tokens",))
    count = min(len(slots), len(tokens[0]))
    for values in tokens[1:]:
        check_shape("value", values.shape, (len(tokens[0]), "kv_heads", "head_dim"))
    return DeviceSlots(slots[:count]), *(each[:count] for each in tokens)


def on_stream(stream: object, device: torch.device) -> AbstractContextManager[object]:
    if stream is None:
        return nullcontext()
    if not isinstance(stream, torch.cuda.Stream) or stream.device != device:
        raise InvalidArgument(f"stream is {stream!r}; it must be a torch.cuda.Stream on {device}")
    return torch.cuda.stream(stream)
