"""The transport of `AsyncClient`."""

import asyncio
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import grpc

from mqa_client.calling import Rpc, typed_errors
from mqa_client.errors import Unavailable
from mqa_client.transport.base import Flight, Transport, is_large, unary_reply
from mqa_client.transport.links import Link, closing_on_error, link_errors, raise_if_failed
from mqa_client.transport.overlap import send_overlapped_async
from mqa_client.transport.retries import Retries
from mqa_client.wire import LARGE_MESSAGES, REQUEST_ID, chunks
from mqa_client.wire import bound as wire
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.buffers import Buffer, allocate, regrouped
from mqa_client.wire.steps import FRAME_HEADER, LaneMemory


@contextmanager
def _closed_channel() -> Iterator[None]:
    try:
        yield
    except asyncio.CancelledError:
        # gRPC raises this when the channel is closed too.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise Unavailable("the stream was closed") from None


class _Stream(Link):
    def __init__(self, call: Any) -> None:
        super().__init__()
        self._call = call
        self._accepted = False
        self._assembler = chunks.Assembler()

    async def read_headers(self) -> None:
        """A stream that was refused has none."""
        if not self._accepted:
            with _closed_channel():
                headers = await self._call.initial_metadata()
            self._accepted, self.takes_large = REQUEST_ID in headers, LARGE_MESSAGES in headers

    async def exchange(self, request: list[Buffer]) -> Any:
        await self.read_headers()
        with _closed_channel():
            await self._write(request)
            while (data := await self._call.read()) is not grpc.aio.EOF:
                if (response := self._assembler.add(data)) is not None:
                    return response
        raise Unavailable("the server ended the stream")

    def send_bound(self, end: int, timeout: float | None) -> None:
        self._unsent = bytes(self.bound_memory[wire.REQUEST_MESSAGE_AT : end])

    async def receive_bound(self) -> Any:
        return await self.exchange([self._unsent])

    async def _write(self, request: list[Buffer]) -> None:
        """Leaves a refused stream to the read, which says why. A failed write would hide that."""
        try:
            if self._accepted:
                for message in chunks.messages(request, may_chunk=self.takes_large):
                    await self._call.write(message)
        except (asyncio.InvalidStateError, grpc.RpcError):
            raise Unavailable("the stream has ended") from None

    def is_open(self) -> bool:
        return not self._call.done()

    def _close(self) -> None:
        self._call.cancel()


class _Lane(Link):
    def __init__(
        self,
        memory: LaneMemory | None,
        peer: socket.socket,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        super().__init__(memory)
        self._socket = peer
        self._reader = reader
        self._writer = writer

    async def exchange(self, request: list[Buffer]) -> Any:
        header = FRAME_HEADER.pack(sum(map(len, request)))
        for group in regrouped([header, *request], chunks.CHUNK_BYTES):
            self._writer.write(b"".join(group))
            await self._writer.drain()
        while not (reply := await self._frame()):  # A late bell.
            pass
        return reply

    def send_bound(self, end: int, timeout: float | None) -> None:
        if (words := self._words) is None:
            self._writer.write(bytes(self.bound_memory[wire.REQUEST_AT : end]))
            return
        words[wire.CLIENT_ASLEEP] = 1  # An event loop cannot poll.
        self._publish(words)
        self._writer.write(wire.BELL)

    async def receive_bound(self) -> Buffer | None:
        """None once shared memory holds the results."""
        while not (reply := await self._frame()):
            if self._words is not None and self._words[wire.DONE] == self._sequence:
                return None
        return reply

    async def _frame(self) -> Buffer:
        (size,) = FRAME_HEADER.unpack(await self._reader.readexactly(FRAME_HEADER.size))
        if size <= chunks.CHUNK_BYTES:
            return await self._reader.readexactly(size)
        message = rest = allocate(size).data
        while rest:
            if not (data := await self._reader.read(len(rest))):
                raise ConnectionResetError("the other end closed the lane")
            rest[: len(data)], rest = data, rest[len(data) :]
        return message

    def is_open(self) -> bool:
        return not (self._reader.at_eof() or self._writer.is_closing())

    def _close(self) -> None:
        self._writer.transport.abort()  # `close` would first wait for the server to read.

    def disown(self) -> None:
        self._socket.close()


class AsyncTransport(Transport[_Stream | _Lane]):
    _grpc = grpc.aio

    async def send(self, rpc: Rpc, step: pb.Step | None = None) -> Any:
        retries = Retries(rpc, self.retries)
        while True:
            try:
                return await self._send_once(retries.rpc, step)
            except (grpc.RpcError, Unavailable) as error:
                if self.is_closed:
                    raise
                await asyncio.sleep(retries.pause_after(error))

    async def advance(self, earlier: list[Any], step: pb.Step, timeout: float | None) -> Any:
        if (bound := self._take(earlier)) is None:
            return None
        link = bound.link
        with suppress(Unavailable), self._using(link), typed_errors(), link_errors():
            async with asyncio.timeout(timeout):
                reply = await link.exchange(link.pack_advance(bound, step, timeout))
            return link.unpack_advance(bound, reply)

    async def send_all(self, rpcs: Iterator[Rpc], send: Callable[[Rpc], Any]) -> None:
        if self._lanes is not None:
            await send_overlapped_async(rpcs, send)
        else:
            for rpc in rpcs:
                await send(rpc)

    async def finish(self, flight: Flight) -> Any:
        left = None if flight.deadline is None else flight.deadline - time.monotonic()
        try:
            with typed_errors(), link_errors():
                async with asyncio.timeout(left):
                    reply = await flight.bound.link.receive_bound()
        except BaseException:
            self.abandon(flight)
            raise
        return self._land(flight, reply)

    async def _send_once(self, rpc: Rpc, step: pb.Step | None = None) -> Any:
        with self._fenced(rpc):
            outcome = None
            if (is_needed := self._needs_link(rpc, step)) or self._gains_from_link(rpc):
                with link_errors():
                    async with asyncio.timeout(rpc.timeout):
                        if link := await self._link_for(rpc, is_needed):
                            with self._using(link):
                                outcome = link.unpack(await link.exchange(link.pack(rpc, step)))
            if outcome is None:
                return unary_reply(rpc, await self._unary(rpc))
            return raise_if_failed(outcome)

    async def close(self) -> None:
        if (channel := self._detach()) is not None:
            await channel.close()

    async def _link_for(self, rpc: Rpc, is_needed: bool) -> _Stream | _Lane | None:
        """None for a call that is to be unary."""
        if (link := self._idle_link()) is None:
            with self._opening(is_needed):
                link = self._track(await self._new_link())
            if link is None:
                return None
            link.is_one_off = not is_needed and self._lanes is None
        if isinstance(link, _Stream) and is_large(rpc):
            with closing_on_error(link):
                await link.read_headers()
        return link if is_needed else self._if_it_takes_large(link)

    async def _new_link(self) -> _Stream | _Lane:
        if (lanes := self._lanes) is None:
            return _Stream(self._start("RunSteps"))
        with lanes.asking():
            offer = await self._send_once(Rpc(lanes.request, None))
        with link_errors():
            lane = _Lane(*await lanes.enter_async(offer))
        lane.takes_large = offer.large_messages
        return lane
