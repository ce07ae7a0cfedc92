"""A bound call: a checked and planned call, which later lacks only its layer and its data."""

import struct
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from mqa_client.wire import bound as wire
from mqa_server.caches.registry import Cache, Handle
from mqa_server.engine.graphs import Graph
from mqa_server.engine.job import OWN, Job
from mqa_server.engine.staging import Bytes
from mqa_server.engine.workspace import Workspace
from mqa_server.operations.call import Call, Payload, Step
from mqa_server.operations.writes import check_unsigned_scales

_REMEMBERED = 1024
"""Each layer may have scales and sinks of its own."""

Checked: TypeAlias = tuple[Bytes, Mapping[str, int]]
"""A call's data for the control memory, and the layers of its further caches."""


class BoundCall:
    def __init__(
        self,
        call: Call,
        job: Job,
        workspace: Workspace,
        caches: Mapping[str, Cache],
        exclusion_count: int,
    ) -> None:
        """It keeps none of the `caches`, whose memory must be freed when they are deleted."""
        assert isinstance(call.cache, Handle)
        assert job.layout is not None
        self.name = type(call.operation).__name__
        self.job, self.layout = job, job.layout
        self.handles = call.cache, *call.other_caches.values()
        self.usages = [cache.usage for cache in caches.values()]
        self.layers = caches[OWN].layers
        self._other_layers = {name: caches[name].layers for name in call.other_caches}
        self._descales = caches[OWN].options.descales
        self._descale_keys = self._descales.packed or [b""] * self.layers
        """Layers with other remembered scales must not share their checked data."""
        self.exclusion_count = exclusion_count
        """It is out of date once a back end has been excluded."""
        self.workspace = workspace
        self.graph: Graph | None = None
        views = workspace.results(job.layout, job.results)
        self.fields = job.reply({**views, "nan_counts": np.zeros(0, int)})
        """Those of a reply. Its arrays lie in the workspace."""
        tensors = {name: Payload(tensor.type, b"") for name, tensor in call.tensors.items()}
        self._call = replace(call, tensors=tensors, planning=nullcontext)
        self._unsigned_scales = [
            (name, workspace.memory[job.layout.tensors[name] :][: tensors[name].type.nbytes])
            for name in job.unsigned_scales
        ]
        self._checked: dict[bytes, Checked] = {}
        ends = (
            job.layout.tensors[n] + x.type.nbytes for n, x in tensors.items() if n in job.checked
        )
        self._given_end = max(ends, default=wire.SCALARS_AT + 8 * len(call.scalars))
        """Of the data to check. What follows may be left over from another bound call."""

    def move_to(self, step: Step, job: Job) -> None:
        self.job, self._call.step = job, step
        self.fields["execution"] = job.uses[OWN].execution

    def checked_data(self, layer: int) -> Checked:
        """The scales and the like, copied out of the client's reach and checked."""
        for name, data in self._unsigned_scales:
            check_unsigned_scales(name, data, self._call.step)
        if self.job.checks_against_step:
            return self._check(bytes(self.workspace.memory[: self._given_end]), layer)
        given = bytes(self.workspace.memory[wire.SCALARS_AT : self._given_end])
        key = given + self._descale_keys[layer]
        if (checked := self._checked.get(key)) is None:
            if len(self._checked) >= _REMEMBERED or len(given) > 2048:
                self._checked.clear()
            checked = self._checked[key] = self._check(bytes(wire.SCALARS_AT) + given, layer)
        return checked

    def whole_call(self, layer: int) -> Call:
        """For the general way, where there is no graph."""
        return self._with_data(bytes(self.workspace.memory[: self.layout.request_end]), layer)

    def _check(self, memory: bytes, layer: int) -> Checked:
        call = self._with_data(memory, layer).under(self._descales)
        layers = {name: call.layer_of(name, count) for name, count in self._other_layers.items()}
        return self.layout.pack_checked(self.job.layer_data(call)), layers

    def _with_data(self, memory: bytes, layer: int) -> Call:
        call, view = self._call, memoryview(memory)
        given = struct.unpack_from(f"<{len(call.scalars)}d", memory, wire.SCALARS_AT)
        with np.errstate(over="ignore", invalid="ignore"):
            scalars = np.array(given).astype(np.float32).tolist()  # As a message would round them.
        tensors = {
            name: Payload(tensor.type, view[self.layout.tensors[name] :][: tensor.type.nbytes])
            for name, tensor in call.tensors.items()
        }
        named = dict(zip(call.scalars, scalars, strict=True))
        return replace(call, layer=layer, tensors=tensors, scalars=named)
