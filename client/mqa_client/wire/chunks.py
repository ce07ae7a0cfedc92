"""A large message of a gRPC stream, sent as several.

gRPC holds the GIL while it copies a message, in and out, for about a millisecond a megabyte. Every
other call of the process waits for that.
"""

import struct
from collections.abc import Iterator

import numpy as np

from mqa_client.wire import WireError
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.buffers import Buffer, allocate, regrouped
from mqa_client.wire.codecs import attachment_head, split_attachment

CHUNK_BYTES = 1 << 20
LARGE_BYTES = 2 * CHUNK_BYTES
"""A message of more than this is sent in chunks."""

_TAG = pb.RunStepsRequest(chunk_of=1).SerializeToString()[:1]
"""The field has the same number in a response."""
_HEADER = struct.Struct("<cQ")


def messages(parts: list[Buffer], *, may_chunk: bool) -> Iterator[bytes]:
    """What to send for the message that has these parts. Each chunk is copied when it is due."""
    total = sum(map(len, parts))
    if total <= LARGE_BYTES or not may_chunk:
        yield b"".join(parts)
        return
    for group in regrouped(parts, CHUNK_BYTES):
        yield b"".join([_HEADER.pack(_TAG, total), attachment_head(sum(map(len, group))), *group])


class TooLarge(Exception):
    def __init__(self, size: int) -> None:
        self.size = size


class Assembler:
    """Puts together the messages that one end of a stream receives."""

    def __init__(self, limit: int = 2**63) -> None:
        self._limit = limit
        self._message, self._total, self._received = allocate(0), 0, 0

    def add(self, data: bytes) -> Buffer | None:
        """The whole message, or None while chunks are missing. An error drops those so far."""
        if not self._received and data[:1] != _TAG:
            return data
        try:
            return self._add_chunk(data)
        except Exception:
            self._reset()
            raise

    def _add_chunk(self, data: bytes) -> Buffer | None:
        if data[:1] != _TAG:
            missing = self._total - self._received
            raise WireError(f"chunk_of is missing; the last message still lacks {missing} bytes")
        chunk, rest = split_attachment(memoryview(data)[_HEADER.size :])
        if not chunk or rest:
            raise WireError("chunk_of is set; the only other field must be a non-empty attachment")
        _, total = _HEADER.unpack_from(data)
        start, end = self._received, self._received + len(chunk)
        if start and total != self._total:
            raise WireError(f"chunk_of is {total}; in the chunks before, it was {self._total}")
        if end > total:
            raise WireError(f"chunk_of is {total}; the chunks have {end} bytes")
        if total <= self._limit:
            if not start:
                self._message = allocate(total)
            self._message[start:end] = np.frombuffer(chunk, np.uint8)
        self._total, self._received, message = total, end, self._message
        if end < total:
            return None
        if total > self._limit:  # Not before the last chunk, as each message gets one response.
            raise TooLarge(total)
        self._reset()
        return message.data

    def _reset(self) -> None:
        self._message, self._total, self._received = allocate(0), 0, 0
