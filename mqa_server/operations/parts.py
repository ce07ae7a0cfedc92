"""A job that uses several caches, put together from the jobs that use one each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from mqa_kernels import InvalidArgument
from mqa_server.caches.registry import Handle
from mqa_server.engine.job import LAYER_STARTS, OWN, Inputs, Job, Run
from mqa_server.engine.staging import Bytes, TensorType
from mqa_server.errors import calling_them
from mqa_server.operations.call import Call, Execution, Operation, Resources, required


class Part(NamedTuple):
    """The work of a call on one of its further caches."""

    cache: str
    job: Job
    names: Mapping[str, str]
    """The request's name for each tensor of the job."""

    @classmethod
    def prepare(
        cls,
        call: Call,
        server: Resources,
        cache: str,
        operation: Operation,
        names: Mapping[str, str],
    ) -> "Part":
        """Checks and plans it as a call of its own, which appends if it has `keys`."""
        tensors = {own: call.tensors[name] for own, name in names.items() if name in call.tensors}
        alone = Call(
            operation,
            required(cache, call.other_caches.get(cache)),
            call.step,
            execution=Execution(backend=call.execution.backend),
            tensors=tensors,
            appends="keys" in tensors,
            planning=call.planning,
        )
        with calling_them({**names, "cache": cache}):
            return cls(cache, operation.prepare(alone, server), names)

    def run(self, inputs: Inputs) -> dict[str, torch.Tensor]:
        tensors = {name: inputs.tensors[self.names[name]] for name in self.job.tensors}
        return self.job.run(Inputs({OWN: inputs.caches[self.cache]}, tensors, inputs.pause)) or {}


def joined(call: Call, server: Resources, own: Job, parts: Sequence[Part], run: Run) -> Job:
    """`own` is the job on the call's own cache. `run` runs it and the parts."""
    if not isinstance(call.cache, Handle):
        raise InvalidArgument("cache is not resident; it must be, in a call with further caches")
    uses = {**own.uses, **{part.cache: part.job.uses[OWN] for part in parts}}
    layer_starts, jobs = _layer_starts(call, server, [*uses][1:]), [own, *(x.job for x in parts)]
    return replace(
        own,
        description=", after ".join(job.description for job in jobs),
        run=run,
        tensors={**own.tensors, LAYER_STARTS: TensorType(torch.int32, (len(parts), 4))},
        layer_data=lambda call: {**own.layer_data(call), LAYER_STARTS: layer_starts(call)},
        checked=own.checked | {LAYER_STARTS},
        self_checks=tuple(check for job in jobs for check in job.self_checks),
        uses=uses,
        signature=call.signature if all(job.signature for job in jobs) else None,
    )


def _layer_starts(call: Call, server: Resources, names: list[str]) -> Callable[[Call], Bytes]:
    caches = [server.registry.find(call.other_caches[name]) for name in names]
    sizes = np.array([(*cache.layer_size, 0, 0) for cache in caches], np.int64).reshape(-1, 4)
    counts = {name: cache.layers for name, cache in zip(names, caches, strict=True)}

    def starts(call: Call) -> Bytes:
        layers = np.array([call.layer_of(*each) for each in counts.items()], np.int64)
        # Only a graph reads them, and a cache whose slots could overflow gets none.
        return (sizes * layers[:, None]).astype(np.int32).tobytes()

    return starts
