"""The calls that a cache of any family has."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral

import numpy as np

from mqa_client.blocks import (
    Blocks,
    check_descales,
    check_dtype,
    check_kind,
    check_label,
    checked_ids,
    descales_of,
    in_layout,
    label_of,
)
from mqa_client.calling import Call, Rpc, awaitable, blocking
from mqa_client.errors import InvalidArgument
from mqa_client.handles import Resident
from mqa_client.messages import build, call_shapes, descales_message, parse
from mqa_client.results import CacheSpec, CallShape, IndexLayout, Timings
from mqa_client.snapshots import transfers
from mqa_client.snapshots.running import awaitable_transfer, blocking_transfer
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import Array, TensorLike, as_array, flat_bytes


def delete(self: Resident, *, timeout: float | None = None) -> Call[None]:
    """Frees the cache."""
    yield Rpc(pb.DeleteCacheRequest(handle=self._handle), timeout)


def touch(self: Resident, *, timeout: float | None = None) -> Call[None]:
    """Starts the cache's idle time anew, as any other call on it does."""
    yield Rpc(pb.GetCacheRequest(name=self.info.name, epoch=self.info.epoch), timeout)


def warm(
    self: Resident, shapes: Iterable[CallShape], *, timeout: float | None = None
) -> Call[None]:
    """Compiles the kernels that calls of these shapes will need."""
    yield Rpc(pb.WarmCacheRequest(handle=self._handle, shapes=call_shapes(shapes)), timeout)


def write_tokens(
    cache: Resident,
    layer: int,
    slots: TensorLike,
    tokens: dict[str, TensorLike],
    timeout: float | None,
    **options: object,
) -> Call[Timings]:
    """A family's `write`."""
    where = build(pb.NewTokens, slots=slots)
    request = build(pb.WriteRequest, cache=cache._layer(layer), tokens=where, **options)
    arrays = {name: as_array(name, x) for name, x in tokens.items() if x is not None}
    reply, _ = yield Rpc(request, timeout, arrays)
    return parse(Timings, reply.timings)


def import_blocks(
    self: Resident,
    *,
    layer: int,
    block_ids: TensorLike,
    blocks: TensorLike,
    spec: CacheSpec | None = None,
    layout: IndexLayout | None = None,
    block_format_version: int = 1,
    descales: Mapping[str, float] | None = None,
    positions: TensorLike | None = None,
    timeout: float | None = None,
) -> Call[None]:
    """Overwrites whole blocks, in as many requests as their size takes.

    Args:
        blocks: `[n, ...]`, raw or of the cache's dtype, with `info.block_bytes` to a block.
            Exports from another kind of cache are converted exactly, or refused.
        spec, block_format_version, descales: those of the export, for bytes that have lost
            their label. Without a label or these, bytes are taken to be of the cache's own kind.
        layout: for an index cache, the layout that bare bytes are in, if it is not the cache's.
        positions: for a compressor cache, the export's `out_positions`. Without them, the server
            cannot check where the blocks' next step starts.
    """
    # Checked here too, because the server could refuse a later request only after the earlier ones.
    ids = checked_ids("block_ids", block_ids, self.info, distinct=True)
    data, size = as_array("blocks", blocks), self.info.block_bytes
    family, own = self._family, self.info.spec
    if not isinstance(spec, CacheSpec | None):
        raise InvalidArgument(f"spec is {spec!r}; it must be the spec of a cache or of an export")
    if label := label_of("blocks", blocks):
        spec = spec or label.spec
        check_label("blocks", blocks, spec)
        block_format_version = label.version if block_format_version == 1 else block_format_version
        descales = dict(label.descales) or descales or {}
    if spec is not None:
        check_kind("blocks", spec, own, any_layout=family.converts_layouts)
        check_kind("blocks", spec, in_layout(spec, layout))
        if spec.layout != own.layout:
            layout = spec.layout  # type: ignore[assignment]  # A 0.1.0 server reads only this.
    check_dtype(data, getattr(own, family.dtype_field))
    if not isinstance(descales, Mapping | None):
        raise InvalidArgument(f"descales is {descales!r}; it must be those of an export")
    scales = descales_message(descales or {})
    # The server checks them too, unless it is too old. It also says what is wrong with a layer.
    if descales is not None and isinstance(layer, Integral) and 0 <= layer < self.info.layers:
        found = {field.name: values[0] for field, values in scales.ListFields()}
        check_descales("blocks", found, self.info, layer)
    held = None if positions is None else _checked_positions(positions, len(ids))
    if data.shape[:1] != ids.shape or data.nbytes != len(ids) * size:
        raise InvalidArgument(
            f"blocks is {data.dtype} {list(data.shape)}; "
            f"it must be {len(ids)} blocks of {size} bytes"
        )

    def rpc(chunk: slice) -> Rpc:
        request = build(
            pb.ImportBlocksRequest,
            cache=self._layer(layer),
            block_ids=ids[chunk],
            spec=spec and family.message(**vars(spec)),
            layout=layout,
            block_format_version=block_format_version,
            descales=scales,
        )
        if held is not None:
            request.positions.extend(held[chunk].ravel().tolist())
        return Rpc(request, timeout, {"blocks": flat_bytes(data[chunk]).reshape(-1, size)})

    yield _in_chunks(self, len(ids), rpc)


