"""Reading the fields of a request."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from google.protobuf.message import Message

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import DTYPES, Array, check_header, decode_tensor
from mqa_kernels import InvalidArgument


def torch_dtype(code: pb.Dtype) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[code].name)
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def array_field(message: Message, name: str) -> Array:
    if not message.HasField(name):
        raise InvalidArgument(f"{name} is missing")
    return decode_tensor(name, getattr(message, name))


def tensor_field(message: Message, name: str) -> torch.Tensor:
    array = array_field(message, name)
    tensor = torch.empty(array.shape, dtype=torch_dtype(getattr(message, name).dtype))
    tensor.view(-1).view(torch.uint8).numpy()[:] = array.ravel().view(np.uint8)
    return tensor


def meta_tensor(name: str, tensor: pb.Tensor) -> torch.Tensor:
    """A dtype and a shape, which is all that checks and plans need."""
    check_header(name, tensor)
    return torch.empty(tensor.shape[:], dtype=torch_dtype(tensor.dtype), device="meta")


def payload_of(name: str, tensor: pb.Tensor, memory: memoryview | None) -> bytes | memoryview:
    """Takes a tensor's bytes out of its message, or finds them in `memory`."""
    data = tensor.data
    tensor.ClearField("data")
    if not tensor.HasField("region"):
        return data
    offset, size = tensor.region.offset, tensor.region.size
    tensor.ClearField("region")
    if memory is None:
        raise InvalidArgument(
            f"{name}.region is set; it is only for calls on a lane or with an attachment"
        )
    if offset + size > len(memory):
        raise InvalidArgument(
            f"{name}.region is {size} bytes at {offset}; "
            f"the lane's memory or the attachment has {len(memory)}"
        )
    return memory[offset : offset + size]


def required(tensors: Mapping[str, torch.Tensor], name: str) -> torch.Tensor:
    if name not in tensors:
        raise InvalidArgument(f"{name} is missing")
    return tensors[name]


def slots_array(slots: pb.Tensor | None) -> Array:
    if slots is None:
        raise InvalidArgument("slots is missing")
    return decode_tensor("slots", slots)


def optional_field(message: Message, name: str, default: object = None) -> Any:
    return getattr(message, name) if message.HasField(name) else default


def blocks_field(message: Message, block_bytes: int) -> torch.Tensor:
    """uint8 `[n, block_bytes]`, from any shape that has n first."""
    blocks = tensor_field(message, "blocks")
    if blocks.dtype != torch.uint8 or blocks.ndim < 2 or blocks.shape[1:].numel() != block_bytes:
        raise InvalidArgument(
            f"blocks is {dtype_name(blocks.dtype)} {list(blocks.shape)}; "
            f"it must be uint8, with {block_bytes} bytes to a block"
        )
    return blocks.view(len(blocks), block_bytes)
