"""The way into a lane: a ticket from `OpenLane`, and a connection on which to show it."""

import asyncio
import mmap
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import grpc

from mqa_client.access import Access
from mqa_client.errors import InvalidArgument, Unavailable
from mqa_client.transport.addresses import host_of
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.steps import ADMITTED, HANDSHAKE_SECONDS, LaneMemory, tune_tcp

Entered = tuple[LaneMemory | None, socket.socket]
AsyncEntered = tuple[LaneMemory | None, socket.socket, asyncio.StreamReader, asyncio.StreamWriter]

_UNACKNOWLEDGED_MS = 40_000
_REFUSED = "the server did not take the ticket"
_TOO_OLD = "lane is 'tcp', but this server is too old to offer one; upgrade it, or leave lane out"


class SharedLanes:
    request = pb.OpenLaneRequest(bound_calls=True)

    @contextmanager
    def asking(self) -> Iterator[None]:
        """Around the call to `OpenLane`."""
        yield

    def enter(self, offer: pb.OpenLaneResponse, timeout: float | None = None) -> Entered:
        with ExitStack() as on_failure:
            peer = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            file = enter_lane(peer, offer, timeout)
            on_failure.pop_all()
        return LaneMemory.of(file, offer.size, offer.bound_offset), peer

    async def enter_async(self, offer: pb.OpenLaneResponse) -> AsyncEntered:
        memory, peer = await asyncio.to_thread(self.enter, offer)
        return memory, peer, *await asyncio.open_unix_connection(sock=peer)


class TcpLanes:
    request = pb.OpenLaneRequest(bound_calls=True, tcp=True)

    def __init__(self, address: str, access: Access) -> None:
        if (host := host_of(address)) is None:
            raise InvalidArgument(
                f"lane is 'tcp', but address is {address!r}; give a host and port, or lane=True"
            )
        self._host = host
        self._tls = access.lane_tls()
        self._server_name = None if self._tls is None else (access.server_name or host).rstrip(".")

    @contextmanager
    def asking(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            # An older server takes the request to be for shared memory.
            if "--lane-dir" in (error.details() or ""):
                raise InvalidArgument(_TOO_OLD) from None
            raise

    def enter(self, offer: pb.OpenLaneResponse, timeout: float | None = None) -> Entered:
        seconds = _handshake_seconds(timeout)
        with self._entering(offer, seconds) as on_failure:
            peer = on_failure.enter_context(self._connect(offer.port, seconds))
            if self._tls is not None:
                peer = self._tls.wrap_socket(peer, server_hostname=self._server_name)
                on_failure.enter_context(peer)
            peer.sendall(offer.token)
            # This also takes in what TLS sends after its handshake, which would pass for a reply.
            if peer.recv(len(ADMITTED)) != ADMITTED:
                raise ConnectionRefusedError(_REFUSED)
        return None, peer

    async def enter_async(self, offer: pb.OpenLaneResponse) -> AsyncEntered:
        with self._entering(offer, HANDSHAKE_SECONDS) as on_failure:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                peer = await asyncio.to_thread(self._connect, offer.port, HANDSHAKE_SECONDS)
                reader, writer = await asyncio.open_connection(
                    sock=peer, ssl=self._tls, server_hostname=self._server_name
                )
                on_failure.callback(writer.transport.abort)
                writer.write(offer.token)
                if await reader.read(len(ADMITTED)) != ADMITTED:
                    raise ConnectionRefusedError(_REFUSED)
        return None, peer, reader, writer

    def _connect(self, port: int, seconds: float) -> socket.socket:
        peer = socket.create_connection((self._host, port), seconds)
        tune_tcp(peer)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Keepalive waits while a request is on its way.
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)
        return peer

    @contextmanager
    def _entering(self, offer: pb.OpenLaneResponse, seconds: float) -> Iterator[ExitStack]:
        if not offer.port:
            raise InvalidArgument(_TOO_OLD)
        try:
            with ExitStack() as on_failure:
                yield on_failure
                on_failure.pop_all()
        except OSError as error:
            if isinstance(error, TimeoutError) and seconds < HANDSHAKE_SECONDS:
                raise  # The call's own deadline.
            reason = str(error) or "timed out"
            raise Unavailable(f"the lane's port, {offer.port} of {self._host}: {reason}") from error


def lanes_for(lane: object, address: str, access: Access) -> SharedLanes | TcpLanes | None:
    # Release 0.1.0 takes any true value, such as "1" from the environment, for shared memory.
    if isinstance(lane, str) and lane.strip().lower() == "tcp":
        return TcpLanes(address, access)
    return SharedLanes() if lane else None


def enter_lane(
    peer: socket.socket, offer: pb.OpenLaneResponse, timeout: float | None = None
) -> mmap.mmap:
    """Connects, and exchanges the ticket for the lane's memory."""
    peer.settimeout(_handshake_seconds(timeout))
    try:
        peer.connect(offer.socket)
    except (FileNotFoundError, PermissionError) as error:
        raise ConnectionError(f"the lane's socket, {offer.socket}: {error.strerror}") from None
    peer.sendall(offer.token)
    if not (descriptors := socket.recv_fds(peer, len(ADMITTED), 1)[1]):
        raise ConnectionRefusedError(_REFUSED)
    with os.fdopen(descriptors[0], "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def _handshake_seconds(timeout: float | None) -> float:
    return HANDSHAKE_SECONDS if timeout is None else min(max(timeout, 1e-9), HANDSHAKE_SECONDS)
