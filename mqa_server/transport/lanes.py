"""Lanes: a Unix socket for a stream's messages, and shared memory for its tensors.

The memory has no name. It reaches only a client that brings a token from `OpenLane`, as a file
descriptor, and the system frees it when both ends have gone.
"""

import fcntl
import mmap
import os
import secrets
import select
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mqa_client.wire.steps import TOKEN_BYTES, frame, frame_size, receive, spin_until_readable
from mqa_server.caches.limits import Limits
from mqa_server.errors import LimitExceeded, Stopping, check_limit
from mqa_server.transport.outcomes import Origin, new_request_id
from mqa_server.transport.streams import Streams

_TOKEN_SECONDS = 10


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
        self._expiry_by_token: dict[bytes, float] = {}
        threading.Thread(
            target=self.serve_forever, args=[0.1], name="mqa-lanes", daemon=True
        ).start()

    def offer(self) -> dict[str, Any]:
        self._streams.check_room()
        token, now = secrets.token_bytes(TOKEN_BYTES), time.monotonic()
        with self._lock:
            offers = {t: expiry for t, expiry in self._expiry_by_token.items() if expiry > now}
            check_limit(
                "the number of lanes on offer",
                len(offers) + 1,
                "max_streams",
                self._limits.max_streams,
            )
            self._expiry_by_token = offers | {token: now + _TOKEN_SECONDS}
        return {"socket": str(self._path), "token": token, "size": self._limits.lane_bytes}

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
                expiry = self._expiry_by_token.pop(token, 0)
            if time.monotonic() < expiry:
                request.settimeout(None)
                self._serve(request)

    def _serve(self, peer: socket.socket) -> None:
        size = self._limits.lane_bytes
        with open(
            os.memfd_create("mqa-lane", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "r+b"
        ) as file:
            file.truncate(size)
            # If the client could shrink the memory, reading it would raise SIGBUS here.
            fcntl.fcntl(
                file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            )
            memory = memoryview(mmap.mmap(file.fileno(), size))
            origin = Origin(new_request_id(), "lane")
            with self._streams.open(
                origin, partial(_is_connected, peer), partial(_hang_up, peer), memory
            ) as stream:
                socket.send_fds(peer, [b"\0"], [file.fileno()])
                for response in stream.answers(self._requests(peer)):
                    peer.sendall(frame(response))

    def _requests(self, peer: socket.socket) -> Iterator[bytes | LimitExceeded]:
        readable, limit = select.poll(), self._limits.max_request_bytes
        readable.register(peer, select.POLLIN)
        while True:
            if (size := frame_size(peer)) <= limit:
                yield receive(peer, size)
            else:
                for done in range(0, size, limit):
                    receive(peer, min(limit, size - done))
                yield LimitExceeded(
                    f"the request has {size} bytes; the limit, max_request_bytes, is {limit}"
                )
            if len(self._streams) == 1:  # With more, polling would take the GIL from the others.
                spin_until_readable(readable)


def _is_connected(peer: socket.socket) -> bool:
    try:
        return bool(peer.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except BlockingIOError:
        return True
    except OSError:
        return False


def _hang_up(peer: socket.socket) -> None:
    with suppress(OSError):
        peer.shutdown(socket.SHUT_RDWR)
