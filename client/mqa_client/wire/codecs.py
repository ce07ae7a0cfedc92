"""How a kernel call's tensors are sent: in its message, in an attachment, or in shared memory.

Protobuf copies a `bytes` field several times at each end, which costs more than most kernels.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import Message

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import DTYPES, Array, code_of, fill_tensor, flat_bytes

Placements: TypeAlias = Iterable[tuple[pb.Tensor, Array]]

_ATTACHMENT_TAG = pb.RunStepsRequest(attachment=b"").SerializeToString()[:-1]
"""The field has the same number in every message."""
_LENGTH_BYTES = 5


class TensorCodec:
    """Keeps tensors in their messages."""

    memory: memoryview | None = None
    """What the regions of a received message point into."""

    def place(self, tensors: Placements) -> None:
        """Fills the tensor fields of a message to be sent."""
        for tensor, array in tensors:
            fill_tensor(tensor, array)

    def encode(self, message: Message) -> bytes:
        return message.SerializeToString()

    def take(self, tensor: pb.Tensor) -> Array:
        """A writable copy of a tensor in a reply."""
        if self.memory is not None and tensor.HasField("region"):
            data = np.frombuffer(self.memory, np.uint8, tensor.region.size, tensor.region.offset)
        else:
            data = np.frombuffer(tensor.data, np.uint8)
        return data.copy().view(DTYPES[tensor.dtype]).reshape(tensor.shape[:])


class AttachmentCodec(TensorCodec):
    """Writes the `attachment` field by hand, ahead of the message, in one copy."""

    def __init__(self, memory: memoryview | None = None) -> None:
        self.memory = memory
        self._chunks: list[Any] = []
        self._size = 0

    def place(self, tensors: Placements) -> None:
        for tensor, array in tensors:
            _set_region(tensor, array, self._size)
            self._chunks.append(flat_bytes(array))
            self._size += array.nbytes

    def encode(self, message: Message) -> bytes:
        head = _ATTACHMENT_TAG + _varint(self._size)
        return b"".join([head, *self._chunks, message.SerializeToString()])


class SharedMemoryCodec(TensorCodec):
    """A lane's memory. Tensors that do not fit stay in the message."""

    memory: memoryview

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory

    def place(self, tensors: Placements) -> None:
        offset = 0
        for tensor, array in tensors:
            if (end := offset + array.nbytes) > len(self.memory):
                fill_tensor(tensor, array)
                continue
            # This costs nothing if the array already lies there.
            self.memory[offset:end] = flat_bytes(array).data
            _set_region(tensor, array, offset)
            offset = end


def decode(kind: type[Any], data: bytes) -> tuple[Any, TensorCodec]:
    """Parses a message. An attachment that was serialised first is read in place."""
    attachment, rest = _split_attachment(data)
    message = kind.FromString(rest)
    if message.HasField("attachment"):
        attachment = memoryview(message.attachment)
        message.ClearField("attachment")
    return message, TensorCodec() if attachment is None else AttachmentCodec(attachment)


def _split_attachment(data: bytes) -> tuple[memoryview | None, bytes]:
    """A length that is cut short or too long is left for protobuf to refuse."""
    if data.startswith(_ATTACHMENT_TAG):
        start, size = len(_ATTACHMENT_TAG), 0
        for position, byte in enumerate(data[start : start + _LENGTH_BYTES]):
            size |= (byte & 0x7F) << 7 * position
            if byte < 0x80:
                start += position + 1
                if start + size <= len(data):
                    return memoryview(data)[start : start + size], data[start + size :]
                break
    return None, data


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])


def _set_region(tensor: pb.Tensor, array: Array, offset: int) -> None:
    tensor.dtype, tensor.shape[:] = code_of(array.dtype), array.shape
    region = tensor.region
    region.offset, region.size = offset, array.nbytes
