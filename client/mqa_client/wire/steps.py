"""What both ends of a stream or a lane must agree on."""

import os
import select
import socket
import struct
import time
from typing import Any, TypeAlias

from mqa_client.wire import service_pb2 as pb

KernelRequest: TypeAlias = pb.LogitsRequest | pb.SelectRequest | pb.AttendRequest

STEPS_PER_STREAM = 16
MAX_ABANDONED = 1024
TOKEN_BYTES = 32
SPIN_SECONDS = 1e-3
FRAME_HEADER = struct.Struct("<I")

_INDEXER = ("q", "weights", "q_scales")
_ATTENTION = ("q", "sinks", "alibi_slopes")
_APPENDED = ("keys", "values")
LAYER_TENSORS = frozenset(_INDEXER + _ATTENTION + _APPENDED)


def layer_tensor(request: Any, name: str) -> pb.Tensor:
    """The field of a request for a tensor that changes from layer to layer."""
    if name in _APPENDED:
        request = request.append
    elif not isinstance(request, pb.AttendRequest):
        request = request.queries
    tensor: pb.Tensor = getattr(request, name)
    return tensor


def layer_tensors(request: Any) -> dict[str, pb.Tensor]:
    """All that are set."""
    is_attend = isinstance(request, pb.AttendRequest)
    owners = [
        (request, _ATTENTION) if is_attend else (request.queries, _INDEXER),
        (request.append, _APPENDED),
    ]
    return {n: getattr(owner, n) for owner, names in owners for n in names if owner.HasField(n)}


def frame(data: bytes) -> bytes:
    return FRAME_HEADER.pack(len(data)) + data


def spin_until_readable(poller: "select.poll") -> None:
    """Waking a sleeping CPU takes longer than most kernels, so a lane polls for a while first."""
    until = time.perf_counter() + SPIN_SECONDS
    while not poller.poll(0) and time.perf_counter() < until:
        os.sched_yield()  # The other end may be waiting for this very CPU.


def receive(peer: socket.socket, size: int) -> bytes:
    pieces = []
    while size:
        if not (piece := peer.recv(size, socket.MSG_WAITALL)):
            raise ConnectionResetError("the other end closed the lane")
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def frame_size(peer: socket.socket) -> int:
    size: int = FRAME_HEADER.unpack(receive(peer, FRAME_HEADER.size))[0]
    return size
