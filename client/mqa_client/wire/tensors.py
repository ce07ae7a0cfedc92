"""Between NumPy arrays, torch tensors and `Tensor` messages."""

import math
import sys
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from mqa_client.wire import WireError
from mqa_client.wire import service_pb2 as pb

Array: TypeAlias = npt.NDArray[Any]
TensorLike: TypeAlias = Any
"""A NumPy array or a torch tensor of any stride, or anything that `np.asarray` takes."""

MAX_RANK = 8
MAX_SIZE = 2**31 - 1

DTYPES: dict[pb.Dtype, np.dtype[Any]] = {
    pb.DTYPE_FLOAT32: np.dtype(np.float32),
    pb.DTYPE_FLOAT16: np.dtype(np.float16),
    pb.DTYPE_BFLOAT16: np.dtype(ml_dtypes.bfloat16),
    pb.DTYPE_FP8_E4M3FN: np.dtype(ml_dtypes.float8_e4m3fn),
    pb.DTYPE_FP8_E4M3FNUZ: np.dtype(ml_dtypes.float8_e4m3fnuz),
    pb.DTYPE_INT8: np.dtype(np.int8),
    pb.DTYPE_INT16: np.dtype(np.int16),
    pb.DTYPE_INT32: np.dtype(np.int32),
    pb.DTYPE_INT64: np.dtype(np.int64),
    pb.DTYPE_UINT8: np.dtype(np.uint8),
    pb.DTYPE_UINT16: np.dtype(np.uint16),
    pb.DTYPE_UINT32: np.dtype(np.uint32),
    pb.DTYPE_UINT64: np.dtype(np.uint64),
}
CODES = {dtype.name: code for code, dtype in DTYPES.items()}
"""By the name that NumPy and torch both use."""
# A dtype's name is slow to get.
_CODES_BY_DTYPE = {dtype: code for code, dtype in DTYPES.items()}
code_of = _CODES_BY_DTYPE.__getitem__


def as_array(field: str, value: TensorLike) -> Array:
    """A CPU array of a type that the wire has. float64, NumPy's default, becomes float32."""
    if type(value) is np.ndarray and value.dtype in _CODES_BY_DTYPE:
        return value
    if is_torch(value):
        value = value.detach().cpu()
        if (known := _from_torch().get(value.dtype)) is not None:
            integer, dtype = known
            array: Array = value.view(integer).numpy().view(dtype)
            return array
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise WireError(f"{field} is not an array: {error}") from error
    if array.dtype in _CODES_BY_DTYPE:
        return array
    name = "float32" if array.dtype.name == "float64" else array.dtype.name
    if name not in CODES:
        raise WireError(f"the dtype of {field} is {name}; it must be one of {', '.join(CODES)}")
    return array.astype(DTYPES[CODES[name]], copy=False)


def is_torch(value: object) -> bool:
    # A caller who holds a torch tensor has imported torch.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def numpy_dtype(tensor: TensorLike) -> Any:
    """Of an array or a torch tensor. It is `object` for a torch dtype that the wire lacks."""
    if isinstance(tensor, np.ndarray):
        return tensor.dtype
    return _from_torch().get(tensor.dtype, (None, np.dtype(object)))[1]


def to_torch(array: Array) -> Any:
    """A CPU tensor that shares the array's memory."""
    torch = sys.modules["torch"]
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_torch_dtype(array.dtype))


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


@cache
def _from_torch() -> dict[Any, tuple[Any, np.dtype[Any]]]:
    """By torch's dtype: its integer of the same size, which NumPy can take, and NumPy's dtype."""
    torch = sys.modules["torch"]
    return {
        getattr(torch, dtype.name): (getattr(torch, f"int{8 * dtype.itemsize}"), dtype)
        for dtype in DTYPES.values()
        if hasattr(torch, dtype.name)
    }


def fill_tensor(tensor: pb.Tensor, array: Array) -> None:
    tensor.dtype, tensor.data = code_of(array.dtype), flat_bytes(array).tobytes()
    tensor.shape[:] = array.shape


def flat_bytes(array: Array) -> Array:
    return array.ravel().view(np.uint8)


def encode_tensor(field: str, value: TensorLike) -> pb.Tensor:
    tensor = pb.Tensor()
    fill_tensor(tensor, as_array(field, value))
    return tensor


def check_header(field: str, tensor: pb.Tensor) -> None:
    if tensor.dtype not in DTYPES:
        raise WireError(f"{field}.dtype is {tensor.dtype}; it must be a Dtype other than 0")
    if len(tensor.shape) > MAX_RANK:
        raise WireError(f"{field}.shape has {len(tensor.shape)} sizes; the limit is {MAX_RANK}")
    shape = tensor.shape[:]  # Twice as fast as `list`, which ends on an exception.
    # An empty tensor needs no data, but its other sizes could still overflow a stride.
    if min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) > MAX_SIZE:
        raise WireError(
            f"{field}.shape is {shape}; sizes must be 0 or more, with a product up to {MAX_SIZE}"
        )


def check_size(field: str, tensor: pb.Tensor, size: int) -> None:
    shape, dtype = tensor.shape[:], DTYPES[tensor.dtype]
    if size != (needed := math.prod(shape) * dtype.itemsize):
        raise WireError(f"{field}.data has {size} bytes; {dtype} {shape} needs {needed}")


def decode_tensor(field: str, tensor: pb.Tensor) -> Array:
    """A read-only view of the message's bytes."""
    check_header(field, tensor)
    data = tensor.data
    check_size(field, tensor, len(data))
    return np.frombuffer(data, DTYPES[tensor.dtype]).reshape(tensor.shape[:])
