"""Runs small jobs as captured graphs, which launch all their kernels and copies at once.

A graph's addresses and launch sizes are fixed, yet one serves every layer and many steps. Its plan
is padded to a bucket, and each new step is copied into that plan's buffer. Its cache is the whole
pool: the layer is an input, which moves the plan's block ids and the slots.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import ref

import torch

from mqa_client.wire import bound as wire
from mqa_kernels import Device, DeviceSlots
from mqa_kernels.graphs import capturing
from mqa_server.caches.registry import Cache
from mqa_server.engine import workspace as control
from mqa_server.engine.job import Inputs, Job
from mqa_server.engine.staging import bytes_of
from mqa_server.engine.workspace import LAYER, Workspace

MAX_GRAPHS = 128
CHECKED_REPLAYS = 2
"""A graph's first replays are compared with plain launches. The second has new inputs."""

_CALLS_AFTER_NO_MEMORY = 1000


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    plan_buffer: torch.Tensor
    slots: torch.Tensor
    layer_blocks: int
    layer_slots: int


@dataclass(eq=False)
class Graph:
    """The launches of the jobs of one signature, in one workspace."""

    workspace: Workspace
    calls_before_capture: int = 1
    """The first call may have to compile, and its shape may never come again."""
    captured: _Captured | None = None
    loaded: "ref[Job] | None" = None
    """The job whose plan and slots are in the graph's buffers."""
    replays: int = 0

    def launch(self, job: Job, layer: int, checked: bytes) -> None:
        """The job's other tensors must be in the workspace. It does not wait."""
        captured, workspace = self.captured, self.workspace
        assert captured is not None
        if self.loaded is None or self.loaded() is not job:
            assert job.plan is not None
            self.loaded = None  # Until both copies are made, the buffers serve no job.
            captured.plan_buffer.copy_(job.plan.buffer)
            if job.slots is not None:
                captured.slots.copy_(job.slots.uploaded[0])
            self.loaded = ref(job)
        first_block, first_slot = layer * captured.layer_blocks, layer * captured.layer_slots
        LAYER.pack_into(workspace.control, 0, first_block, first_slot, workspace.sequence)
        workspace.control[wire.TENSORS_AT : wire.TENSORS_AT + len(checked)] = checked
        captured.graph.replay()
        self.replays += 1


class Graphs:
    """All run on one stream, so they share their memory on the device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._inputs = torch.zeros(
            wire.RESULTS_AT // 4, dtype=torch.int32, device=device.torch_device
        )
        self._finished = self._inputs.new_zeros(1)
        self._stream = torch.cuda.Stream(device.torch_device)
        self._latest: torch.cuda.CUDAGraph | None = None
        self._lock = threading.Lock()
        self._graphs = OrderedDict[tuple[Workspace, Hashable], Graph]()

    def compile_copies(self, workspace: Workspace) -> None:
        """A capture can launch only kernels that have run before."""
        nothing = self._inputs[:0]
        self._copy_in(workspace, wire.TENSORS_AT, wire.TENSORS_AT, nothing, nothing)
        self._copy_out(workspace, [(self._inputs[:4], wire.RESULTS_AT)], nothing)
        torch.cuda.synchronize(self._device.torch_device)

    def known(self, job: Job, workspace: Workspace) -> Graph | None:
        """It counts as a use: a bound call asks once a step, and never calls `find`."""
        with self._lock:
            if graph := self._graphs.get(key := (workspace, job.graph_key)):
                self._graphs.move_to_end(key)
        return graph

    def find(self, job: Job, cache: Cache, workspace: Workspace) -> Graph | None:
        """The graph to replay, captured if need be. Only the call that holds the device may ask."""
        if job.graph_key is None or cache.padded_slots >= 2**31 or not workspace.trusts_graphs:
            return None
        with self._lock:
            graph = self._graphs.setdefault(key := (workspace, job.graph_key), Graph(workspace))
            self._graphs.move_to_end(key)
            if len(self._graphs) > MAX_GRAPHS:
                self._graphs.popitem(last=False)[1].captured = None
        if graph.calls_before_capture:
            graph.calls_before_capture -= 1
            return None
        try:
            graph.captured = graph.captured or self._capture(job, cache, workspace)
        except torch.OutOfMemoryError:  # A capture cannot use the memory that other calls reuse.
            graph.calls_before_capture = _CALLS_AFTER_NO_MEMORY
            return None
        return graph

    def forget(self, workspace: Workspace) -> None:
        """The caller must hold the device: freeing a graph would spoil another's capture."""
        with self._lock:
            for key in [key for key in self._graphs if key[0] is workspace]:
                self._graphs.pop(key).captured = None

    def _capture(self, job: Job, cache: Cache, workspace: Workspace) -> _Captured:
        assert job.plan is not None
        assert job.layout is not None
        layout, memory = job.layout, self._inputs.view(torch.uint8)
        tensors = {
            name: kind.view(memory, layout.tensors[name]) for name, kind in job.tensors.items()
        }
        # The graph gets buffers of its own, which later steps overwrite.
        plan = type(job.plan)(job.plan.spec.padded(), job.plan.buffer.clone())
        slots = self._inputs[:0] if job.slots is None else job.slots.uploaded[0].clone()
        tables, pool = plan.spec.batch.arrays(plan.buffer).tables, cache.padded_pool
        _ = workspace.pinned, workspace.control  # Pinning is not allowed in a capture.
        with capturing(self._stream, self._latest.pool() if self._latest else None) as graph:
            ends = layout.checked_end, layout.request_end
            layer_tables, layer_slots = self._copy_in(workspace, *ends, tables.flatten(), slots)
            plan.layer_tables = layer_tables.view(tables.shape)
            whole = cache.spec.wrap(pool.flatten(0, 1))
            results = job.run(Inputs(whole, plan, DeviceSlots(layer_slots), tensors, None))
            assert results is not None
            placed = [
                (bytes_of(results[n]).view(torch.int32), at) for n, at in layout.results.items()
            ]
            self._copy_out(workspace, placed, results.get("nan_counts", self._inputs[:0]))
        self._latest = graph
        blocks = pool.shape[1]
        return _Captured(graph, plan.buffer, slots, blocks, blocks * whole.layout.block_size)

    def _copy_in(
        self, workspace: Workspace, checked_end: int, end: int, *ids: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, checked = self._inputs[: end // 4], workspace.pinned_control[: checked_end // 4]
        layer_tables, slots = _copies().copy_in(
            self._device, inputs, checked, workspace.pinned, *ids
        )
        return layer_tables, slots

    def _copy_out(
        self, workspace: Workspace, results: list[tuple[torch.Tensor, int]], nans: torch.Tensor
    ) -> None:
        shared, copies = workspace.pinned, _copies()
        signals = copies.Signals(
            shared_nans=shared[wire.NAN_COUNT :],
            control_nans=workspace.pinned_control[control.NAN_COUNT :],
            done=shared[wire.DONE :],
            sequence=self._inputs[control.SEQUENCE :],
            finished=self._finished,
        )
        copies.copy_out(self._device, shared, [(x, at // 4) for x, at in results], nans, signals)


def _copies() -> Any:
    # Imported late: Triton exists only on Linux, and a CPU needs none.
    from mqa_kernels.staging import copies

    return copies
