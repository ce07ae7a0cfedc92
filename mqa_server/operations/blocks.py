"""Moving whole blocks, the same for both kinds of cache."""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import torch
from google.protobuf.message import Message

from mqa_client.wire import service_pb2 as pb
from mqa_kernels import IndexLayout, InvalidArgument, reorder_blocks
from mqa_kernels.checks import Shape, check_choice, check_range, check_unique, host_indices
from mqa_server.fields import array_field, blocks_field, optional_field
from mqa_server.operations.common import Host, Job
from mqa_server.registry import Cache
from mqa_server.specs import IndexSpec, is_shuffled, parse_spec

BLOCK_FORMAT_VERSION = 1
_TRANSFER_BYTES = 16 << 20


def blocks_per_transfer(host: Host, cache: Cache) -> int:
    # The rest of a request is a block id each, and less than 1 KiB.
    room = min(_TRANSFER_BYTES, host.limits.max_request_bytes - 1024, host.limits.max_reply_bytes)
    return max(1, room // (cache.spec.layout.block_bytes + 8))


def import_blocks(
    host: Host, request: pb.ImportBlocksRequest
) -> tuple[Job, pb.ImportBlocksResponse]:
    version = optional_field(request, "block_format_version", 1)
    check_choice("block_format_version", version, [BLOCK_FORMAT_VERSION])
    cache = host.registry.find(request.cache.handle)
    layer, foreign = cache.blocks(request.cache.layer), _foreign_layout(cache, request.layout)
    if request.HasField("spec"):
        foreign = _conversion(cache, request.spec, foreign)
    blocks = blocks_field(request, cache.spec.layout.block_bytes)
    ids = _block_ids(request, "block_ids", cache, (len(blocks),), distinct=True)

    def run(ids: torch.Tensor, blocks: torch.Tensor, pause: Callable[[], None]) -> None:
        layer[ids] = reorder_blocks(blocks, foreign.theirs, foreign.ours) if foreign else blocks

    return Job(run, [ids, blocks], handle=request.cache.handle), pb.ImportBlocksResponse()


def export_blocks(
    host: Host, request: pb.ExportBlocksRequest
) -> tuple[Job, pb.ExportBlocksResponse]:
    cache = host.registry.find(request.cache.handle)
    layer, foreign = cache.blocks(request.cache.layer), _foreign_layout(cache, request.layout)
    ids = _block_ids(request, "block_ids", cache, ("n",), distinct=False)
    host.check_reply(len(ids) * cache.spec.layout.block_bytes)

    def run(ids: torch.Tensor, pause: Callable[[], None]) -> dict[str, torch.Tensor]:
        blocks = layer[ids]
        return {
            "blocks": reorder_blocks(blocks, foreign.ours, foreign.theirs) if foreign else blocks
        }

    spec = cache.spec.message()
    if foreign:
        spec.index.layout = request.layout
    return Job(run, [ids], handle=request.cache.handle), pb.ExportBlocksResponse(spec=spec)


def copy_blocks(host: Host, request: pb.CopyBlocksRequest) -> tuple[Job, pb.CopyBlocksResponse]:
    cache = host.registry.find(request.handle)
    layers = cache.blocks(request.layer)[None] if request.HasField("layer") else cache.pool
    sources = _block_ids(request, "source_ids", cache, ("n",), distinct=False)
    targets = _block_ids(request, "target_ids", cache, sources.shape, distinct=True)
    block_bytes, room = cache.spec.layout.block_bytes, host.limits.max_scratch_bytes
    # Blocks pass through scratch memory. If some are both read and written, all must at once.
    overlap = torch.isin(sources, targets).any()
    step = max(1, len(sources) if overlap else min(len(sources), room // block_bytes))
    host.check_scratch(step * block_bytes)

    def run(sources: torch.Tensor, targets: torch.Tensor, pause: Callable[[], None]) -> None:
        for some in layers.split(room // (step * block_bytes)):
            for read, written in zip(sources.split(step), targets.split(step), strict=True):
                some[:, written] = some[:, read]
                pause()

    return Job(run, [sources, targets], handle=request.handle), pb.CopyBlocksResponse()


def _block_ids(
    request: Message, name: str, cache: Cache, shape: Shape, *, distinct: bool
) -> torch.Tensor:
    ids = host_indices(name, array_field(request, name), shape)
    check_range(name, ids, 0, cache.num_blocks - 1)
    if distinct:
        check_unique(name, ids)
    return torch.from_numpy(ids)


class _Layouts(NamedTuple):
    ours: IndexLayout
    theirs: IndexLayout


def _conversion(cache: Cache, spec: pb.CacheSpec, stated: _Layouts | None) -> _Layouts | None:
    """How to read blocks of `spec`. Only the order of an index block's bytes may differ."""
    theirs, wanted = parse_spec(spec).layout, stated.theirs if stated else cache.spec.layout
    if not stated and isinstance(theirs, IndexLayout) and isinstance(wanted, IndexLayout):
        shape = attrgetter("format", "head_dim", "block_size")
        if shape(theirs) == shape(wanted):
            return _Layouts(wanted, theirs)
    if theirs != wanted:
        raise InvalidArgument(f"spec is {theirs}; such blocks cannot be read as {wanted}")
    return stated


def _foreign_layout(cache: Cache, layout: int) -> _Layouts | None:
    if layout == pb.LAYOUT_UNSPECIFIED:
        return None
    if not isinstance(cache.spec, IndexSpec):
        raise InvalidArgument("layout is set; blocks of a KV cache move only in its own layout")
    return _Layouts(cache.spec.layout, replace(cache.spec.layout, shuffled=is_shuffled(layout)))
