"""How a call's tensors are sent: in its message, in an attachment, or in shared memory.

Protobuf copies a `bytes` field several times at each end, which costs more than most kernels.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import Message

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.buffers import SMALL_BYTES, Buffer, copy_bytes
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

    def parts(self, message: Message) -> list[Buffer]:
        """The serialised message, if laid end to end. Attached tensors are not copied."""
        return [message.SerializeToString()]

    def encode(self, message: Message) -> bytes:
        return b"".join(self.parts(message))

    def take(self, tensor: pb.Tensor, into: Array | None = None) -> Array:
        """A writable copy of a tensor in a reply. `into` is flat uint8, of the tensor's size."""
        if self.memory is not None and tensor.HasField("region"):
            data = np.frombuffer(self.memory, np.uint8, tensor.region.size, tensor.region.offset)
        else:
            data = np.frombuffer(tensor.data, np.uint8)
        copy_bytes(into := np.empty_like(data) if into is None else into, data)
        return into.view(DTYPES[tensor.dtype]).reshape(tensor.shape[:])


class AttachmentCodec(TensorCodec):
    """Writes the `attachment` field by hand, ahead of the message."""

    def __init__(self, memory: memoryview | None = None) -> None:
        self.memory = memory
        self._attached: list[Buffer] = []
        self._size = 0

    def place(self, tensors: Placements) -> None:
        for tensor, array in tensors:
            _set_region(tensor, array, self._size)
            self._attached.append(flat_bytes(array).data)
            self._size += array.nbytes

    def parts(self, message: Message) -> list[Buffer]:
        return [attachment_head(self._size), *self._attached, message.SerializeToString()]


class SharedMemoryCodec(TensorCodec):
    """Places one message's tensors in a lane's memory.

    If they do not fit, all are attached. For a peer that takes no attachment on a lane, those that
    do not fit stay in the message.
    """

    def __init__(
        self, shared: memoryview, attachment: memoryview | None = None, *, may_attach: bool = False
    ) -> None:
        self.memory = shared if attachment is None else attachment
        self._shared = shared
        self._may_attach = may_attach
        self._writer = TensorCodec()

    def place(self, tensors: Placements) -> None:
        tensors, shared, offset = list(tensors), self._shared, 0
        if self._may_attach and sum(array.nbytes for _, array in tensors) > len(shared):
            self._writer = AttachmentCodec()
            self._writer.place(tensors)
            return
        for tensor, array in tensors:
            if (end := offset + array.nbytes) > len(shared):
                fill_tensor(tensor, array)
                continue
            if array.nbytes <= SMALL_BYTES:
                shared[offset:end] = flat_bytes(array).data
            else:
                copy_bytes(np.frombuffer(shared[offset:end], np.uint8), flat_bytes(array))
            _set_region(tensor, array, offset)
            offset = end

    def parts(self, message: Message) -> list[Buffer]:
        return self._writer.parts(message)


def decode(kind: type[Any], data: Buffer) -> tuple[Any, TensorCodec]:
    """Parses a message. An attachment that was serialised first is read in place."""
    attachment, rest = split_attachment(data)
    message = kind.FromString(bytes(rest))
    if message.HasField("attachment"):
        attachment = memoryview(message.attachment)
        message.ClearField("attachment")
    return message, TensorCodec() if attachment is None else AttachmentCodec(attachment)


def attachment_head(size: int) -> bytes:
    """What stands before an attachment's bytes."""
    return _ATTACHMENT_TAG + _varint(size)


def split_attachment(data: Buffer) -> tuple[memoryview | None, Buffer]:
    """A length that is cut short or too long is left for protobuf to refuse."""
    start, size = len(_ATTACHMENT_TAG), 0
    if data[:start] == _ATTACHMENT_TAG:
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
