"""Serves a lane's socket, once its client has been admitted."""

import os
import select
import socket
import time
from collections.abc import Callable

from mqa_client.wire import bound as wire
from mqa_client.wire.buffers import Buffer
from mqa_client.wire.codecs import attachment_head
from mqa_client.wire.steps import (
    SPIN_SECONDS,
    frame,
    frame_size,
    receive,
    receive_into,
    receive_message,
    send_frame,
)
from mqa_server.engine.staging import LaneBuffer
from mqa_server.errors import LimitExceeded
from mqa_server.operations.transfers import TRANSFER_BYTES
from mqa_server.transport.streams import Stream, too_large

_SKIPPED_AT_ONCE = 1 << 20
_BUFFER_BYTES = TRANSFER_BYTES + (64 << 10)
_IN_BUFFER = 256 - len(attachment_head(TRANSFER_BYTES))
"""Where a large request starts in the lane's buffer, so that its first tensor is aligned."""


class Frames:
    def __init__(self, peer: socket.socket, stream: Stream, max_request_bytes: int) -> None:
        self._peer = peer
        self._stream = stream
        self._limit = max_request_bytes
        self._workspace = stream.workspace
        self._buffer = stream.workspace.lane_buffer or LaneBuffer(None, _BUFFER_BYTES)
        stream.workspace.lane_buffer = self._buffer
        self._readable = select.poll()
        self._readable.register(peer, select.POLLIN)
        # TLS may have decrypted more than was asked for, which the socket no longer shows.
        self._buffered: Callable[[], int] = getattr(peer, "pending", int)

    def serve(self) -> None:
        """Returns only by raising."""
        stream, workspace, answered = self._stream, self._workspace, 0
        while True:
            if (requested := self._wait(answered)) != answered:
                workspace.sequence = answered = requested
                with stream:
                    if (refusal := stream.answer_bound(None)) is not None:
                        self._peer.sendall(frame(bytes(refusal)))
                    self._readable.poll(0)  # Orders the store that says done before this load.
                    if workspace.words[wire.CLIENT_ASLEEP]:
                        self._peer.sendall(wire.BELL)
            elif (size := frame_size(self._peer)) or not workspace.is_shared:
                self._answer(size)

    def _wait(self, answered: int) -> int:
        """Until the socket has a frame, or the shared memory a new number, which it returns.

        Waking a sleeping CPU takes longer than most kernels, so it polls for a while. A system
        call also orders this end's store before its next load.
        """
        words, poll, stream = self._workspace.words, self._readable.poll, self._stream
        until = time.perf_counter() + SPIN_SECONDS
        while (requested := words[wire.REQUESTED]) == answered and not (
            poll(0) or self._buffered()
        ):
            if time.perf_counter() > until or not stream.is_latest:  # Two would fight for the GIL.
                words[wire.SERVER_ASLEEP] = 1
                if not poll(0) and words[wire.REQUESTED] == answered:
                    poll()
                words[wire.SERVER_ASLEEP] = 0
            else:
                os.sched_yield()  # The client may be waiting for this very CPU.
        return requested

    def _answer(self, size: int) -> None:
        memory, stream = self._workspace.memory, self._stream
        request: Buffer | LimitExceeded
        if size > self._limit:
            for done in range(0, size, _SKIPPED_AT_ONCE):
                receive(self._peer, min(_SKIPPED_AT_ONCE, size - done))
            request = too_large(size, self._limit)
        elif self._workspace.is_shared or not 0 < size <= wire.REPLY_AT - wire.REQUEST_MESSAGE_AT:
            request = self._receive(size)
        else:
            # A bound call lands where the GPU reads it.
            receive_into(
                self._peer,
                request := memory[wire.REQUEST_MESSAGE_AT : wire.REQUEST_MESSAGE_AT + size],
            )
            if request[0] == wire.TAG:
                with stream:
                    reply = stream.answer_bound(size)
                    self._peer.sendall(frame(reply) if isinstance(reply, bytes) else reply or b"")
                return
            request = bytes(request)
        with stream:
            send_frame(self._peer, stream.answer(request))

    def _receive(self, size: int) -> Buffer:
        """A transfer lands where the GPU reads it, unless the client could change it there."""
        if self._buffer.is_shared or size > _BUFFER_BYTES - _IN_BUFFER:
            return receive_message(self._peer, size)
        receive_into(self._peer, request := self._buffer.array[_IN_BUFFER:][:size].data)
        return request


def is_connected(peer: socket.socket) -> bool:
    """It may have sent a bell, so this asks for the hang-up and not for data."""
    closed = select.poll()
    closed.register(peer, select.POLLRDHUP)
    return not closed.poll(0)
