"""The way of every call that uses the device, whichever transport brought it."""

import logging
import time
from collections.abc import Mapping
from functools import partial

from mqa_client.wire.bound import MAX_SCALARS
from mqa_server.caches.registry import Handle, Layer
from mqa_server.caches.usage import in_use
from mqa_server.engine.engine import Engine
from mqa_server.engine.job import OWN, Caller, Job, Results
from mqa_server.engine.staging import Bytes
from mqa_server.engine.workspace import Workspace
from mqa_server.operations.bound import BoundCall
from mqa_server.operations.call import Call, Executed, Resources, Step
from mqa_server.operations.steps import job_for
from mqa_server.operations.writes import check_unsigned_scales
from mqa_server.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

_WARNING_SECONDS = 60


class Pipeline:
    def __init__(self, server: Resources, engine: Engine, metrics: Metrics) -> None:
        self.server = server
        self.engine = engine
        self._metrics = metrics
        self._next_warning = 0.0

    def run(self, call: Call, caller: Caller) -> Results:
        """Checks the call in full, plans it and runs it. A refused call changes nothing."""
        layers = self._layers(call)
        prepare = partial(self._prepare, call, layers, caller)
        with in_use([layer.cache.usage for layer in layers.values()]):
            if layers and call.operation.is_kernel:
                # The layers of a step share one job, until a back end is excluded.
                key = call.signature, self.server.backends.exclusion_count
                job = call.step.remember("job", key, prepare)
            else:
                job = prepare()
            return self._run(job, call, layers, caller)

    def bind(self, call: Call, workspace: Workspace) -> BoundCall | None:
        """For a kernel call that has just run. None if it cannot be bound."""
        exclusions = self.server.backends.exclusion_count
        job = call.step.recall("job", (call.signature, exclusions))
        if not isinstance(call.cache, Handle) or job is None or job.layout is None:
            return None
        if len(call.scalars) > MAX_SCALARS or call.tensors.keys() - job.tensors.keys():
            return None
        caches = {name: layer.cache for name, layer in self._layers(call).items()}
        bound = BoundCall(call, job, workspace, caches, exclusions)
        self._find_graph(bound)
        return bound

    def advance(self, bound: BoundCall, step: Step, caller: Caller) -> Executed | None:
        """Moves a bound call to another step. None if that step needs the general way."""
        if bound.exclusion_count != self.server.backends.exclusion_count:
            return None
        with in_use(bound.usages), self.engine.hold(caller, bound.handles, work="planning"):
            if (job := job_for(bound.job, step)) is None:
                return None
        bound.move_to(step, job)
        self._find_graph(bound)
        execution: Executed = job.uses[OWN].execution
        return execution

    def run_bound(self, bound: BoundCall, call: Call, caller: Caller) -> Results:
        """Until it has a graph that has passed its checks."""
        with in_use(bound.usages):
            results = self._run(bound.job, call, self._layers(call), caller)
        self._find_graph(bound)
        return results

    def _find_graph(self, bound: BoundCall) -> None:
        job = bound.job  # Unread tokens are counted and logged on the general way.
        bound.graph = None if job.unread_tokens else self.engine.checked_graph(job, bound.workspace)

    def _layers(self, call: Call) -> dict[str, Layer]:
        """Empty for a cache that travels with the call."""
        if not isinstance(call.cache, Handle):
            return {}
        cache = self.server.registry.find(call.cache)
        layers = {OWN: Layer(cache, cache.check_layer(call.layer or 0))}
        for name, handle in call.other_caches.items():
            cache = self.server.registry.find(handle)
            layers[name] = Layer(cache, call.layer_of(name, cache.layers))
        return layers

    def _run(self, job: Job, call: Call, layers: dict[str, Layer], caller: Caller) -> Results:
        data = {name: tensor.data for name, tensor in call.tensors.items()}
        data.update(_layer_data(job, call, layers))
        results = self.engine.run(job, layers, data, caller, call.fence)
        if job.unread_tokens:
            self._warn_of_unread(job)
        return results

    def _prepare(self, call: Call, layers: dict[str, Layer], caller: Caller) -> Job:
        """Kernels that are new to this device get their self-check, unless the call is bad."""
        call.planning = lambda work: self.engine.hold(caller, work=work)
        while (job := call.operation.prepare(call, self.server)).self_checks:
            _layer_data(job, call, layers)
            self.engine.run_self_checks(job.self_checks, caller)
        return job

    def _warn_of_unread(self, job: Job) -> None:
        self._metrics.unread_appends.inc(job.unread_tokens)
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _WARNING_SECONDS
            log.warning(
                "a call appended to slots that it does not read; check slots, tables and lengths",
                extra={"tokens": job.unread_tokens, "call": job.description},
            )


def _layer_data(job: Job, call: Call, layers: dict[str, Layer]) -> Mapping[str, Bytes]:
    for name in job.unsigned_scales:
        check_unsigned_scales(name, call.tensors[name].data, call.step)
    return job.layer_data(call.under(layers[OWN].cache.options.descales) if layers else call)
