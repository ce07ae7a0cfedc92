"""What both ends of a stream or a lane must agree on."""

import socket
import struct
from typing import TypeAlias

from mqa_client.wire import service_pb2 as pb

KernelRequest: TypeAlias = pb.LogitsRequest | pb.SelectRequest | pb.AttendRequest

STEPS_PER_STREAM = 16
MAX_ABANDONED = 1024
TOKEN_BYTES = 32
FRAME_HEADER = struct.Struct("<I")


def layer_tensors(request: KernelRequest) -> dict[str, pb.Tensor]:
    """Those of a request's tensors that change from layer to layer, by field name."""
    if isinstance(request, pb.AttendRequest):
        own = [(request, ("q", "sinks", "alibi_slopes"))]
    else:
        own = [(request.queries, ("q", "weights", "q_scales"))]  # type: ignore[list-item]
    return {
        name: getattr(message, name)
        for message, names in (*own, (request.append, ("keys", "values")))
        for name in names
        if message.HasField(name)
    }


def frame(data: bytes) -> bytes:
    return FRAME_HEADER.pack(len(data)) + data


def receive(peer: socket.socket, size: int) -> bytes:
    data = peer.recv(size, socket.MSG_WAITALL)
    while len(data) < size:
        if not (more := peer.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError("the other end closed the lane")
        data += more
    return data


def receive_frame(peer: socket.socket, limit: int = 2**31) -> bytes:
    (size,) = FRAME_HEADER.unpack(receive(peer, FRAME_HEADER.size))
    if size > limit:
        raise ConnectionAbortedError(f"a message has {size} bytes; the limit is {limit}")
    return receive(peer, size) if size else b""
