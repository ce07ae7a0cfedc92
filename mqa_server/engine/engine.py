"""Runs a job: wait for the device, copy in, launch or replay, copy out."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import torch

from mqa_client.wire.buffers import SMALL_BYTES
from mqa_kernels import Device
from mqa_kernels.conformance.placement import apart
from mqa_kernels.conformance.replay import check_graph_replay
from mqa_kernels.conformance.results import DeviceLost, run_check
from mqa_server.caches.registry import Handle, Layer, Registry
from mqa_server.engine.backends import Backends, SelfCheck
from mqa_server.engine.crash_record import CrashRecord
from mqa_server.engine.fences import Fence, Fences
from mqa_server.engine.graphs import CHECKED_REPLAYS, Graph, Graphs
from mqa_server.engine.job import OWN, SELECTION, Caller, Inputs, Job, Operands, Results, Stopwatch
from mqa_server.engine.queue import DeviceQueue
from mqa_server.engine.staging import Bytes, LaneBuffer, Staging
from mqa_server.engine.workspace import Workspace
from mqa_server.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from mqa_server.operations.bound import BoundCall, Checked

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
        self._workspace = Workspace()
        self._graphs: Graphs | None = None
        self.graph_failure = ""
        metrics.graph_replay_enabled.set_function(lambda: self._graphs is not None)

    def run(
        self,
        job: Job,
        layers: Mapping[str, Layer],
        payloads: dict[str, Bytes],
        caller: Caller,
        fence: Fence | None,
    ) -> Results:
        """`payloads` are the bytes of `job.tensors`. `layers` is empty for an inline cache."""
        workspace = caller.workspace or self._workspace
        if lane := workspace.lane_buffer if job.transfer_bytes > SMALL_BYTES else None:
            lane.touch()
        handles = [layer.cache.handle for layer in layers.values()]
        with self.hold(caller, handles, fence, work=job.description) as pause:
            launch = partial(self._launch, job, layers, payloads, caller, lane)
            graphs = self._graphs
            if not (graphs and layers and (graph := graphs.find(job, layers, workspace))):
                return job.reply(launch(pause))
            layer = layers[OWN].number
            _admit(job, layers)
            if graph.replays >= CHECKED_REPLAYS:
                self._metrics.graph_replays.inc()
                return job.reply(self._replay(graph, job, layer, payloads, caller))
            # An append then runs twice. A job that this would harm has no graph.
            payloads.update({name: bytes(payload) for name, payload in payloads.items()})
            replayed = job.reply(self._replay(graph, job, layer, payloads, caller))
            launched = job.reply(launch(lambda: None))
            if wrong := [name for name in launched if not _same(replayed[name], launched[name])]:
                failure = f"a replay's {wrong[0]} differ from a plain launch's: {job.description}"
                self._distrust(graphs, workspace, failure)
            else:
                self._metrics.graph_replays.inc()
            return launched

    def checked_graph(self, job: Job, workspace: Workspace) -> Graph | None:
        graph = self._graphs and self._graphs.known(job, workspace)
        return graph if graph and graph.replays >= CHECKED_REPLAYS else None

    def launch_bound(
        self,
        bound: "BoundCall",
        layer: int,
        checked: "Checked",
        fence: Fence | None,
        presence: Callable[[], Callable[[], None]],
    ) -> float | None:
        """Returns the seconds in the queue, or None if it has no graph. `wait_for_bound` follows.

        It leaves the queue at once, so that the next call is launched while this one runs.
        """
        if (graph := bound.graph) is None:
            return None
        queue, started, check_present = self._queue, time.perf_counter(), presence()
        has_waited = queue.acquire(bound.layout.request_end, is_new=True)
        try:
            queued = time.perf_counter() - started
            if has_waited:
                check_present()
            if graph.captured is None or self._graphs is None:
                return None
            for handle in bound.handles:
                self._registry.find(handle)
            if fence is not None:
                self._fences.admit(fence)
            data, other_layers = checked
            if other_layers:
                bound.job.admit(other_layers)
            self._record.note(self._entry(bound.job.description))
            graph.launch(bound.job, layer, data)
            queue.launched[bound] = time.monotonic()
            bound.workspace.finished.record(self._stream)
        except RuntimeError:
            queue.launched.pop(bound, None)
            self._check_device()
            raise
        finally:
            queue.release()
        return queued

    def wait_for_bound(self, bound: "BoundCall") -> None:
        queue = self._queue
        try:
            bound.workspace.finished.synchronize()
        except RuntimeError:
            self._check_device()
            raise
        finally:
            del queue.launched[bound]
        if not queue.busy_seconds:
            self._record.note()

    def run_self_checks(self, checks: Iterable[SelfCheck], caller: Caller) -> None:
        with self.hold(caller):
            for check in checks:
                self._backends.run(check)
            caller.stopwatch.lap("kernel")

    @contextmanager
    def hold(
        self,
        caller: Caller,
        handles: Collection[Handle] = (),
        fence: Fence | None = None,
        *,
        work: str | None = None,
        may_queue: bool = False,
    ) -> Iterator[Pause]:
        """Holds the device. After each wait, the caller, its caches and its fence are checked."""

        def admit() -> None:
            caller.check_present()
            for handle in handles:
                self._registry.find(handle)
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

    def close(self, workspace: Workspace) -> None:
        """Frees a stream's or a lane's graphs and pinned memory."""
        holding = (
            self.hold(Caller(Stopwatch()), may_queue=True) if workspace.is_pinned else nullcontext()
        )
        with suppress(DeviceLost), holding:
            if self._graphs:
                self._graphs.forget(workspace)
            workspace.close()

    @property
    def graph_replay(self) -> Literal["on", "off", "failed"]:
        return "on" if self._graphs else "failed" if self.graph_failure else "off"

    def start_graphs(self) -> None:
        """Uses graphs from now on, if the device replays them rightly."""
        device, failure = self._device, self._record.earlier_crash("graph replay")
        graphs = Graphs(device)

        def check(_: object) -> Any:
            graphs.compile_copies(self._workspace)
            return check_graph_replay(device)

        if failure is None:
            with self.hold(Caller(Stopwatch())), self._record.checking("graph replay"):
                failure = run_check(check, "torch", device).failure
        if failure:
            self._stop_graphs(failure)
        else:
            self._graphs, self._stream = graphs, torch.cuda.default_stream(device.torch_device)

    def stop(self) -> None:
        if self._queue.failure is None:  # Unpinning would wait for a device that has hung.
            self._workspace.close()

    def _distrust(self, graphs: Graphs, workspace: Workspace, failure: str) -> None:
        if not workspace.is_shared:
            return self._stop_graphs(failure)
        # The client may have written to its lane in mid-call, which must cost no one else.
        workspace.trusts_graphs = False
        graphs.forget(workspace)
        self._metrics.graph_check_failures.inc()
        return log.error("a lane gets no graphs: it failed the check", extra={"error": failure})

    def _replay(
        self, graph: Graph, job: Job, layer: int, payloads: dict[str, Bytes], caller: Caller
    ) -> Results:
        workspace, layout = graph.workspace, job.layout
        assert layout is not None
        for name, start in layout.tensors.items():
            if name not in job.checked:
                workspace.memory[start : start + len(payloads[name])] = payloads[name]
        caller.stopwatch.lap("copy_in")
        graph.launch(
            job, layer, layout.pack_checked({name: payloads[name] for name in job.checked})
        )
        self._staging.wait()
        caller.stopwatch.lap("kernel")
        results = {name: x.copy() for name, x in workspace.results(layout, job.results).items()}
        return results | {"nan_counts": np.array([workspace.nan_count()])}

    def _stop_graphs(self, failure: str) -> None:
        self._graphs, self.graph_failure = None, failure
        self._metrics.graph_check_failures.inc()
        log.error("graph replay is off: it failed its check", extra={"error": failure})

    def _launch(
        self,
        job: Job,
        layers: Mapping[str, Layer],
        payloads: dict[str, Bytes],
        caller: Caller,
        lane: LaneBuffer | None,
        pause: Pause,
    ) -> Results:
        staging = self._staging
        sent = staging.send(
            [payloads[name] for name in job.tensors], [*job.tensors.values()], pause, lane
        )
        tensors = dict(zip(job.tensors, sent, strict=True))
        caches = {name: layer.wrapped() for name, layer in layers.items()}
        caches = caches or {OWN: apart(job.inline_cache, staging.device)}
        operands = {name: Operands(caches[name], x.plan, x.slots) for name, x in job.uses.items()}
        _admit(job, layers)  # Only now, because other calls may have run during the copies.
        if (selection := job.selection) is not None and selection.is_reused:
            tensors[SELECTION] = selection.find()
        caller.stopwatch.lap("copy_in")
        results = job.run(Inputs(operands, tensors, partial(self._wait_and, pause))) or {}
        if selection is not None and not selection.is_reused:
            selection.keep(layers[OWN].number, results.pop(SELECTION))
        staging.wait()
        caller.stopwatch.lap("kernel")
        return {name: staging.fetch(x, pause, lane) for name, x in results.items()}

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


def _admit(job: Job, layers: Mapping[str, Layer]) -> None:
    if len(layers) > 1:
        job.admit({name: layer.number for name, layer in layers.items()})


def _same(a: object, b: object) -> bool:
    """Arrays are compared by their bytes, so that NaN equals NaN."""
    return a.tobytes() == b.tobytes() if hasattr(a, "tobytes") and hasattr(b, "tobytes") else a == b