def export_blocks(
    self: Resident,
    *,
    layer: int,
    block_ids: TensorLike,
    layout: IndexLayout | None = None,
    out: Array | None = None,
    out_positions: Array | None = None,
    timeout: float | None = None,
) -> Call[Blocks]:
    """Reads whole blocks as uint8 `[n, info.block_bytes]`, in as many requests as that takes.

    Args:
        layout: for an index cache, the layout to return, if it is not the cache's.
        out: a contiguous array of that dtype and shape to fill, which saves the page faults of a
            new one. The result is a view of it, with the label.
        out_positions: for a compressor cache, an int32 array `[n, 2]` to fill with the first
            position that each block holds, and the one after its last.
    """
    ids = checked_ids("block_ids", block_ids, self.info, distinct=False)
    shape = len(ids), self.info.block_bytes
    blocks = np.empty(shape, np.uint8) if out is None else _checked_out("out", out, np.uint8, shape)

    def rpc(chunk: slice) -> Rpc:
        request = build(
            pb.ExportBlocksRequest, cache=self._layer(layer), block_ids=ids[chunk], layout=layout
        )
        return Rpc(request, timeout, {}, into=blocks[chunk].reshape(-1))

    if out_positions is None:
        yield _in_chunks(self, len(ids), rpc)
    else:
        if not self.info.spec._holds_state:
            raise InvalidArgument("out_positions is set; it is for compressor caches")
        positions = _checked_out("out_positions", out_positions, np.int32, (len(ids), 2))
        for chunk in _spans(self, len(ids)):  # One at a time, to get their replies.
            reply, _ = yield rpc(chunk)
            positions[chunk] = np.reshape(reply.positions, (-1, 2))
    spec, descales = in_layout(self.info.spec, layout), descales_of(self.info.descales, layer)
    return Blocks(blocks, spec, self.info.block_format_version, descales=descales)


def copy_blocks(
    self: Resident,
    *,
    source_ids: TensorLike,
    target_ids: TensorLike,
    layer: int | None = None,
    timeout: float | None = None,
) -> Call[None]:
    """Copies blocks on the device, in one layer or by default in all. The two sets may overlap."""
    request = build(
        pb.CopyBlocksRequest,
        handle=self._handle,
        layer=layer,
        source_ids=source_ids,
        target_ids=target_ids,
    )
    yield Rpc(request, timeout)


class Cache(Resident):
    warm = blocking(warm)
    touch = blocking(touch)
    import_blocks = blocking(import_blocks)
    export_blocks = blocking(export_blocks)
    copy_blocks = blocking(copy_blocks)
    save = blocking_transfer(transfers.save)
    load = blocking_transfer(transfers.load)
    copy_to = blocking_transfer(transfers.copy_to)
    delete = blocking(delete)


class AsyncCache(Resident):
    warm = awaitable(warm)
    touch = awaitable(touch)
    import_blocks = awaitable(import_blocks)
    export_blocks = awaitable(export_blocks)
    copy_blocks = awaitable(copy_blocks)
    save = awaitable_transfer(transfers.save)
    load = awaitable_transfer(transfers.load)
    copy_to = awaitable_transfer(transfers.copy_to)
    delete = awaitable(delete)


def _checked_positions(given: TensorLike, count: int) -> Array:
    positions = as_array("positions", given)
    is_int32 = positions.dtype.kind in "iu" and (positions == positions.astype(np.int32)).all()
    if not is_int32 or positions.shape != (count, 2):
        raise InvalidArgument(
            f"positions is {positions.dtype} {list(positions.shape)}; "
            f"it must be integers of 32 bits, [{count}, 2]"
        )
    return positions


def _checked_out(name: str, out: object, dtype: type, shape: tuple[int, int]) -> Array:
    wanted = f"it must be a writable, contiguous NumPy array of {dtype.__name__} {list(shape)}"
    if not isinstance(out, np.ndarray):
        raise InvalidArgument(f"{name} is a {type(out).__name__}; {wanted}")
    if (out.dtype, out.shape) != (dtype, shape):
        raise InvalidArgument(f"{name} is {out.dtype} {list(out.shape)}; {wanted}")
    if not (out.flags.writeable and out.flags.c_contiguous):
        fault = "strided" if out.flags.writeable else "read-only"
        raise InvalidArgument(f"{name} is {fault}; {wanted}")
    return np.asarray(out)


def _spans(cache: Resident, blocks: int) -> list[slice]:
    """One for each request. There is always one, so that an empty transfer finds a stale handle."""
    step = cache.info.blocks_per_transfer
    return [slice(first, first + step) for first in range(0, blocks or 1, step)]


def _in_chunks(cache: Resident, blocks: int, rpc: Callable[[slice], Rpc]) -> Rpc | Iterator[Rpc]:
    spans = _spans(cache, blocks)
    return map(rpc, spans) if len(spans) > 1 else rpc(spans[0])
