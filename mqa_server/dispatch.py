"""Takes each call that uses the device through its stages, whichever way it arrived."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.carriers import Carrier, SharedMemory
from mqa_client.wire.steps import KernelRequest, layer_tensors
from mqa_client.wire.tensors import DTYPES, Array, check_size
from mqa_kernels import InvalidArgument, buckets
from mqa_kernels.conformance import judge
from mqa_kernels.conformance.replay import check_graph_replay
from mqa_kernels.conformance.samples import apart
from mqa_server.crash_record import CrashRecord
from mqa_server.fences import Fences
from mqa_server.fields import optional_field, payload_of
from mqa_server.metrics import Metrics
from mqa_server.operations import attention, blocks, indexer, writes
from mqa_server.operations.common import Host, Job
from mqa_server.operations.prepared import Prepared, Step
from mqa_server.registry import Cache
from mqa_server.replay import Graphs, Replayable
from mqa_server.staging import Bytes, PinnedLane, Staging, bytes_of
from mqa_server.trust import Question
from mqa_server.worker import Caller, Stopwatch, Worker

log = logging.getLogger(__name__)

Pause: TypeAlias = Callable[[], None]

KERNELS: dict[str, Callable[[Host, Any, Step], Prepared]] = {
    "Logits": indexer.logits,
    "Select": indexer.select,
    "Attend": attention.attend,
}
TRANSFERS: dict[str, Callable[[Host, Any], tuple[Job, Any]]] = {
    "Write": writes.write,
    "ImportBlocks": blocks.import_blocks,
    "ExportBlocks": blocks.export_blocks,
    "CopyBlocks": blocks.copy_blocks,
}

_RECENT_STEP_BYTES = 1 << 20
_WARNING_SECONDS = 60


class Dispatcher:
    def __init__(
        self, host: Host, worker: Worker, metrics: Metrics, record: CrashRecord, *, graphs: bool
    ) -> None:
        self._record = record
        self._entry = lru_cache(256)(record.entry)
        self._next_warning = 0.0
        self._host = host
        self._worker = worker
        self._metrics = metrics
        self._fences = Fences()
        self._staging = Staging(host.device.torch_device)
        self._on_gpu = host.device.arch != "cpu"
        self._graphs = Graphs(self._staging) if self._on_gpu and graphs else None
        self.graph_failure = ""
        metrics.graph_replay_enabled.set_function(lambda: self._graphs is not None)
        # Unary callers send a step's batch with each layer. It is still planned only once.
        self._recent_step = lru_cache(16)(_parse_step)

    @property
    def graph_replay(self) -> Literal["on", "off", "failed"]:
        return "on" if self._graphs else "failed" if self.graph_failure else "off"

    def check_graphs(self) -> None:
        if self._graphs is None:
            return
        device, failure = self._host.device, self._record.earlier_crash("graph replay")
        if failure is None:
            caller = Caller(Stopwatch(), lambda: None)
            with self.turn(caller), self._record.checking("graph replay"):
                failure = judge(lambda _: check_graph_replay(device), "torch", device).failure
        if failure:
            self._stop_graphs(failure)

    def _stop_graphs(self, failure: str) -> None:
        self._graphs, self.graph_failure = None, failure
        self._metrics.graph_check_failures.inc()
        log.error("graph replay is off: it failed its check", extra={"error": failure})

    def call(self, name: str, request: Any, caller: Caller) -> Any:
        reply = self.run(name, request, caller)
        self.finish(name, reply, caller)
        return reply

    def run(self, name: str, request: Any, caller: Caller) -> Any:
        if name in KERNELS:
            reply = getattr(pb, f"{name}Response")()
            self.kernel(name, request, reply, caller)
            return reply
        job, reply = TRANSFERS[name](self._host, request)
        while job.unsettled:
            self._settle(job.unsettled, caller)
            job, reply = TRANSFERS[name](self._host, request)
        with self.turn(caller, job.handle, getattr(request, "fence", None), work=name) as pause:
            results = self._run_job(job, caller, pause)
        _deliver(results, reply, caller.carrier)
        return reply

    def kernel(
        self,
        name: str,
        request: KernelRequest,
        reply: Any,
        caller: Caller,
        step: Step | None = None,
    ) -> None:
        """Fills `reply`. The request is taken to pieces: what is left is alike for every layer."""
        carrier, tensors = caller.carrier, layer_tensors(request)
        payloads = [payload_of(field, tensor, carrier.memory) for field, tensor in tensors.items()]
        fence, resident = (
            optional_field(request, "fence"),
            optional_field(request.cache, "resident"),
        )
        layer = resident.layer if resident else 0
        step = self._take_step(request, step)
        request.ClearField("fence")
        request.ClearField("attachment")
        request.DiscardUnknownFields()

        prepare = partial(self._prepare, name, request, step, caller)
        cache = replayable = None
        if resident:
            resident.layer = 0
            call, replayable = step.remember(
                "call",
                (name, request.SerializeToString(), self._host.trust.exclusion_count),
                partial(self._prepare_resident, prepare, resident.handle),
            )
            cache = self._host.registry.find(resident.handle)
            cache.check_layer(layer)
        else:
            call = prepare()
        _check_payloads(tensors, payloads, call)

        reply.CopyFrom(call.reply)
        with self.turn(caller, resident and resident.handle, fence, work=call.description) as pause:
            results = None
            if self._graphs and replayable and cache:
                results = self._replay(
                    self._graphs, call, replayable, cache, layer, payloads, caller
                )
            if results is None:
                results = self._run_kernel(call, cache, layer, payloads, caller, pause)
        if call.unread_slots:
            self._warn_of_unread(call)
        _deliver(results, reply, carrier)

    def _replay(
        self,
        graphs: Graphs,
        call: Prepared,
        replayable: Replayable,
        cache: Cache,
        layer: int,
        payloads: list[Bytes],
        caller: Caller,
    ) -> dict[str, Array] | None:
        """Returns None if the call must be launched plainly. An append can safely run twice."""
        is_on_trial = graphs.is_on_trial(replayable)
        if is_on_trial:  # A lane's client must not be able to make the two runs differ.
            payloads[:] = map(bytes, payloads)
        lane = caller.carrier if isinstance(caller.carrier, PinnedLane) else None
        replay = partial(graphs.run, call, replayable, cache, layer, payloads, caller.stopwatch)
        if (results := replay(None if is_on_trial else lane)) is None:
            return None
        if is_on_trial:
            launched = self._run_kernel(call, cache, layer, payloads, caller, lambda: None)
            for name in launched.keys() - {"nan_counts"}:
                if launched[name].tobytes() != results[name].tobytes():
                    self._stop_graphs(
                        f"a replay's {name} differ from plain launches: {call.description}"
                    )
                    return launched
        self._metrics.graph_replays.inc()
        return results

    def _warn_of_unread(self, call: Prepared) -> None:
        self._metrics.unread_appends.inc(call.unread_slots)
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _WARNING_SECONDS
            log.warning(
                "a call appended to slots that it does not read; check slots, tables and lengths",
                extra={"tokens": call.unread_slots, "call": call.description},
            )

    def sharing(self, memory: memoryview) -> AbstractContextManager[Carrier]:
        """The carrier for a lane with this memory."""
        if self._on_gpu:
            return closing(PinnedLane(memory, self._staging.device))
        return nullcontext(SharedMemory(memory))

    def finish(self, name: str, reply: Any, caller: Caller) -> None:
        """Adds the timings to a reply, and to the metrics."""
        caller.stopwatch.lap("copy_out")
        for stage, seconds in caller.stopwatch.seconds.items():
            setattr(reply.timings, stage, seconds)
        self._metrics.observe_reply(name, reply, caller.stopwatch.seconds)

    @contextmanager
    def turn(
        self,
        caller: Caller,
        handle: pb.CacheHandle | None = None,
        fence: pb.Fence | None = None,
        *,
        work: str | None = None,
        may_queue: bool = False,
    ) -> Iterator[Pause]:
        """Has the device, for as long as the caller, its cache and its fence allow."""

        def admit() -> None:
            caller.check_present()
            if handle is not None:
                self._host.registry.find(handle)
            if fence is not None:
                self._fences.admit(fence)
            self._record.note(self._entry(work))

        caller.stopwatch.lap("validate")
        with self._worker.turn(admit, caller.request_bytes, may_queue=may_queue) as pause:
            caller.stopwatch.lap("queue")
            try:
                if self._on_gpu:
                    torch.cuda.set_device(self._staging.device)  # Each thread has its own.
                yield pause
            except Exception:
                self._check_device()
                raise
            finally:
                if self._worker.failure is None:
                    self._record.note()
                self._metrics.observe_compiles()

    def _check_device(self) -> None:
        """After some errors, such as an illegal access, a GPU refuses all further work."""
        self._worker.check_alive()
        try:
            self._staging.wait()
        except RuntimeError as error:
            self._worker.fail(str(error).partition("\n")[0])
            self._worker.check_alive()

    def _take_step(self, request: KernelRequest, step: Step | None) -> Step:
        slots = optional_field(request.append, "slots")
        if step is not None:
            if request.batch.ListFields() or slots is not None:
                raise InvalidArgument(
                    "the call has a batch or slots; in a step, they are the step's"
                )
            return step
        parts = (request.batch.SerializeToString(), slots and slots.SerializeToString())
        request.ClearField("batch")
        if slots is not None:
            request.append.ClearField("slots")
        is_small = sum(map(len, filter(None, parts))) <= _RECENT_STEP_BYTES
        return (self._recent_step if is_small else _parse_step)(*parts)

    def _prepare(self, name: str, request: KernelRequest, step: Step, caller: Caller) -> Prepared:
        """A call is first prepared with stand-ins, so that a bad one causes no check."""
        while (call := KERNELS[name](self._host, request, step)).unsettled:
            self._settle(call.unsettled, caller)
        return call

    def _settle(self, questions: Iterable[Question], caller: Caller) -> None:
        with self.turn(caller):
            for question in questions:
                self._host.trust.settle(question)
            caller.stopwatch.lap("kernel")

    def _prepare_resident(
        self, prepare: Callable[[], Prepared], handle: pb.CacheHandle
    ) -> tuple[Prepared, Replayable | None]:
        call = prepare()
        return call, Replayable.of(call, self._host.registry.find(handle))

    def _run_kernel(
        self,
        call: Prepared,
        resident: Cache | None,
        layer: int,
        payloads: list[Bytes],
        caller: Caller,
        pause: Pause,
    ) -> dict[str, Array]:
        staging = self._staging
        sent = staging.send(payloads, list(call.tensors.values()), pause)
        inline: Any = call.inline_cache
        cache = (
            resident.spec.wrap(resident.blocks(layer))
            if resident
            else apart(inline, staging.device)
        )
        for part in buckets.parts(call.plan):
            _ = part.uploaded
        caller.stopwatch.lap("copy_in")
        tensors = dict(zip(call.tensors, sent, strict=True))
        results = call.run(cache, call.plan, call.slots, tensors, partial(self._wait_and, pause))
        return self._fetch(results, caller, pause)

    def _run_job(self, job: Job, caller: Caller, pause: Pause) -> dict[str, Array]:
        sent = self._staging.send([bytes_of(x).numpy() for x in job.inputs], job.inputs, pause)
        caller.stopwatch.lap("copy_in")
        return self._fetch(
            job.run(*sent, pause=partial(self._wait_and, pause)) or {}, caller, pause
        )

    def _wait_and(self, pause: Pause) -> None:
        """Launches return at once, so who is waiting shows only when the piece has run."""
        self._staging.wait()
        pause()

    def _fetch(
        self, results: dict[str, torch.Tensor], caller: Caller, pause: Pause
    ) -> dict[str, Array]:
        self._staging.wait()
        caller.stopwatch.lap("kernel")
        return {name: self._staging.fetch(tensor, pause) for name, tensor in results.items()}


def _deliver(results: dict[str, Array], reply: Any, carrier: Carrier) -> None:
    if "nan_counts" in results:
        reply.nan_count = int(results.pop("nan_counts").sum())
    carrier.place((getattr(reply, name), array) for name, array in results.items())


def _parse_step(batch: bytes, slots: bytes | None) -> Step:
    return Step(pb.Batch.FromString(batch), None if slots is None else pb.Tensor.FromString(slots))


def _check_payloads(tensors: dict[str, pb.Tensor], payloads: list[Bytes], call: Prepared) -> None:
    for number, (name, tensor) in enumerate(tensors.items()):
        if len(payloads[number]) != call.tensors[name].nbytes:
            check_size(name, tensor, len(payloads[number]))
        if name in attention.PER_HEAD:
            # A lane's client could change it once checked.
            payloads[number] = bytes(payloads[number])
            attention.check_per_head(name, np.frombuffer(payloads[number], DTYPES[tensor.dtype]))
