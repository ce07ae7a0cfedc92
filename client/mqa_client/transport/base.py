"""What the blocking and the asyncio transport share: all but the waiting."""

import mmap
import os
import random
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import grpc

from mqa_client.errors import DeadlineExceeded, MqaError, Unavailable, from_failure
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.service_pb2_grpc import MqaServiceStub
from mqa_client.wire.steps import MAX_ABANDONED, STEPS_PER_STREAM, layer_tensors

# The server limits requests and replies.
_CHANNEL_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1))
_KERNELS = {pb.LogitsRequest: "logits", pb.SelectRequest: "select", pb.AttendRequest: "attend"}
_WRITES = (pb.WriteRequest, pb.ImportBlocksRequest, pb.CopyBlocksRequest)
_HANDSHAKE_SECONDS = 10
_RANDOM = random.SystemRandom()


class Link:
    """A stream or a lane. It carries one call at a time; calls in flight together get one each."""

    def __init__(self, memory: mmap.mmap | None = None) -> None:
        self._memory = memory
        self._steps: list[pb.Step | None] = [None] * STEPS_PER_STREAM
        self._opened = 0

    def is_open(self) -> bool:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def pack(self, request: Any, timeout: float | None, step: pb.Step | None) -> pb.RunStepsRequest:
        if self._memory is not None:
            _move_to(self._memory, request)
        # 0 would mean no deadline.
        message = pb.RunStepsRequest(timeout=0 if timeout is None else max(timeout, 1e-9))
        getattr(message, _KERNELS[type(request)]).CopyFrom(request)
        if step is not None:
            place = next((i for i, known in enumerate(self._steps) if known is step), None)
            if place is None:
                place, self._opened = self._opened % STEPS_PER_STREAM, self._opened + 1
                self._steps[place] = step
                message.open.CopyFrom(step)
            message.step = place
        return message

    def unpack(self, response: pb.RunStepsResponse) -> Any:
        outcome = getattr(response, response.WhichOneof("outcome") or "failure")
        if self._memory is not None:
            for _, value in outcome.ListFields():
                if isinstance(value, pb.Tensor) and value.HasField("region"):
                    offset = value.region.offset
                    value.data = self._memory[offset : offset + value.region.size]
        return outcome


L = TypeVar("L", bound=Link)


class Transport(Generic[L]):
    """Opens its channel on first use, as an asyncio channel belongs to the loop that runs then."""

    _open_channel: Callable[..., Any]

    def __init__(self, address: str, timeout: float | None, lane: bool) -> None:
        self.timeout = timeout
        self._address = address
        self._lane = lane
        self._lock = threading.Lock()
        self._channel: Any = None
        self._stub: Any = None
        self._closed = False
        self._idle: list[L] = []
        self._abandoned: deque[int] = deque(maxlen=MAX_ABANDONED)

    def _rpc(self, name: str) -> Any:
        with self._lock:
            if self._closed:
                raise MqaError("the client is closed")
            if self._channel is None:
                self._channel = self._open_channel(self._address, _CHANNEL_OPTIONS)
                self._stub = MqaServiceStub(self._channel)
        return getattr(self._stub, name)

    def _unary(self, request: Any, timeout: float | None) -> Any:
        return self._rpc(request.DESCRIPTOR.name.removesuffix("Request"))(request, timeout=timeout)

    def _needs_link(self, request: Any, step: pb.Step | None) -> bool:
        return step is not None or (self._lane and type(request) in _KERNELS)

    def _idle_link(self) -> L | None:
        with self._lock:
            while self._idle:
                if (link := self._idle.pop()).is_open():
                    return link
                link.close()
        return None

    @contextmanager
    def _using(self, link: L) -> Iterator[None]:
        try:
            yield
        except BaseException:
            link.close()  # Its reply may still come, and would be taken for the next call's.
            raise
        with self._lock:
            if self._closed:
                link.close()
            else:
                self._idle.append(link)

    @contextmanager
    def _fenced(self, request: Any) -> Iterator[None]:
        """Tells the server, with each write, of earlier writes that must no longer land."""
        if not (
            isinstance(request, _WRITES)
            or (type(request) in _KERNELS and request.HasField("append"))
        ):
            yield
            return
        with self._lock:
            abandoned = list(self._abandoned)
        request.fence.id = number = _RANDOM.getrandbits(63) + 1
        request.fence.abandoned[:] = abandoned
        try:
            yield
        except BaseException as error:
            if not _is_refusal(error):
                with self._lock:
                    self._abandoned.append(number)
            raise
        with self._lock:
            for told in set(abandoned).intersection(self._abandoned):
                self._abandoned.remove(told)

    def _detach(self) -> Any:
        """Refuses further calls. Returns the channel to close, if there is one."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().close()
            return self._channel


def checked(outcome: Any) -> Any:
    if isinstance(outcome, pb.Failure):
        raise from_failure(outcome.code, outcome.message)
    return outcome


@contextmanager
def link_errors() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise DeadlineExceeded("no reply came in time") from None
    except (OSError, EOFError) as error:
        raise Unavailable(f"the link to the server failed: {error}") from None


def enter_lane(peer: socket.socket, offer: pb.OpenLaneResponse) -> mmap.mmap:
    """Connects, and trades the token for the lane's memory."""
    peer.settimeout(_HANDSHAKE_SECONDS)
    peer.connect(offer.socket)
    peer.sendall(offer.token)
    if not (descriptors := socket.recv_fds(peer, 1, 1)[1]):
        raise ConnectionRefusedError("the server did not take the token")
    with os.fdopen(descriptors[0], "r+b") as file:
        return mmap.mmap(file.fileno(), offer.size)


def _move_to(memory: mmap.mmap, request: Any) -> None:
    """Tensors that do not fit stay in the message."""
    offset = 0
    for tensor in layer_tensors(request).values():
        data = tensor.data
        if offset + len(data) <= len(memory):
            memory[offset : offset + len(data)] = data
            tensor.data, tensor.region.offset, tensor.region.size = b"", offset, len(data)
            offset += len(data)


def _is_refusal(error: BaseException) -> bool:
    """Whether the server has answered, so that the call is over."""
    if isinstance(error, grpc.RpcError):
        return error.code().name not in ("DEADLINE_EXCEEDED", "UNAVAILABLE", "CANCELLED", "UNKNOWN")
    return isinstance(error, MqaError) and not isinstance(error, DeadlineExceeded | Unavailable)
