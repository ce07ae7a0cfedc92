"""What both ends of a stream or a lane must agree on."""

import mmap
import socket
import struct
import time
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.buffers import SMALL_BYTES, Buffer, allocate

STEPS_PER_STREAM = 16
MAX_ABANDONED = 1024
TOKEN_BYTES = 32
ADMITTED = b"\0"
"""The answer to a good ticket."""
HANDSHAKE_SECONDS = 10
SPIN_SECONDS = 1e-3
FRAME_HEADER = struct.Struct("<I")
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


class LaneMemory(NamedTuple):
    general: memoryview
    """For the tensors of messages."""
    bound: memoryview | None

    @classmethod
    def of(cls, file: mmap.mmap, size: int, bound_offset: int) -> "LaneMemory":
        memory = memoryview(file)
        return cls(memory[:size], memory[bound_offset:] if bound_offset else None)


@cache
def layer_tensor_owners(descriptor: Any) -> dict[str, str]:
    """A kernel request's per-layer tensors, each with the field that it is nested in, or ""."""
    owners = {"": descriptor} | {f.name: f.message_type for f in descriptor.fields}
    return {
        field.name: owner
        for owner, message in owners.items()
        if message and owner not in ("cache", "batch")
        for field in message.fields
        if field.message_type == pb.Tensor.DESCRIPTOR and field.name != "slots"
    }


@cache
def other_caches(descriptor: Any) -> tuple[str, ...]:
    """The fields of a kernel request that name a cache besides its own."""
    layers = (f.name for f in descriptor.fields if f.message_type == pb.CacheLayer.DESCRIPTOR)
    return tuple(name for name in layers if name != "cache")


def layer_tensor(request: Any, name: str) -> Any:
    owner = layer_tensor_owners(request.DESCRIPTOR)[name]
    return getattr(getattr(request, owner) if owner else request, name)


def tune_tcp(peer: socket.socket) -> None:
    """Sends each frame at once, and finds out when the other end's node has vanished."""
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):  # macOS lacks one.
            peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def frame(data: bytes) -> bytes:
    return FRAME_HEADER.pack(len(data)) + data


def send_frame(peer: socket.socket, parts: list[Buffer], deadline: float | None = None) -> None:
    """Large parts are sent from where they lie."""
    waiting: list[Buffer] = [FRAME_HEADER.pack(sum(map(len, parts)))]
    for part in parts:
        if len(part) <= SMALL_BYTES:
            waiting.append(part)
        else:
            for data in (b"".join(waiting), part):
                _limit(peer, deadline)
                peer.sendall(data)
            waiting.clear()
    _limit(peer, deadline)
    peer.sendall(b"".join(waiting))


def receive_message(peer: socket.socket, size: int, deadline: float | None = None) -> Buffer:
    if size <= SMALL_BYTES:
        return receive(peer, size)
    receive_into(peer, message := allocate(size).data, deadline)
    return message


def receive(peer: socket.socket, size: int) -> bytes:
    chunks = []
    while size:
        if not (chunk := peer.recv(min(size, 1 << 20))):
            raise ConnectionResetError("the other end closed the lane")
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)


def receive_into(peer: socket.socket, memory: memoryview, deadline: float | None = None) -> None:
    while memory:
        if deadline is not None:  # A bound call's reply is spared even this call.
            _limit(peer, deadline)
        if not (size := peer.recv_into(memory)):
            raise ConnectionResetError("the other end closed the lane")
        memory = memory[size:]


def frame_size(peer: socket.socket) -> int:
    size: int = FRAME_HEADER.unpack(receive(peer, FRAME_HEADER.size))[0]
    return size


def _limit(peer: socket.socket, deadline: float | None) -> None:
    """A socket's timeout starts anew with each call, and a large frame takes many."""
    if deadline is not None:
        peer.settimeout(max(deadline - time.monotonic(), 1e-9))


def hang_up(peer: socket.socket) -> None:
    with suppress(OSError):
        socket.socket.shutdown(peer, socket.SHUT_RDWR)  # TLS's own would drop the encryption.
