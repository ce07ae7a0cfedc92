"""The way of every call that uses the device, whichever transport brought it."""

import logging
import time
from functools import partial

from mqa_server.caches.registry import Handle
from mqa_server.engine.engine import Engine
from mqa_server.engine.job import Caller, Job, Results
from mqa_server.operations.call import Call, Resources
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
        cache = self.server.registry.find(call.cache) if isinstance(call.cache, Handle) else None
        layer = cache.check_layer(call.layer or 0) if cache else 0
        prepare = partial(self._prepare, call, caller)
        if cache and call.operation.is_kernel:
            # The layers of a step share one job, until a back end is excluded.
            key = call.signature, self.server.backends.exclusion_count
            job = call.step.remember("job", key, prepare)
        else:
            job = prepare()
        data = {name: tensor.data for name, tensor in call.tensors.items()}
        data.update(job.layer_data(call))
        payloads = [data[name] for name in job.tensors]
        results = self.engine.run(job, cache, layer, payloads, caller, call.fence)
        if job.unread_tokens:
            self._warn_of_unread(job)
        return results

    def _prepare(self, call: Call, caller: Caller) -> Job:
        """Kernels that are new to this device get their self-check, unless the call is bad."""
        call.planning = lambda work: self.engine.hold(caller, work=work)
        while (job := call.operation.prepare(call, self.server)).self_checks:
            job.layer_data(call)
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
