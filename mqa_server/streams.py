"""The calls of one stream or lane, and the steps that they share."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.carriers import Carrier, decode
from mqa_client.wire.steps import STEPS_PER_STREAM
from mqa_kernels import InvalidArgument
from mqa_kernels.checks import check_int
from mqa_server.dispatch import Dispatcher
from mqa_server.errors import Cancelled, Expired, LimitExceeded, Stopping, check_limit
from mqa_server.fields import optional_field
from mqa_server.operations.prepared import Step
from mqa_server.outcomes import Origin, Outcomes
from mqa_server.worker import Caller, Stopwatch


class Stream:
    def __init__(
        self,
        dispatcher: Dispatcher,
        outcomes: Outcomes,
        origin: Origin,
        is_connected: Callable[[], bool],
    ) -> None:
        self._dispatcher = dispatcher
        self._outcomes = outcomes
        self._origin = origin
        self._calls = 0
        self._is_connected = is_connected
        self._steps: dict[int, Step] = {}
        self.lane: Carrier | None = None
        self.is_busy = False
        self.is_stopping = False

    def answers(self, requests: Iterable[bytes | LimitExceeded]) -> Iterator[bytes]:
        """A request that was too large to keep arrives as its error."""
        for request in requests:
            self.is_busy = True
            self._calls += 1
            yield self._answer(request)
            self.is_busy = False
            if self.is_stopping:
                raise Stopping("the server is stopping")

    def _answer(self, data: bytes | LimitExceeded) -> bytes:
        """From a `RunStepsRequest` to its `RunStepsResponse`."""
        name, stopwatch, response = "RunSteps", Stopwatch(), pb.RunStepsResponse()
        try:
            request, carrier, size = self._read(data)
            step, kind = self._step(request), request.WhichOneof("call")
            if kind is None:
                raise InvalidArgument("call is missing; it must be logits, select or attend")
            name = kind.capitalize()
            caller = Caller(stopwatch, self._presence(request.timeout), carrier, size)
            outcome = getattr(response, kind)
            self._dispatcher.kernel(name, getattr(request, kind), outcome, caller, step)
            self._dispatcher.finish(name, outcome, caller)
            self._outcomes.succeeded(name, stopwatch.elapsed, self._call_origin)
            return carrier.encode(response)
        except Exception as error:
            origin = self._call_origin()
            code, message = self._outcomes.failed(name, error, origin)
            failure = pb.Failure(code=code.value[0], message=message, request_id=origin.request_id)
            return pb.RunStepsResponse(failure=failure).SerializeToString()

    def _read(self, data: bytes | LimitExceeded) -> tuple[pb.RunStepsRequest, Carrier, int]:
        try:
            if isinstance(data, LimitExceeded):
                raise data
            request, carrier = decode(pb.RunStepsRequest, data)
        except Exception:
            self._steps.clear()  # It may have been meant to replace any of them.
            raise
        return request, self.lane or carrier, len(data)

    def _call_origin(self) -> Origin:
        return self._origin._replace(request_id=f"{self._origin.request_id}/{self._calls}")

    def _step(self, request: pb.RunStepsRequest) -> Step | None:
        if not request.HasField("step"):
            if request.HasField("open"):
                raise InvalidArgument("step is missing; open needs a place")
            return None
        if request.HasField("open"):
            place = check_int("step", request.step, 0, STEPS_PER_STREAM - 1)
            # A part of the request would keep all of it alive, tensors too.
            opened = pb.Step.FromString(request.open.SerializeToString())
            self._steps[place] = Step(opened.batch, optional_field(opened, "slots"))
        if request.step not in self._steps:
            raise InvalidArgument(f"step is {request.step}; no step has been opened there")
        return self._steps[request.step]

    def _presence(self, timeout: float) -> Callable[[], None]:
        deadline = time.monotonic() + timeout

        def check() -> None:
            if timeout and time.monotonic() > deadline:
                raise Expired("the call's deadline passed while it waited")
            if not self._is_connected():
                raise Cancelled("the caller left while the call waited")

        return check


class Streams:
    """The open streams and lanes. Each takes a thread, so their number is bounded."""

    def __init__(self, dispatcher: Dispatcher, outcomes: Outcomes, limit: int) -> None:
        self._dispatcher = dispatcher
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
        memory: memoryview | None = None,
    ) -> Iterator[Stream]:
        stream = Stream(self._dispatcher, self._outcomes, origin, is_connected)
        with self._changed:
            self.check_room()
            self._hang_ups[stream] = hang_up
        try:
            with self._dispatcher.sharing(memory) if memory else nullcontext() as stream.lane:
                yield stream
        finally:
            with self._changed:
                del self._hang_ups[stream]
                self._changed.notify_all()

    def drain(self, seconds: float) -> None:
        """Ends each stream after its call under way, and those that are left after `seconds`."""
        with self._changed:
            self._stopped = True
            for stream, hang_up in self._hang_ups.items():
                stream.is_stopping = True
                if not stream.is_busy:
                    hang_up()
            self.wait_until_closed(seconds)
            for hang_up in self._hang_ups.values():
                hang_up()

    def wait_until_closed(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._hang_ups, seconds)
