"""Argument checks. Every message names the argument, its value and what is allowed."""

import os
from collections.abc import Collection, Sequence
from dataclasses import fields, is_dataclass
from numbers import Integral, Real
from typing import Protocol, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from mqa_kernels.errors import InvalidArgument

Indices: TypeAlias = npt.NDArray[np.int64]
IndexLike: TypeAlias = npt.ArrayLike | torch.Tensor
Scalar: TypeAlias = float | torch.Tensor
"""A tensor holds one float32 on the device. A captured graph reads it anew at each replay."""
Shape: TypeAlias = Sequence[int | str]
"""An integer fixes a dimension's size. A string names a dimension of any size."""

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def checks_wait() -> bool:
    """Whether lengths, tables, slots and scales on a GPU are read and checked before each call."""
    return os.environ.get("MQA_KERNELS_CHECK") == "1"


def check_int(name: str, value: object, low: int, high: int, multiple_of: int = 1) -> int:
    if type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool)):
        number = int(value)
        if low <= number <= high and number % multiple_of == 0:
            return number
    kind = "an integer" if multiple_of == 1 else f"a multiple of {multiple_of}"
    raise InvalidArgument(f"{name} is {value!r}; it must be {kind} from {low} to {high}")


def check_float(name: str, value: object, *, allow_zero: bool = False) -> None:
    """Takes a positive number that float32 can hold, and whose reciprocal it can hold too."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if 1e-30 <= number <= 1e30 or (allow_zero and number == 0):
            return
    allowed = "0, or from" if allow_zero else "from"
    raise InvalidArgument(f"{name} is {value!r}; it must be {allowed} 1e-30 to 1e30")


def check_scalar(name: str, value: Scalar, *, allow_zero: bool = False) -> None:
    """A tensor's value is not read. It may be one element expanded to any shape."""
    if not isinstance(value, torch.Tensor):
        check_float(name, value, allow_zero=allow_zero)
    elif value.dtype != torch.float32 or not holds_one(value):
        raise InvalidArgument(
            f"{name} is {value.dtype} {list(value.shape)}; it must hold one float32"
        )


def holds_one(tensor: torch.Tensor) -> bool:
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return all(size == 1 or (size > 1 and stride == 0) for size, stride in dims)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        allowed = ", ".join(map(repr, choices))
        raise InvalidArgument(
            f"{name} is {value!r}; it must be one of {allowed}{case_hint(value, choices)}"
        )


def case_hint(word: object, choices: Collection[object]) -> str:
    near = (
        x for x in choices if isinstance(x, str) and x != word and x.lower() == str(word).lower()
    )
    return " (letter case matters)" if any(near) else ""


def check_type(name: str, value: object, *types: type) -> None:
    if not isinstance(value, types):
        allowed = " or ".join(each.__name__ for each in types)
        raise InvalidArgument(f"the type of {name} is {type(value).__name__}; it must be {allowed}")


def check_shape(name: str, actual: Sequence[int], expected: Shape) -> None:
    if len(actual) != len(expected) or any(
        size != wanted and not isinstance(wanted, str)
        for size, wanted in zip(actual, expected, strict=True)
    ):
        allowed = ", ".join(map(str, expected))
        raise InvalidArgument(f"{name} has shape {list(actual)}; it must be [{allowed}]")


def check_tensor(
    name: str, tensor: torch.Tensor, shape: Shape, dtypes: Collection[torch.dtype]
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArgument(f"{name} is a {type(tensor).__name__}; it must be a tensor")
    check_shape(name, tensor.shape, shape)
    check_choice(f"the dtype of {name}", tensor.dtype, dtypes)


def scalar_value(scalar: Scalar) -> Scalar:
    """For arithmetic in PyTorch: a tensor loses its dimensions."""
    return scalar.as_strided((), ()) if isinstance(scalar, torch.Tensor) else scalar


def with_contiguous_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The kernels take rows any distance apart. Anything else is copied."""
    return tensor if tensor[:1].is_contiguous() else tensor.contiguous()


def row_stride(tensor: torch.Tensor) -> int:
    """Another stride means another compile, and PyTorch may report any for a single row.

    So that one counts only if it could be that of a wider buffer, as a larger batch's would be.
    """
    stride, size = tensor.stride(0), tensor.shape[1:].numel()
    return stride if len(tensor) > 1 or (stride > size and stride % 16 == 0) else size


def check_same_device(device: torch.device, **tensors: Scalar | None) -> None:
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor) and tensor.device != device:
            raise InvalidArgument(f"{name} is on {tensor.device}; it must be on {device}")


class Pool(Protocol):
    """A cache, or a plan for one."""

    @property
    def layout(self) -> object: ...
    @property
    def num_blocks(self) -> int: ...


def check_planned_for(cache: Pool, plan: Pool) -> None:
    if not _is_same(cache.layout, plan.layout) or cache.num_blocks < plan.num_blocks:
        raise InvalidArgument(
            f"the plan is for {plan.num_blocks} blocks of {plan.layout}; "
            f"the cache has {cache.num_blocks} of {cache.layout}"
        )


def _is_same(layout: object, other: object) -> bool:
    """`torch.compile` cannot trace `==` of dataclasses once their sizes have become symbols."""
    if layout is other:
        return True
    if not is_dataclass(layout) or type(layout) is not type(other):
        return layout == other
    return all(_is_same(getattr(layout, x.name), getattr(other, x.name)) for x in fields(layout))


def check_range(name: str, values: Indices, low: int, high: int) -> None:
    if values.size and (values.min() < low or values.max() > high):
        where = np.argwhere((values < low) | (values > high))[0]
        raise InvalidArgument(
            f"{name}{where.tolist()} is {values[tuple(where)]}; it must be from {low} to {high}"
        )


def check_prefix_sums(name: str, offsets: Indices, limit: int) -> None:
    check_range(name, offsets, 0, limit)
    check_range(name, offsets[:1], 0, 0)
    check_rising(name, offsets)


def check_rising(name: str, offsets: Indices) -> None:
    falls = np.flatnonzero(np.diff(offsets) < 0) + 1
    if falls.size:
        at = falls[0]
        raise InvalidArgument(
            f"{name}[{at}] is {offsets[at]}; it must not be below the {offsets[at - 1]} before it"
        )


def check_unique(name: str, values: Indices) -> None:
    ordered = np.sort(values)
    repeats = ordered[1:][ordered[1:] == ordered[:-1]]
    if repeats.size:
        raise InvalidArgument(f"{name} holds {repeats[0]} more than once; each must be distinct")


def host_indices(name: str, values: IndexLike, shape: Shape | None = None) -> Indices:
    """Copies integers to the host, so that what is checked is what the kernel will get."""
    if isinstance(values, torch.Tensor):
        if values.is_floating_point():
            raise InvalidArgument(f"the dtype of {name} is {values.dtype}; it must be an integer")
        values = values.cpu().numpy()
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InvalidArgument(f"{name} is ragged; its rows must all have one length") from error
    if array.size and array.dtype.kind not in "iu":
        raise InvalidArgument(f"the dtype of {name} is {array.dtype}; it must be an integer")
    if shape is not None:
        check_shape(name, array.shape, shape)
    if array.dtype == np.uint64:
        # Left to wrap, 2**64 - 1 would pass for the padding value -1.
        array = np.minimum(array, np.uint64(2**63 - 1))
    return array.astype(np.int64)
