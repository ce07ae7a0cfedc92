"""Runs small jobs as captured graphs, which launch all their kernels and copies at once.

A graph's addresses and launch sizes are fixed, yet one serves every layer and many steps. Its
plans are padded to a bucket, and each new step is copied into their buffers. Each of its caches is
a whole pool: the layer is an input, which moves that cache's block ids and slots.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import ref

import torch

from mqa_client.wire import bound as wire
from mqa_kernels import Device, DeviceSlots
from mqa_kernels.graphs import capturing
from mqa_kernels.planning.plan import Plan
from mqa_server.caches.registry import Cache, Layer
from mqa_server.engine import workspace as control
from mqa_server.engine.job import LAYER_STARTS, OWN, SELECTION, CacheUse, Inputs, Job, Operands
from mqa_server.engine.selections import SelectionUse
from mqa_server.engine.staging import Bytes, bytes_of
from mqa_server.engine.workspace import LAYER, Workspace

MAX_GRAPHS = 128
CHECKED_REPLAYS = 2
"""A graph's first replays are compared with plain launches. The second has new inputs."""

_CALLS_AFTER_NO_MEMORY = 1000


class _Buffers(NamedTuple):
    """A graph's own copy of a `CacheUse`, which later steps overwrite."""

    plan: Plan[Any] | None
    tables: torch.Tensor
    slots: torch.Tensor

    @classmethod
    def like(cls, use: CacheUse, nothing: torch.Tensor) -> "_Buffers":
        slots = nothing if use.slots is None else use.slots.uploaded[0].clone()
        if use.plan is None:
            return cls(None, nothing, slots)
        plan = type(use.plan)(use.plan.spec.padded(), use.plan.buffer.clone())
        return cls(plan, plan.spec.batch.arrays(plan.buffer).tables, slots)

    def load(self, use: CacheUse) -> None:
        if self.plan is not None and use.plan is not None:
            self.plan.buffer.copy_(use.plan.buffer)
        if use.slots is not None:
            self.slots.copy_(torch.from_numpy(use.slots.host.astype("int32")), non_blocking=True)


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    buffers: dict[str, _Buffers]
    selection: dict[str, torch.Tensor]
    """Where the graph reads or writes one, if it does, under `SELECTION`."""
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
    """The job whose plans and slots are in the graph's buffers."""
    loaded_selection: "ref[torch.Tensor] | None" = None
    replays: int = 0

    def launch(self, job: Job, layer: int, checked: Bytes) -> None:
        """The job's other tensors must be in the workspace. It does not wait."""
        captured, workspace = self.captured, self.workspace
        assert captured is not None
        if self.loaded is None or self.loaded() is not job:
            self.loaded = None  # Until all copies are made, the buffers serve no job.
            for name, use in job.uses.items():
                captured.buffers[name].load(use)
            self.loaded = ref(job)
        first_block, first_slot = layer * captured.layer_blocks, layer * captured.layer_slots
        LAYER.pack_into(workspace.control, 0, first_block, first_slot, workspace.sequence)
        workspace.control[wire.TENSORS_AT : wire.TENSORS_AT + len(checked)] = checked
        if job.selection is None:
            captured.graph.replay()
        else:
            self._replay_with(job.selection, layer, captured)
        self.replays += 1

    def _replay_with(self, use: SelectionUse, layer: int, captured: _Captured) -> None:
        """A selection is copied in or out, because several steps may take turns with one graph."""
        if use.is_reused:
            kept = use.find()
            if self.loaded_selection is None or self.loaded_selection() is not kept:
                captured.selection[SELECTION].copy_(kept)
                self.loaded_selection = ref(kept)
            captured.graph.replay()
        else:
            # Allocated first: once the graph has answered the client, the call must not fail.
            kept = captured.buffers[OWN].tables.new_empty(use.shape)
            captured.graph.replay()
            use.keep(layer, kept.copy_(captured.selection[SELECTION]))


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

    def find(self, job: Job, layers: Mapping[str, Layer], workspace: Workspace) -> Graph | None:
        """The graph to replay, captured if need be. Only the call that holds the device may ask."""
        caches = {name: layer.cache for name, layer in layers.items()}
        is_huge = any(cache.padded_slots >= 2**31 for cache in caches.values())
        if job.graph_key is None or is_huge or not workspace.trusts_graphs:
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
            graph.captured = graph.captured or self._capture(job, caches, workspace)
        except torch.OutOfMemoryError:  # A capture cannot use the memory that other calls reuse.
            graph.calls_before_capture = _CALLS_AFTER_NO_MEMORY
            return None
        return graph

    def forget(self, workspace: Workspace) -> None:
        """The caller must hold the device: freeing a graph would spoil another's capture."""
        with self._lock:
            for key in [key for key in self._graphs if key[0] is workspace]:
                self._graphs.pop(key).captured = None

    def _capture(self, job: Job, caches: Mapping[str, Cache], workspace: Workspace) -> _Captured:
        assert job.layout is not None
        layout, memory, nothing = job.layout, self._inputs.view(torch.uint8), self._inputs[:0]
        tensors = {
            name: kind.view(memory, layout.tensors[name]) for name, kind in job.tensors.items()
        }
        buffers = {name: _Buffers.like(use, nothing) for name, use in job.uses.items()}
        selection = {}
        if job.selection is not None and job.selection.is_reused:
            selection[SELECTION] = self._inputs.new_empty(job.selection.shape)
        _ = workspace.pinned, workspace.control  # Pinning is not allowed in a capture.

        def body() -> None:
            operands = {}
            for number, (name, (plan, tables, slots)) in enumerate(buffers.items()):
                ids = tables.flatten(), slots
                if name == OWN:
                    moved = self._copy_in(workspace, layout.checked_end, layout.request_end, *ids)
                else:  # Its layer has just come in with the checked tensors.
                    starts = tensors[LAYER_STARTS][number - 1]
                    moved = _copies().copy_in(self._device, nothing, starts, nothing, *ids)
                if plan is not None:
                    plan.layer_tables = moved[0].view(tables.shape)
                whole = caches[name].spec.wrap(caches[name].padded_pool.flatten(0, 1))
                operands[name] = Operands(whole, plan, DeviceSlots(moved[1]))
            results = job.run(Inputs(operands, tensors | selection, None))
            assert results is not None
            placed = [
                (bytes_of(results[n]).view(torch.int32), at) for n, at in layout.results.items()
            ]
            self._copy_out(workspace, placed, results.get("nan_counts", nothing))
            if SELECTION in results:
                selection[SELECTION] = results[SELECTION]

        return _Captured(self._record(body), buffers, selection, *caches[OWN].layer_size)

    def _record(self, body: Callable[[], None]) -> torch.cuda.CUDAGraph:
        with capturing(self._stream, self._latest.pool() if self._latest else None) as graph:
            body()
        self._latest = graph
        return graph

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
