"""Writing tokens and moving whole blocks, the same for every kind of cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from mqa_kernels import InvalidArgument, Slots
from mqa_kernels.checks import Shape, check_choice, check_range, check_unique, host_indices
from mqa_kernels.conformance.placement import pool_placement
from mqa_server.caches.limits import Limits
from mqa_server.caches.registry import Cache, Handle
from mqa_server.caches.spec import Spec
from mqa_server.engine.job import OWN, CacheUse, Inputs, Job, Run
from mqa_server.engine.staging import TensorType
from mqa_server.operations.call import Call, Operation, Resources, required
from mqa_server.operations.families import FAMILIES
from mqa_server.operations.kernel_call import count_blocks
from mqa_server.operations.writes import write_job

BLOCK_FORMAT_VERSION = 1
TRANSFER_BYTES = 16 << 20


def blocks_per_transfer(limits: Limits, spec: Spec) -> int:
    # The rest of a request is less than 1 KiB, and each block's id and any positions.
    room = min(TRANSFER_BYTES, limits.max_request_bytes - 1024, limits.max_reply_bytes)
    return max(1, room // (spec.block_layout.block_bytes + 8 + 10 * spec.holds_state))


@dataclass(frozen=True)
class Write(Operation):
    def prepare(self, call: Call, server: Resources) -> Job:
        cache = _resident(call, server)
        capacity = cache.num_blocks * cache.spec.block_layout.block_size
        slots = Slots(required("slots", call.step.slots), capacity, server.device)
        placement = pool_placement(cache.pool, server.device)
        job = write_job(FAMILIES[cache.spec.kind], call, cache.spec, placement, len(slots), server)
        size = sum(kind.nbytes for kind in job.tensors.values())
        return replace(job, uses={OWN: CacheUse(slots=slots)}, transfer_bytes=size)


@dataclass(frozen=True)
class ImportBlocks(Operation):
    layout: str | None = None
    block_format_version: int = 1
    spec: Spec | None = None
    descales: Mapping[str, list[float]] = field(default_factory=dict)
    positions: Sequence[int] = ()

    def prepare(self, call: Call, server: Resources) -> Job:
        check_choice("block_format_version", self.block_format_version, [BLOCK_FORMAT_VERSION])
        cache = _resident(call, server)
        layer, theirs = cache.blocks(call.layer or 0), self._spec_of_blocks(cache.spec)
        cache.options.descales.check_blocks(self.descales, call.layer or 0)
        blocks = required("blocks", call.tensors.get("blocks"))
        count = count_blocks(blocks, theirs.block_layout)
        ids = _block_ids(call, "block_ids", cache, (count,), distinct=True)
        if self.positions and not cache.positions:
            raise InvalidArgument("positions is set; it is for compressor caches")
        if len(self.positions) not in (0, 2 * count):
            raise InvalidArgument(
                f"positions has {len(self.positions)} values; "
                f"it must have 2 for each of the {count} blocks"
            )

        def run(inputs: Inputs) -> None:
            sent = inputs.tensors
            layer[sent["ids"]] = theirs.reorder(sent["blocks"].flatten(1), cache.spec)
            if cache.positions:
                cache.positions.imported(call.layer or 0, ids.numpy(), self.positions)

        job = _job("ImportBlocks", run, {"blocks": blocks.type}, ids=ids)
        return replace(job, transfer_bytes=blocks.type.nbytes)

    def _spec_of_blocks(self, ours: Spec) -> Spec:
        theirs = self.spec or (ours.with_layout(self.layout) if self.layout else ours)
        if self.layout and theirs != theirs.with_layout(self.layout):
            raise InvalidArgument(f"layout is {self.layout!r}, but the blocks are of {theirs}")
        if not theirs.reorders_to(ours):
            raise InvalidArgument(
                f"the blocks are of {theirs}; they cannot be converted exactly for {ours}"
            )
        return theirs


@dataclass(frozen=True)
class ExportBlocks(Operation):
    layout: str | None = None

    def prepare(self, call: Call, server: Resources) -> Job:
        cache = _resident(call, server)
        layer, ours = cache.blocks(call.layer or 0), cache.spec
        theirs = ours.with_layout(self.layout) if self.layout else ours
        ids = _block_ids(call, "block_ids", cache, ("n",), distinct=False)
        size = server.limits.check_reply(len(ids) * ours.block_layout.block_bytes)
        descales = cache.options.descales.of_layer(call.layer or 0)
        label = {"spec": theirs, "descales": {name: [x] for name, x in descales.items()}}

        def run(inputs: Inputs) -> dict[str, torch.Tensor]:
            if held := cache.positions:
                label["positions"] = held.ranges[call.layer or 0, ids.numpy()].ravel().tolist()
            return {"blocks": ours.reorder(layer.index_select(0, inputs.tensors["ids"]), theirs)}

        job = _job("ExportBlocks", run, {}, ids=ids)
        return replace(job, finish=lambda results: results | label, transfer_bytes=size)


@dataclass(frozen=True)
class CopyBlocks(Operation):
    def prepare(self, call: Call, server: Resources) -> Job:
        cache = _resident(call, server)
        layers = cache.pool if call.layer is None else cache.blocks(call.layer)[None]
        sources = _block_ids(call, "source_ids", cache, ("n",), distinct=False)
        targets = _block_ids(call, "target_ids", cache, sources.shape, distinct=True)
        block_bytes, room = cache.spec.block_layout.block_bytes, server.limits.max_scratch_bytes
        # Blocks pass through scratch memory. If some are both read and written, all must at once.
        overlap = torch.isin(sources, targets).any()
        size = max(1, len(sources) if overlap else min(len(sources), room // block_bytes))
        server.limits.check_scratch(size * block_bytes)

        def run(inputs: Inputs) -> None:
            if cache.positions:
                cache.positions.copy(call.layer, sources.numpy(), targets.numpy())
            chunks = [ids.split(size) for ids in inputs.tensors.values()]
            for some in layers.split(room // (size * block_bytes)):
                for read, written in zip(*chunks, strict=True):
                    some[:, written] = some[:, read]
                    if inputs.pause:
                        inputs.pause()

        return _job("CopyBlocks", run, {}, sources=sources, targets=targets)


TRANSFERS = (Write, ImportBlocks, ExportBlocks, CopyBlocks)


def _resident(call: Call, server: Resources) -> Cache:
    assert isinstance(call.cache, Handle)
    return server.registry.find(call.cache)


def _block_ids(
    call: Call, name: str, cache: Cache, shape: Shape, *, distinct: bool
) -> torch.Tensor:
    ids = host_indices(name, required(name, call.tensors.get(name)).array(), shape)
    check_range(name, ids, 0, cache.num_blocks - 1)
    if distinct:
        check_unique(name, ids)
    return torch.from_numpy(ids)


def _job(name: str, run: Run, tensors: dict[str, TensorType], **ids: torch.Tensor) -> Job:
    """The device gets the checked copies of the block ids, not those in the request."""
    return Job(
        description=name,
        run=run,
        tensors=tensors | {name: TensorType(x.dtype, (len(x),)) for name, x in ids.items()},
        layer_data=lambda _: {name: x.numpy().tobytes() for name, x in ids.items()},
    )
