"""Lanes: a Unix socket for a stream's messages, and shared memory for its tensors.

The memory has no name. It reaches only a client that brings a token from `OpenLane`, as a file
descriptor, and the system frees it when both ends have gone.
"""

import fcntl
import mmap
import os
import secrets
import socket
import socketserver
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mqa_client.wire import bound as wire
from mqa_client.wire.steps import TOKEN_BYTES, LaneMemory, receive
from mqa_server.caches.limits import Limits
from mqa_server.errors import LimitExceeded, Stopping, check_limit
from mqa_server.transport.frames import Frames, hang_up, is_connected
from mqa_server.transport.outcomes import Origin, new_request_id
from mqa_server.transport.streams import Streams

_TOKEN_SECONDS = 10


class _Offer(NamedTuple):
    expiry: float
    bound_offset: int


class Lanes(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, folder: Path, streams: Streams, limits: Limits) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder.absolute() / f"mqa-{secrets.token_hex(4)}.sock"
        super().__init__(str(self._path), socketserver.BaseRequestHandler)
        self._path.chmod(0o666)  # The token, not the file's mode, keeps others out.
        self._streams = streams
        self._limits = limits
        self._lock = threading.Lock()
        self._offers: dict[bytes, _Offer] = {}
        threading.Thread(
            target=self.serve_forever, args=[0.1], name="mqa-lanes", daemon=True
        ).start()

    def offer(self, bound_calls: bool) -> dict[str, Any]:
        self._streams.check_room()
        token, now, size = (
            secrets.token_bytes(TOKEN_BYTES),
            time.monotonic(),
            self._limits.lane_bytes,
        )
        bound_offset = size + -size % mmap.PAGESIZE if bound_calls else 0
        with self._lock:
            offers = {t: offer for t, offer in self._offers.items() if offer.expiry > now}
            check_limit(
                "the number of lanes on offer",
                len(offers) + 1,
                "max_streams",
                self._limits.max_streams,
            )
            self._offers = offers | {token: _Offer(now + _TOKEN_SECONDS, bound_offset)}
        return {
            "socket": str(self._path),
            "token": token,
            "size": size,
            "bound_offset": bound_offset,
        }

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
        self._path.unlink(missing_ok=True)

    def finish_request(self, request: Any, client_address: object) -> None:
        # A client may vanish at any point. Its lane then simply ends.
        with suppress(OSError, LimitExceeded, Stopping):
            request.settimeout(_TOKEN_SECONDS)
            token = receive(request, TOKEN_BYTES)
            with self._lock:
                offer = self._offers.pop(token, None)
            if offer and time.monotonic() < offer.expiry:
                request.settimeout(None)
                self._serve(request, offer.bound_offset)

    def _serve(self, peer: socket.socket, bound_offset: int) -> None:
        general = self._limits.lane_bytes
        size = bound_offset + wire.MEMORY_BYTES if bound_offset else general
        with open(
            os.memfd_create("mqa-lane", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "r+b"
        ) as file:
            file.truncate(size)
            # Were the client to shrink the memory, reading it would kill this process.
            fcntl.fcntl(
                file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            )
            memory = LaneMemory.of(mmap.mmap(file.fileno(), size), general, bound_offset)
            origin = Origin(new_request_id(), "lane")
            with self._streams.open(
                origin, partial(is_connected, peer), partial(hang_up, peer), memory
            ) as stream:
                socket.send_fds(peer, [b"\0"], [file.fileno()])
                Frames(peer, stream, self._limits.max_request_bytes).serve()
