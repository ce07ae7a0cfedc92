"""Answers a request that uses the device: decode, run, encode."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.codecs import TensorCodec
from mqa_server.engine.job import Caller
from mqa_server.operations.call import Call, Operation, Step
from mqa_server.operations.families import KERNELS
from mqa_server.operations.pipeline import Pipeline
from mqa_server.operations.transfers import TRANSFERS
from mqa_server.telemetry.metrics import Metrics
from mqa_server.transport.decode import decode_call, decode_step
from mqa_server.transport.encode import fill

OPERATIONS: dict[str, type[Operation]] = {
    operation.__name__: operation
    for operation in (*(kernel for _, kernel in KERNELS.values()), *TRANSFERS)
}
"""The operations that use the device, by the name of their RPC."""

_SMALL_STEP_BYTES = 1 << 20


class Calls:
    def __init__(self, pipeline: Pipeline, metrics: Metrics) -> None:
        self.pipeline = pipeline
        self.metrics = metrics
        self.latest: object = None
        """The workspace of the call that arrived last."""
        self._recent_step = lru_cache(16)(lambda data: decode_step(pb.Step.FromString(data)))

    def answer(
        self,
        name: str,
        request: Any,
        reply: Any,
        codec: TensorCodec,
        caller: Caller,
        step_of: Callable[[pb.Step], Step] | None = None,
    ) -> Call:
        """Fills `reply`. A stream gives `step_of` for a call that belongs to an open step."""
        self.latest = caller.workspace
        call = decode_call(OPERATIONS[name], request, codec.memory, step_of or self._own_step)
        results = self.pipeline.run(call, caller)
        fill(reply, results, codec)
        caller.stopwatch.lap("copy_out")
        fill(reply.timings, caller.stopwatch.seconds)
        self.metrics.observe_results(name, results, caller.stopwatch.seconds)
        return call

    def _own_step(self, step: pb.Step) -> Step:
        """Unary callers repeat a batch for each layer. Reusing its `Step` reuses its plans."""
        data = step.SerializeToString()
        return self._recent_step(data) if len(data) <= _SMALL_STEP_BYTES else decode_step(step)
