"""The memory of a link's bound calls, which has the same layout at both ends.

A request is the span from `REQUEST_AT`: a frame's size, the tag and length of `bound_call`, a
header and the tensors. A reply is the like from `REPLY_AT`. Over shared memory nothing is sent: the
client writes a sequence number after its request, and the GPU writes it back after the results.
"""

import struct

from mqa_client.wire import service_pb2 as pb

BINDINGS_PER_LINK = 16
ALIGNMENT = 64
MAX_SCALARS = 8
MAX_TENSOR_BYTES = 2 << 20
"""In each direction."""

# Indices of 32-bit words. Each end writes to a cache line of its own.
REQUESTED, CLIENT_ASLEEP, DONE, SERVER_ASLEEP = 0, 1, 16, 17

TAG = pb.RunStepsRequest(bound_call=b"").SerializeToString()[0]
"""`bound_reply` has the same."""
FRAME_BYTES = 4
PREFIX = struct.Struct("<IB4s")
REQUEST = struct.Struct("<iiQd")
"""The binding, the layer, a write's fence id, and the timeout or 0."""
TIMINGS = struct.Struct("<3f")
"""Seconds to validate, in the queue, and from the launch to its end."""
REPLY = struct.Struct("<3fi")
"""The timings, and the NaN count."""

SCALARS_AT = 256
"""Each is a float64."""
TENSORS_AT = SCALARS_AT + 8 * MAX_SCALARS
REQUEST_HEADER_AT = SCALARS_AT - REQUEST.size
REQUEST_AT = REQUEST_HEADER_AT - PREFIX.size
RESULTS_AT = TENSORS_AT + MAX_TENSOR_BYTES + ALIGNMENT
REPLY_HEADER_AT = RESULTS_AT - REPLY.size
REPLY_AT = REPLY_HEADER_AT - PREFIX.size
REQUEST_MESSAGE_AT, REPLY_MESSAGE_AT = REQUEST_AT + FRAME_BYTES, REPLY_AT + FRAME_BYTES
"""Past the frame's size, which a gRPC stream does not send."""
NAN_COUNT = (REPLY_HEADER_AT + TIMINGS.size) // 4
MEMORY_BYTES = 2 * MAX_TENSOR_BYTES + 4096

BELL = bytes(FRAME_BYTES)
"""An empty frame, which wakes the other end of a shared-memory lane."""


def prefix(start: int, end: int) -> bytes:
    """What makes the span `[start, end)` a frame. The length is a varint padded to four bytes."""
    length = end - start - PREFIX.size
    varint = bytes(length >> shift & 0x7F | 0x80 * (shift < 21) for shift in (0, 7, 14, 21))
    return PREFIX.pack(end - start - FRAME_BYTES, TAG, varint)
