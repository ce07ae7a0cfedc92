"""The bound calls of one stream or lane. `mqa_client.wire.bound` describes their bytes."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter

import numpy as np

from mqa_client.wire import bound as wire
from mqa_client.wire import service_pb2 as pb
from mqa_kernels import InvalidArgument
from mqa_kernels.checks import check_int
from mqa_server.engine.fences import Fence
from mqa_server.engine.job import Caller, Stopwatch
from mqa_server.engine.workspace import Workspace
from mqa_server.errors import LimitExceeded, StaleHandle
from mqa_server.operations.bound import BoundCall
from mqa_server.operations.call import Call, Executed, Step
from mqa_server.operations.pipeline import Pipeline
from mqa_server.telemetry.metrics import Metrics


class Unbound(Exception):
    """The call did not run, and must be sent the general way."""


class Bindings:
    def __init__(
        self,
        pipeline: Pipeline,
        metrics: Metrics,
        workspace: Workspace,
        presence_check: Callable[[float], Callable[[], None]],
    ) -> None:
        self._pipeline = pipeline
        self._metrics = metrics
        self._workspace = workspace
        self._presence_check = presence_check
        self._calls: dict[int, BoundCall] = {}
        self.name = "RunSteps"
        """Of the operation that was last asked for."""

    def release(self, number: int) -> None:
        self._calls.pop(check_int("bind", number, 0, wire.BINDINGS_PER_LINK - 1), None)

    def bind(self, number: int, call: Call) -> pb.Binding | None:
        """Binds a call that has just succeeded, unless its tensors are too large."""
        if (bound := self._pipeline.bind(call, self._workspace)) is None:
            return None
        self._calls[number], layout = bound, bound.layout
        return pb.Binding(
            scalars=call.scalars,
            tensors=[pb.Place(name=name, offset=layout.tensors[name]) for name in call.tensors],
            results=[
                pb.Place(name=name, offset=offset, strides=bound.fields[name].strides)
                for name, offset in layout.results.items()
            ],
            request_end=layout.request_end,
            is_write=call.appends,
        )

    def advance(self, number: int, step: Step | str | None, caller: Caller) -> Executed | None:
        """A step that is bad is left for the general way, which says why under the call's name."""
        with suppress(InvalidArgument, LimitExceeded, StaleHandle):
            if (
                isinstance(step, Step)
                and (bound := self._calls.get(number))
                and (found := self._pipeline.advance(bound, step, caller))
            ):
                return found
        self._calls.pop(number, None)
        return None

    def run(self, size: int | None) -> BoundCall:
        """Runs the request in the workspace, and leaves the reply there. A sent one has a size."""
        started, memory, self.name = perf_counter(), self._workspace.memory, "RunSteps"
        number, layer, fence_id, timeout = wire.REQUEST.unpack_from(memory, wire.REQUEST_HEADER_AT)
        bound = self._calls.get(number)
        if bound is None or bound.exclusion_count != self._pipeline.server.backends.exclusion_count:
            raise Unbound
        self.name = bound.name
        needed = bound.layout.request_end - wire.REQUEST_MESSAGE_AT
        if size is not None and size != needed:
            raise InvalidArgument(
                f"the bound call has {size} bytes; binding {number} needs {needed}"
            )
        if not 0 <= layer < bound.layers:
            check_int("layer", layer, 0, bound.layers - 1)
        fence, engine = Fence(fence_id, ()) if fence_id else None, self._pipeline.engine

        checked, checked_at = bound.checked_data(layer), perf_counter()
        presence = partial(self._presence_check, timeout)
        if (queued := engine.launch_bound(bound, layer, checked, fence, presence)) is None:
            self._run_plainly(bound, layer, fence, presence())
            return bound
        # The GPU may answer the client itself, so nothing from here on delays the call.
        validate = checked_at - started
        wire.TIMINGS.pack_into(memory, wire.REPLY_HEADER_AT, validate, queued, 0)
        self._metrics.catch_up()
        engine.wait_for_bound(bound)
        stages = {
            "validate": validate,
            "queue": queued,
            "kernel": perf_counter() - checked_at - queued,
        }
        if size is not None:
            wire.TIMINGS.pack_into(memory, wire.REPLY_HEADER_AT, *stages.values())
        nan_count = self._workspace.nan_count()
        self._metrics.observe_later(bound.name, bound.fields["execution"], nan_count, stages)
        return bound

    def _run_plainly(
        self, bound: BoundCall, layer: int, fence: Fence | None, check_present: Callable[[], None]
    ) -> None:
        """On a CPU, and until the call's graph has been captured and checked."""
        workspace, call, stopwatch = self._workspace, bound.whole_call(layer), Stopwatch()
        call.fence = fence
        # A graph must not tell the client that it is done while its results may yet be replaced.
        sequence, workspace.sequence = workspace.sequence, workspace.words[wire.DONE]
        caller = Caller(stopwatch, check_present, bound.layout.request_end, workspace)
        results = self._pipeline.run_bound(bound, call, caller)
        for name in bound.layout.results:
            np.copyto(bound.fields[name], results[name])
        stopwatch.lap("copy_out")
        stages, nan_count = stopwatch.seconds, results.get("nan_count", 0)
        self._metrics.observe_results(bound.name, results, stages)
        self._metrics.observe_success(bound.name, stopwatch.elapsed)
        timings = stages["validate"], stages["queue"], stages["kernel"]
        wire.REPLY.pack_into(workspace.memory, wire.REPLY_HEADER_AT, *timings, nan_count)
        workspace.words[wire.DONE] = workspace.sequence = sequence
