"""Where a kernel call's results go: into the caller's buffer, or to torch."""

from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from mqa_client.errors import InvalidArgument
from mqa_client.wire.tensors import Array, TensorLike, as_array, is_torch, numpy_dtype, to_torch

Tensors: TypeAlias = Literal["numpy", "torch"]


class MainResult(NamedTuple):
    """The result that a call's `out` takes."""

    name: str
    type_for: Callable[[Array], tuple[Any, tuple[Any, ...]]]
    """From the queries to its dtype and shape."""

    def check(self, out: Any, q: Array) -> None:
        kind, shape = self.type_for(q)
        dtype = np.dtype(kind)
        if not (fault := _fault(out)) and not (dtype == numpy_dtype(out) and shape == out.shape):
            fault = f"is {str(out.dtype).removeprefix('torch.')} {list(out.shape)}"
        if fault:
            raise InvalidArgument(
                f"out {fault}; for {self.name}, it must be a writable array or tensor of "
                f"{dtype} {list(shape)}"
            )


def facts_of_out(out: Any) -> Hashable:
    """Equal for buffers that pass the same check and are filled in the same way."""
    return None if _fault(out) else (out.dtype, out.shape, is_torch(out) and out.device)


def device_for(tensors: Tensors, q: TensorLike) -> Any:
    """The torch device of a call's results, or None if they are NumPy arrays."""
    if tensors == "numpy":
        return None
    return q.device if is_torch(q) else "cpu"


def on_device(array: Array, device: Any) -> Any:
    return array if device is None else to_torch(array).to(device)


def fill(out: Any, array: Array) -> Any:
    if isinstance(out, np.ndarray) or out.is_cpu:
        as_array("out", out)[...] = array
    else:
        out.copy_(to_torch(array))
    return out


def _fault(out: Any) -> str | None:
    if isinstance(out, np.ndarray):
        strides, fault = out.strides, None if out.flags.writeable else "is read-only"
    elif is_torch(out):
        strides, fault = out.stride(), "requires grad" if out.requires_grad else None
    else:
        return f"is of type {type(out).__name__}"
    may_repeat = 0 in strides and 0 not in out.shape
    if may_repeat and any(n > 1 and not step for n, step in zip(out.shape, strides, strict=True)):
        return "is broadcast"
    return fault
