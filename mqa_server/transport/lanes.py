"""Lanes: private connections for a client's kernel calls, over shared memory or TCP.

`OpenLane` gives a one-time ticket, so a lane is open only to those whom gRPC admits. Shared memory
has no name: it reaches the client as a file descriptor, and is freed when both ends have gone.
"""

import fcntl
import mmap
import os
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mqa_client.wire import bound as wire
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.steps import (
    ADMITTED,
    HANDSHAKE_SECONDS,
    TOKEN_BYTES,
    LaneMemory,
    hang_up,
    tune_tcp,
)
from mqa_kernels import InvalidArgument
from mqa_server.caches.limits import Limits
from mqa_server.transport.frames import Frames, is_connected
from mqa_server.transport.listener import Listener
from mqa_server.transport.outcomes import Origin, new_request_id
from mqa_server.transport.streams import Stream, Streams

_MAX_OFFERS = 4096
"""A further one replaces the oldest, so tickets that were never shown keep no one out."""


class _Offer(NamedTuple):
    expiry: float
    is_tcp: bool
    bound_offset: int


class Lanes:
    def __init__(self, streams: Streams, limits: Limits) -> None:
        self._streams = streams
        self._limits = limits
        self._lock = threading.Lock()
        self._offers: dict[bytes, _Offer] = {}
        self._listening = ExitStack()
        self._path: Path | None = None
        self.port: int | None = None

    def listen_in(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        path = folder.absolute() / f"mqa-{secrets.token_hex(4)}.sock"
        listening = socket.create_server(str(path), family=socket.AF_UNIX)
        self._listening.callback(path.unlink, missing_ok=True)
        self._listening.callback(Listener(listening, self._serve_shared).stop)
        path.chmod(0o666)  # The ticket, not the file's mode, keeps others out.
        self._path = path

    def listen_on(self, host: str, port: int, tls: Callable[[], ssl.SSLContext] | None) -> None:
        # As gRPC does, take either wildcard for both IPv4 and IPv6.
        both = host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6()
        family, *_, address = socket.getaddrinfo("::" if both else host, port)[0]
        listening = socket.create_server(address, family=family, dualstack_ipv6=both)
        self._listening.callback(Listener(listening, self._serve_tcp, tls).stop)
        self.port = listening.getsockname()[1]

    def stop(self) -> None:
        self._listening.close()

    def offer(self, request: pb.OpenLaneRequest) -> dict[str, Any]:
        if request.tcp:
            if self.port is None:
                raise InvalidArgument(
                    "lane is 'tcp', but this server offers none; start it with --lane-port"
                )
            return {"port": self.port, "token": self._issue(is_tcp=True)}
        if self._path is None:
            raise InvalidArgument(
                "lane is set, but this server offers none; start it with --lane-dir"
            )
        size = self._limits.lane_bytes
        bound_offset = size + -size % mmap.PAGESIZE if request.bound_calls else 0
        return {
            "socket": str(self._path),
            "token": self._issue(is_tcp=False, bound_offset=bound_offset),
            "size": size,
            "bound_offset": bound_offset,
        }

    def _issue(self, is_tcp: bool, bound_offset: int = 0) -> bytes:
        self._streams.check_room()
        ticket, expiry = secrets.token_bytes(TOKEN_BYTES), time.monotonic() + HANDSHAKE_SECONDS
        with self._lock:
            self._offers[ticket] = _Offer(expiry, is_tcp, bound_offset)
            if len(self._offers) > _MAX_OFFERS:
                del self._offers[next(iter(self._offers))]
        return ticket

    def _redeem(self, ticket: bytes, is_tcp: bool) -> _Offer:
        with self._lock:
            offer = self._offers.pop(ticket, None)
        if offer is None or offer.is_tcp != is_tcp or time.monotonic() > offer.expiry:
            raise PermissionError("the ticket is not on offer")
        return offer

    def _serve_tcp(self, peer: socket.socket, ticket: bytes) -> None:
        self._redeem(ticket, is_tcp=True)
        tune_tcp(peer)
        host, port, *_ = peer.getpeername()
        name = f"[{host}]" if ":" in host else host
        with self._open(peer, f"lane:{name}:{port}") as stream:
            peer.sendall(ADMITTED)
            Frames(peer, stream, self._limits.max_request_bytes).serve()

    def _serve_shared(self, peer: socket.socket, ticket: bytes) -> None:
        bound_offset = self._redeem(ticket, is_tcp=False).bound_offset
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
            with self._open(peer, "lane", memory) as stream:
                socket.send_fds(peer, [ADMITTED], [file.fileno()])
                Frames(peer, stream, self._limits.max_request_bytes).serve()

    def _open(
        self, peer: socket.socket, name: str, memory: LaneMemory | None = None
    ) -> AbstractContextManager[Stream]:
        origin = Origin(new_request_id(), name)
        return self._streams.open(
            origin, partial(is_connected, peer), partial(hang_up, peer), memory
        )
