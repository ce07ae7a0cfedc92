"""Runs a job: wait for the device, copy in, launch or replay, copy out."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Literal, TypeAlias

import torch

from mqa_kernels import Device
from mqa_kernels.conformance.placement import apart
from mqa_kernels.conformance.replay import check_graph_replay
from mqa_kernels.conformance.results import run_check
from mqa_server.caches.registry import Cache, Registry
from mqa_server.engine.backends import Backends, SelfCheck
from mqa_server.engine.crash_record import CrashRecord
from mqa_server.engine.fences import Fence, Fences
from mqa_server.engine.graphs import CHECKED_REPLAYS, Graphs
from mqa_server.engine.job import Caller, Inputs, Job, Results, Stopwatch
from mqa_server.engine.queue import DeviceQueue
from mqa_server.engine.staging import Bytes, PinnedLane, Staging
from mqa_server.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

Pause: TypeAlias = Callable[[], None]


class Engine:
    def __init__(
        self,
        device: Device,
        queue: DeviceQueue,
        registry: Registry,
        backends: Backends,
        record: CrashRecord,
        metrics: Metrics,
    ) -> None:
        self._device = device
        self._queue = queue
        self._registry = registry
        self._backends = backends
        self._record = record
        self._metrics = metrics
        self._entry = lru_cache(256)(record.entry)
        self._fences = Fences()
        self._staging = Staging(device.torch_device)
        self._graphs: Graphs | None = None
        self.graph_failure = ""
        metrics.graph_replay_enabled.set_function(lambda: self._graphs is not None)

    def run(
        self,
        job: Job,
        cache: Cache | None,
        layer: int,
        payloads: list[Bytes],
        caller: Caller,
        fence: Fence | None,
    ) -> Results:
        """`payloads` are the bytes of `job.tensors`. `cache` is None for an inline one."""
        with self.hold(caller, cache, fence, work=job.description) as pause:
            launch = partial(self._launch, job, cache, layer, payloads, caller)
            graphs = self._graphs
            if not (graphs and cache and (graph := graphs.find(job, cache))):
                return job.finish(launch(pause))
            replay = partial(graphs.replay, graph, job, cache, layer, payloads)
            if graph.replays >= CHECKED_REPLAYS:
                self._metrics.graph_replays.inc()
                return job.finish(replay(caller))
            # A lane's client must not be able to make the two runs differ, so they use copies.
            # An append then runs twice, which does no harm.
            payloads[:] = map(bytes, payloads)
            replayed = job.finish(replay(caller._replace(lane=None)))
            launched = job.finish(launch(lambda: None))
            if wrong := [name for name in launched if not _same(replayed[name], launched[name])]:
                self._stop_graphs(
                    f"a replay's {wrong[0]} differ from a plain launch's: {job.description}"
                )
            else:
                self._metrics.graph_replays.inc()
            return launched

    def run_self_checks(self, checks: Iterable[SelfCheck], caller: Caller) -> None:
        with self.hold(caller):
            for check in checks:
                self._backends.run(check)
            caller.stopwatch.lap("kernel")

    @contextmanager
    def hold(
        self,
        caller: Caller,
        cache: Cache | None = None,
        fence: Fence | None = None,
        *,
        work: str | None = None,
        may_queue: bool = False,
    ) -> Iterator[Pause]:
        """Holds the device. After each wait, the caller, its cache and its fence are checked."""

        def admit() -> None:
            caller.check_present()
            if cache is not None:
                self._registry.find(cache.handle)
            if fence is not None:
                self._fences.admit(fence)
            self._record.note(self._entry(work))

        caller.stopwatch.lap("validate")
        with self._queue.hold(admit, caller.request_bytes, may_queue=may_queue) as pause:
            caller.stopwatch.lap("queue")
            try:
                if self._device.arch != "cpu":
                    torch.cuda.set_device(self._staging.device)  # Each thread has its own.
                yield pause
            except Exception:
                self._check_device()
                raise
            finally:
                if self._queue.failure is None:
                    self._record.note()
                self._metrics.observe_compiles()

    def pinning(self, lane: memoryview | None) -> AbstractContextManager[PinnedLane | None]:
        if lane is None or self._graphs is None:
            return nullcontext()
        return closing(PinnedLane(lane, self._staging.device))

    @property
    def graph_replay(self) -> Literal["on", "off", "failed"]:
        return "on" if self._graphs else "failed" if self.graph_failure else "off"

    def start_graphs(self) -> None:
        """Uses graphs from now on, if the device replays them rightly."""
        device, failure = self._device, self._record.earlier_crash("graph replay")
        if failure is None:
            with self.hold(Caller(Stopwatch())), self._record.checking("graph replay"):
                failure = run_check(lambda _: check_graph_replay(device), "torch", device).failure
        if failure:
            self._stop_graphs(failure)
        else:
            self._graphs = Graphs(self._staging)

    def _stop_graphs(self, failure: str) -> None:
        self._graphs, self.graph_failure = None, failure
        self._metrics.graph_check_failures.inc()
        log.error("graph replay is off: it failed its check", extra={"error": failure})

    def _launch(
        self,
        job: Job,
        resident: Cache | None,
        layer: int,
        payloads: list[Bytes],
        caller: Caller,
        pause: Pause,
    ) -> Results:
        staging = self._staging
        sent = staging.send(payloads, [*job.tensors.values()], pause)
        tensors = dict(zip(job.tensors, sent, strict=True))
        if resident is None:
            cache = apart(job.inline_cache, staging.device)
        else:
            cache = resident.spec.wrap(resident.blocks(layer))
        caller.stopwatch.lap("copy_in")
        results = job.run(
            Inputs(cache, job.plan, job.slots, tensors, partial(self._wait_and, pause))
        )
        staging.wait()
        caller.stopwatch.lap("kernel")
        return {name: staging.fetch(tensor, pause) for name, tensor in (results or {}).items()}

    def _wait_and(self, pause: Pause) -> None:
        """Launches return at once, so a chunk must finish before the queue is looked at."""
        self._staging.wait()
        pause()

    def _check_device(self) -> None:
        """After some errors, such as an illegal access, a GPU refuses all further work."""
        self._queue.check_alive()
        try:
            self._staging.wait()
        except RuntimeError as error:
            self._queue.fail(str(error).partition("\n")[0])
            self._queue.check_alive()


def _same(a: object, b: object) -> bool:
    """Arrays are compared by their bytes, so that NaN equals NaN."""
    return a.tobytes() == b.tobytes() if hasattr(a, "tobytes") and hasattr(b, "tobytes") else a == b
