"""A job that uses several caches, put together from the jobs that use one each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from mqa_kernels import InvalidArgument
from mqa_server.caches.registry import Handle
from mqa_server.engine.job import LAYER_STARTS, OWN, Inputs, Job, Run
from mqa_server.engine.staging import Bytes, TensorType
from mqa_server.errors import calling_them
from mqa_server.operations.call import Call, Execution, Operation, Resources, required


def part_job(
    call: Call, server: Resources, cache: str, operation: Operation, names: Mapping[str, str]
) -> Job:
    """An operation on one of the call's further caches, checked and planned as a call of its own.

    `names` has the request's name for each of its tensors. It appends if it has `keys`.
    """
    tensors = {own: call.tensors[name] for own, name in names.items() if name in call.tensors}
    alone = Call(
        operation,
        required(cache, call.other_caches.get(cache)),
        call.step,
        execution=Execution(backend=call.execution.backend),
        tensors=tensors,
        appends="keys" in tensors or "key_scales" in tensors,
        planning=call.planning,
    )
    with calling_them({**names, "cache": cache}):
        job = operation.prepare(alone, server)

    def run(inputs: Inputs) -> dict[str, torch.Tensor] | None:
        tensors = {name: inputs.tensors[names[name]] for name in job.tensors}
        return job.run(Inputs({OWN: inputs.caches[cache]}, tensors, inputs.pause))

    scales = tuple(names[name] for name in job.unsigned_scales)
    return replace(job, run=run, unsigned_scales=scales, uses={cache: job.uses[OWN]})


def joined(call: Call, server: Resources, jobs: Sequence[Job], run: Run) -> Job:
    """`run` runs the jobs. The first is on the call's own cache, and has all tensors and checks."""
    if not isinstance(call.cache, Handle):
        raise InvalidArgument("cache is not resident; it must be, for this call")
    own, uses = jobs[0], {name: use for job in jobs for name, use in job.uses.items()}
    others = [*uses][1:]
    layer_starts = _layer_starts(call, server, others)
    return replace(
        own,
        description=", and ".join(job.description for job in jobs),
        run=run,
        tensors={**own.tensors, LAYER_STARTS: TensorType(torch.int32, (len(others), 4))},
        layer_data=lambda call: {**own.layer_data(call), LAYER_STARTS: layer_starts(call)},
        checked=own.checked | {LAYER_STARTS},
        unsigned_scales=tuple(name for job in jobs for name in job.unsigned_scales),
        self_checks=tuple(check for job in jobs for check in job.self_checks),
        part_backends=frozenset(backend for job in jobs for backend in job.part_backends),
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
