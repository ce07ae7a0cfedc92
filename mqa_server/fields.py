"""Reading the fields of a request."""

from typing import Any

import numpy as np
import torch
from google.protobuf.message import Message

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import DTYPES, Array, decode_tensor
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


def optional_tensor_field(message: Message, name: str) -> torch.Tensor | None:
    return tensor_field(message, name) if message.HasField(name) else None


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
