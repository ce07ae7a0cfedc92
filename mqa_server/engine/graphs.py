"""Runs small jobs as captured graphs, which launch all their kernels and small copies at once.

A graph's addresses and launch sizes are fixed, yet one serves every layer and many steps. Its plan
is padded to a bucket, and each new step is copied into that plan's buffers. Its cache is the whole
pool: the layer is an input, which moves the plan's block ids and the slots. The first tensor and
the first result are most of the bytes. They are copied outside the graph, so that they can lie in
any client's lane.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from mqa_kernels import Slots
from mqa_kernels.graphs import capturing
from mqa_server.caches.registry import Cache
from mqa_server.engine.job import Caller, Inputs, Job
from mqa_server.engine.staging import (
    STAGING_BYTES,
    Array,
    Bytes,
    Staging,
    TensorType,
    bytes_of,
    host_view,
    offsets,
)

MAX_GRAPHS = 64
CHECKED_REPLAYS = 2
"""A graph's first replays are compared with plain launches. The second has new inputs."""

_CALLS_AFTER_NO_MEMORY = 1000
_LAYER_START = TensorType(torch.int32, (2,))
"""The layer's first block in the pool, and its first slot."""


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Inputs
    starts: list[int]
    """Where each of the job's tensors lies in the staging memory."""
    first_tensor: torch.Tensor
    first_result: torch.Tensor
    """Like `first_tensor`, bytes on the device."""
    results: dict[str, Array]
    """Their places in pinned memory."""


@dataclass
class Graph:
    """The launches of the jobs of one signature."""

    calls_before_capture: int = 1
    """The first call may have to compile, and its shape may never come again."""
    captured: _Captured | None = None
    loaded: Job | None = None
    """The job whose plan and slots are in the graph's buffers."""
    replays: int = 0


class Graphs:
    """Only the call that holds the device may use this."""

    def __init__(self, staging: Staging) -> None:
        self._in = staging
        self._out = Staging(staging.device)
        self._inputs = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=staging.device)
        self._layer_start = staging.array[: _LAYER_START.nbytes].view(np.int32)
        self._stream = torch.cuda.Stream(staging.device)
        self._graph = lru_cache(MAX_GRAPHS)(lambda _: Graph())
        self._latest: torch.cuda.CUDAGraph | None = None

    def find(self, job: Job, cache: Cache) -> Graph | None:
        """The graph to replay, captured if need be. None if the job must be launched plainly."""
        if job.graph_key is None or cache.padded_slots >= 2**31:
            return None
        graph = self._graph(job.graph_key)
        if graph.calls_before_capture:
            graph.calls_before_capture -= 1
            return None
        try:
            graph.captured = graph.captured or self._capture(job, cache)
        except torch.OutOfMemoryError:  # A capture cannot use the memory that other calls reuse.
            graph.calls_before_capture = _CALLS_AFTER_NO_MEMORY
            return None
        return graph

    def replay(
        self,
        graph: Graph,
        job: Job,
        cache: Cache,
        layer: int,
        payloads: Sequence[Bytes],
        caller: Caller,
    ) -> dict[str, Array]:
        assert graph.captured is not None
        captured, lane = graph.captured, caller.lane
        if graph.loaded is not job:
            assert job.plan is not None
            graph.loaded = None  # Until both copies are made, the buffers serve no job.
            captured.inputs.plan.buffer.copy_(job.plan.buffer)
            if job.slots is not None:
                captured.inputs.slots.uploaded[0].copy_(job.slots.uploaded[0])
            graph.loaded = job
        first_block = layer * cache.padded_pool.shape[1]
        self._layer_start[:] = first_block, first_block * cache.spec.block_layout.block_size
        source = lane.find(payloads[0]) if lane else None
        skipped = source is not None
        for start, payload in zip(captured.starts[skipped:], payloads[skipped:], strict=True):
            self._in.array.data[start : start + len(payload)] = payload
        if source is None:
            source = self._in.pinned[captured.starts[0] :][: len(payloads[0])]
        caller.stopwatch.lap("copy_in")

        size = captured.first_result.nbytes
        target = lane if lane and size <= len(lane.array) else self._out
        captured.first_tensor.copy_(source, non_blocking=True)
        captured.graph.replay()
        target.pinned[:size].copy_(captured.first_result, non_blocking=True)
        self._in.wait()
        graph.replays += 1
        caller.stopwatch.lap("kernel")

        # In a lane, the first result already lies where the reply will point. All others are
        # copied, because the next call overwrites them.
        (name, first), *others = captured.results.items()
        first = np.ndarray(first.shape, first.dtype, lane.array) if target is lane else first.copy()
        return {name: first} | {name: array.copy() for name, array in others}

    def _capture(self, job: Job, cache: Cache) -> _Captured:
        assert job.plan is not None
        # The first tensor goes last, so that one copy in the graph brings all the others.
        sizes = [_LAYER_START.nbytes, *(kind.nbytes for kind in reversed([*job.tensors.values()]))]
        starts = offsets(sizes)[-2:0:-1]
        tensors = {
            name: kind.view(self._inputs, start)
            for (name, kind), start in zip(job.tensors.items(), starts, strict=True)
        }
        # The graph gets buffers of its own, which later steps overwrite.
        plan = type(job.plan)(job.plan.spec.padded(), job.plan.buffer.clone())
        slots = None if job.slots is None else job.slots.reading([job.slots.uploaded[0].clone()])
        inputs = Inputs(None, plan, slots, tensors, lambda: None)
        first_block, first_slot = _LAYER_START.view(self._inputs, 0)
        with capturing(self._stream, self._latest.pool() if self._latest else None) as graph:
            self._inputs[: starts[0]].copy_(self._in.pinned[: starts[0]], non_blocking=True)
            plan.layer_tables = plan.spec.batch.arrays(plan.buffer).tables + first_block
            results = job.run(
                inputs._replace(
                    cache=cache.spec.wrap(cache.padded_pool.flatten(0, 1)),
                    slots=None if slots is None else _shifted(slots, first_slot),
                )
            )
            assert results is not None
            first, *others = map(bytes_of, results.values())
            ends = offsets(result.nbytes for result in results.values())
            for start, other in zip(ends[1:], others, strict=False):
                self._out.pinned[start:][: len(other)].copy_(other, non_blocking=True)
        self._latest = graph
        places = {
            name: host_view(self._out.array, start, result)
            for start, (name, result) in zip(ends, results.items(), strict=False)
        }
        return _Captured(
            graph, inputs, starts, bytes_of(next(iter(tensors.values()))), first, places
        )


def _shifted(slots: Slots, first: torch.Tensor) -> Slots:
    (ids,) = slots.uploaded
    return slots.reading([ids.where(ids < 0, ids + first)])
