"""The calls of one stream or lane, and the steps that they share."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from mqa_client.wire import WireError, chunks
from mqa_client.wire import bound as wire
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.buffers import Buffer
from mqa_client.wire.codecs import SharedMemoryCodec, TensorCodec, decode
from mqa_client.wire.steps import STEPS_PER_STREAM, LaneMemory
from mqa_kernels import InvalidArgument
from mqa_kernels.checks import check_int
from mqa_server.engine.job import Caller, Stopwatch
from mqa_server.engine.staging import LaneBuffer
from mqa_server.engine.workspace import Workspace
from mqa_server.errors import Cancelled, Expired, LimitExceeded, Stopping, check_limit
from mqa_server.operations.call import Step
from mqa_server.transport.bindings import Bindings, Unbound
from mqa_server.transport.calls import Calls
from mqa_server.transport.decode import decode_step
from mqa_server.transport.encode import fill
from mqa_server.transport.outcomes import Origin, Outcomes

_BOUND_TAG = bytes([wire.TAG])
_REPLY_SECONDS = 0.5
_NAMES = {
    field.name: field.message_type.name.removesuffix("Request")
    for field in pb.RunStepsRequest.DESCRIPTOR.oneofs_by_name["call"].fields
    if field.message_type
}
"""Each operation that a request can hold, by its field."""


class Stream:
    def __init__(
        self,
        calls: Calls,
        outcomes: Outcomes,
        origin: Origin,
        is_connected: Callable[[], bool],
        memory: LaneMemory | None,
    ) -> None:
        self._calls = calls
        self._outcomes = outcomes
        self._origin = origin
        self.count = 0
        """Of the calls that have begun."""
        self._is_connected = is_connected
        self._steps: dict[int, Step | str] = {}
        """A step that could not be decoded is kept as its error message."""
        self._shared = None if memory is None else memory.general
        self._takes_large = False
        """Whether the last request set `large_messages`."""
        self.workspace = Workspace(None if memory is None else memory.bound)
        if memory is not None:
            self.workspace.lane_buffer = LaneBuffer(memory.general)
        self._bindings = Bindings(
            calls.pipeline, calls.metrics, self.workspace, self._presence_check
        )
        self.is_busy = False
        self.is_stopping = False

    def __enter__(self) -> None:
        """Around each call and the sending of its reply, which a drain lets finish."""
        self.is_busy = True
        self.count += 1

    def __exit__(self, error: object, *_: object) -> None:
        self.is_busy = False
        if self.is_stopping and error is None:
            raise Stopping("the server is stopping")

    @property
    def is_latest(self) -> bool:
        """Whether no other caller has sent anything since."""
        return self._calls.latest is self.workspace

    def close(self) -> None:
        self._calls.pipeline.engine.close(self.workspace)
        if self.is_latest:  # That would keep the lane's memory until the next call.
            self._calls.latest = None
        del self._bindings  # They and the stream refer to each other, and hold plans on the device.

    def answers(self, requests: Iterable[bytes]) -> Iterator[bytes]:
        """For a gRPC stream, whose large messages come and go in chunks."""
        limit = self._calls.pipeline.server.limits.max_request_bytes
        assembler = chunks.Assembler(limit)
        for data in requests:
            request: Buffer | Exception | None
            try:
                request = assembler.add(data)
            except chunks.TooLarge as error:
                request = too_large(error.size, limit)
            except WireError as error:
                request = error
            if request is not None:
                with self:
                    response = self.answer(request)
                    yield from chunks.messages(response, may_chunk=self._takes_large)
                del request, response  # An idle stream must not keep large ones.

    def answer(self, data: Buffer | Exception) -> list[Buffer]:
        """From a `RunStepsRequest`, or the reason why it was not read, to its response's parts.

        They may lie in the lane's memory, and must be sent before its next call.
        """
        self._takes_large = False
        name, stopwatch, response = "RunSteps", Stopwatch(), pb.RunStepsResponse()
        start = wire.REQUEST_MESSAGE_AT
        if (
            not isinstance(data, Exception)
            and data[:1] == _BOUND_TAG
            and start + len(data) <= wire.REPLY_AT
        ):
            self.workspace.memory[start : start + len(data)] = data
            reply = self.answer_bound(len(data))
            return [reply if isinstance(reply, bytes) else (reply or b"")[wire.FRAME_BYTES :]]
        try:
            request, codec, size = self._read(data)
            step, kind = self._step(request), request.WhichOneof("call")
            if request.HasField("bind"):
                self._bindings.release(request.bind)
            if kind == "advance":
                return [self._advance(request, step)]
            if kind not in _NAMES:
                raise InvalidArgument(f"call is missing; it must be one of {', '.join(_NAMES)}")
            name = _NAMES[kind]
            caller = Caller(stopwatch, self._presence_check(request.timeout), size, self.workspace)
            messages = getattr(request, kind), getattr(response, kind)
            step_of = None if step is None else partial(_shared_step, step)
            call = self._calls.answer(name, *messages, codec, caller, step_of)
            wants_binding = request.HasField("bind") and step is not None
            if wants_binding and (binding := self._bindings.bind(request.bind, call)):
                response.binding.CopyFrom(binding)
            self._outcomes.succeeded(name, stopwatch.elapsed, self._call_origin)
            return codec.parts(response)
        except Exception as error:
            return [self._failure(name, error)]

    def _advance(self, request: pb.RunStepsRequest, step: Step | str | None) -> bytes:
        self._calls.latest, response = self.workspace, pb.RunStepsResponse()
        caller = Caller(Stopwatch(), self._presence_check(request.timeout))
        if found := self._bindings.advance(request.advance, step, caller):
            fill(response.advanced, found._asdict())
        else:
            response.unbound = True
        return response.SerializeToString()

    def answer_bound(self, size: int | None) -> bytes | memoryview | None:
        """Runs the bound call in the workspace, of `size` bytes unless it came by shared memory.

        Returns a response if it did not run; otherwise its reply as a frame, if it was sent.
        """
        self._calls.latest = self.workspace
        try:
            end = self._bindings.run(size).layout.reply_end
        except Unbound:
            return pb.RunStepsResponse(unbound=True).SerializeToString()
        except Exception as error:
            return self._failure(self._bindings.name, error)
        if size is None:
            return None
        reply = self.workspace.memory[wire.REPLY_AT : end]
        reply[: wire.PREFIX.size] = wire.prefix(wire.REPLY_AT, end)
        return reply

    def _failure(self, name: str, error: Exception) -> bytes:
        origin = self._call_origin()
        code, message = self._outcomes.failed(name, error, origin)
        failure = pb.Failure(code=code.value[0], message=message, request_id=origin.request_id)
        return pb.RunStepsResponse(failure=failure).SerializeToString()

    def _read(self, data: Buffer | Exception) -> tuple[pb.RunStepsRequest, TensorCodec, int]:
        try:
            if isinstance(data, Exception):
                raise data
            request, codec = decode(pb.RunStepsRequest, data)
        except Exception:
            self._steps.clear()  # The unreadable request may have opened a step in any place.
            raise
        self._takes_large = large = request.large_messages
        if self._shared is not None:
            attachment = codec.memory if large else None
            codec = SharedMemoryCodec(self._shared, attachment, may_attach=large)
        return request, codec, len(data)

    def _call_origin(self) -> Origin:
        return self._origin._replace(request_id=f"{self._origin.request_id}/{self.count}")

    def _step(self, request: pb.RunStepsRequest) -> Step | str | None:
        if not request.HasField("step"):
            if request.HasField("open"):
                raise InvalidArgument("step is missing; open needs a place")
            return None
        if request.HasField("open"):
            place = check_int("step", request.step, 0, STEPS_PER_STREAM - 1)
            self._steps.pop(place, None)  # Whatever fails next, no call may get the old step.
            try:
                self._steps[place] = decode_step(request.open)
            except WireError as error:
                self._steps[place] = str(error)
        if request.step not in self._steps:
            raise InvalidArgument(f"step is {request.step}; no step has been opened there")
        return self._steps[request.step]

    def _presence_check(self, timeout: float) -> Callable[[], None]:
        deadline = time.monotonic() + timeout

        def check() -> None:
            if timeout and time.monotonic() > deadline:
                raise Expired("the call's deadline passed while it waited")
            if not self._is_connected():
                raise Cancelled("the caller left while the call waited")

        return check


def too_large(size: int, limit: int) -> LimitExceeded:
    return LimitExceeded(f"the request has {size} bytes; the limit, max_request_bytes, is {limit}")


def _shared_step(step: Step | str, own: pb.Step) -> Step:
    """The step of a call that names one. `own` is the batch and slots in the call itself."""
    if own.batch.ListFields() or own.HasField("slots"):
        raise InvalidArgument("the call has a batch or slots; in a step, they are the step's")
    if isinstance(step, str):
        raise InvalidArgument(step)
    return step


class Streams:
    """The open streams and lanes. Each takes a thread, so their number is bounded."""

    def __init__(self, calls: Calls, outcomes: Outcomes, limit: int) -> None:
        self._calls = calls
        self._outcomes = outcomes
        self._limit = limit
        self._changed = threading.Condition()
        self._hang_ups: dict[Stream, Callable[[], object]] = {}
        self._stopped = False

    def __len__(self) -> int:
        return len(self._hang_ups)

    def check_room(self) -> None:
        if self._stopped:
            raise Stopping("the server is stopping")
        check_limit("the number of streams and lanes", len(self) + 1, "max_streams", self._limit)

    @contextmanager
    def open(
        self,
        origin: Origin,
        is_connected: Callable[[], bool],
        hang_up: Callable[[], object],
        memory: LaneMemory | None = None,
    ) -> Iterator[Stream]:
        with self._changed:
            self.check_room()
            stream = Stream(self._calls, self._outcomes, origin, is_connected, memory)
            self._hang_ups[stream] = hang_up
        try:
            yield stream
        finally:
            stream.close()
            with self._changed:
                del self._hang_ups[stream]
                self._changed.notify_all()

    def drain(self, seconds: float) -> None:
        """Ends each stream when its current call is done, or after `seconds` at the latest."""
        with self._changed:
            self._stopped = True
            for stream, hang_up in self._hang_ups.items():
                stream.is_stopping = True
                if not stream.is_busy:
                    hang_up()
            self.wait_until_closed(seconds)
            for hang_up in self._hang_ups.values():
                hang_up()

    def end_stuck_calls(self) -> None:
        """Once the device has failed, a call that is still on it may never return.

        The others need a moment to tell their clients why they failed.
        """
        with self._changed:
            calls = {stream: stream.count for stream in self._hang_ups if stream.is_busy}
            self._changed.wait_for(lambda: calls.keys().isdisjoint(self._hang_ups), _REPLY_SECONDS)
            for stream, hang_up in self._hang_ups.items():
                if stream.is_busy and calls.get(stream) == stream.count:
                    hang_up()

    def wait_until_closed(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._hang_ups, seconds)
