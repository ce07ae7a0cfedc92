"""`save`, `load` and `copy_to`. Each moves a layer at a time, in chunks, through one buffer."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mqa_client.blocks import check_descales, check_kind, checked_ids, descales_of
from mqa_client.errors import InvalidArgument
from mqa_client.handles import Resident
from mqa_client.results import CacheInfo
from mqa_client.snapshots.description import SnapshotInfo
from mqa_client.snapshots.reading import as_path, reading
from mqa_client.snapshots.running import Transfer
from mqa_client.snapshots.writing import writing
from mqa_client.wire.tensors import Array, TensorLike

CHUNK_BYTES = 64 << 20
"""Several requests' worth, so that two lanes can overlap them."""

Progress: TypeAlias = Callable[[int, int], object]
"""Takes the bytes that are done, and those of the whole transfer."""
Source: TypeAlias = CacheInfo | SnapshotInfo


def save(
    self: Resident,
    path: Path | str,
    *,
    block_ids: TensorLike | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Progress | None = None,
    timeout: float | None = None,
) -> Transfer[None]:
    """Writes every layer of these blocks to a safetensors file. A failure leaves the old one whole.

    Args:
        block_ids: the default is all. Nothing may write to them until this returns.
        metadata: text to keep with them, such as the model's name or the tokens that they hold.
        progress: is called with the bytes that are done, and those of the whole transfer.
        timeout: for each chunk of 64 MiB, not for the whole.
    """
    ids = _chosen(self.info, block_ids)
    positions = _empty_positions(self.info, len(ids))
    with writing(as_path(path), self.info, ids, {} if metadata is None else metadata) as writer:
        for chunk in _chunks(self.info, len(ids), progress):
            yield _exporting(self, ids, positions, chunk, timeout)
            yield partial(writer.write, chunk.blocks)
        yield partial(writer.commit, positions)


def load(
    self: Resident,
    path: Path | str,
    *,
    block_ids: TensorLike | None = None,
    verify: bool = True,
    progress: Progress | None = None,
    timeout: float | None = None,
) -> Transfer[SnapshotInfo]:
    """Overwrites blocks with a snapshot's. A file that does not fit is refused before that.

    Args:
        block_ids: one for each of its blocks, in order. By default they go where they came from.
        verify: first read the whole file, and refuse it if its checksum is wrong.
        progress, timeout: as in `save`. With `verify`, each byte counts twice.
    """
    with reading(as_path(path)) as reader:
        saved, count = reader.info, len(reader.info.block_ids)
        _check_fit(reader.subject, saved, self)
        ids = _targets("block_ids", block_ids, np.array(saved.block_ids, np.int64), self.info)
        passes = 2 if verify else 1
        if verify:
            for chunk in _chunks(saved, count, _of_pass(progress, 0, passes)):
                yield partial(reader.read_and_sum, chunk.blocks)
                yield _touching(self, timeout)  # This pass may outlast the cache's idle time.
            reader.check_sum()
            reader.rewind()
        for chunk in _chunks(saved, count, _of_pass(progress, passes - 1, passes)):
            yield partial(reader.read, chunk.blocks)
            yield _importing(self, ids, reader.positions, chunk, saved, timeout)
    return saved


def copy_to(
    self: Resident,
    target: Resident,
    *,
    block_ids: TensorLike | None = None,
    target_ids: TensorLike | None = None,
    progress: Progress | None = None,
    timeout: float | None = None,
) -> Transfer[None]:
    """Copies every layer of these blocks to another cache, on any server, through this process.

    Args:
        target_ids: one for each of `block_ids`, in order. The default is the same ids.
        block_ids, progress, timeout: as in `save`.
    """
    if not isinstance(target, Resident):
        raise InvalidArgument(f"target is {target!r}; it must be a cache on a server")
    if target._handle == self._handle:  # A later chunk could read what an earlier one has written.
        raise InvalidArgument(f"target is {target!r}, this very cache; for that, use copy_blocks")
    ids = _chosen(self.info, block_ids)
    _check_fit(f"the cache {self.info.name!r}", self.info, target)
    places = _targets("target_ids", target_ids, ids, target.info)
    positions = _empty_positions(self.info, len(ids))
    for chunk in _chunks(self.info, len(ids), progress):
        yield _exporting(self, ids, positions, chunk, timeout)
        yield _importing(target, places, positions, chunk, self.info, timeout)


class _Chunk(NamedTuple):
    layer: int
    span: slice
    """Of the list of block ids."""
    blocks: Array
    """The buffer for them, which the next chunk reuses."""

    def part_of(self, positions: Array | None) -> Array | None:
        return None if positions is None else positions[self.layer, self.span]


def _empty_positions(cache: CacheInfo, count: int) -> Array | None:
    """For those that a compressor cache's blocks hold."""
    return np.empty((cache.layers, count, 2), np.int32) if cache.spec._holds_state else None


def _chunks(source: Source, count: int, progress: Progress | None) -> Iterator[_Chunk]:
    if not (progress is None or callable(progress)):
        raise InvalidArgument(f"progress is {progress!r}; it must be a function of two numbers")
    size, report = source.block_bytes, progress or (lambda done, total: None)
    most, total = max(1, CHUNK_BYTES // size), source.layers * count * size
    buffer = np.empty((min(most, count), size), np.uint8)
    report(0, total)
    for layer in range(source.layers):
        for start in range(0, count, most):
            stop = min(start + most, count)
            yield _Chunk(layer, slice(start, stop), buffer[: stop - start])
            report((layer * count + stop) * size, total)


def _of_pass(progress: Progress | None, earlier: int, passes: int) -> Progress | None:
    if not callable(progress):
        return progress
    return lambda done, total: progress(earlier * total + done, passes * total)


def _touching(cache: Any, timeout: float | None) -> partial[Any]:
    return partial(cache.touch, timeout=timeout)


def _exporting(
    cache: Any, ids: Array, positions: Array | None, chunk: _Chunk, timeout: float | None
) -> partial[Any]:
    place = {"layer": chunk.layer, "block_ids": ids[chunk.span]}
    outs = {"out": chunk.blocks, "out_positions": chunk.part_of(positions)}
    return partial(cache.export_blocks, **place, **outs, timeout=timeout)


def _importing(
    cache: Any,
    ids: Array,
    positions: Array | None,
    chunk: _Chunk,
    source: Source,
    timeout: float | None,
) -> partial[Any]:
    place = {"layer": chunk.layer, "block_ids": ids[chunk.span]}
    label = {"spec": source.spec, "block_format_version": source.block_format_version}
    contents = {"blocks": chunk.blocks, "positions": chunk.part_of(positions)}
    return partial(cache.import_blocks, **place, **label, **contents, timeout=timeout)


def _chosen(cache: CacheInfo, block_ids: TensorLike | None) -> Array:
    if block_ids is None:
        return np.arange(cache.num_blocks)
    return checked_ids("block_ids", block_ids, cache, distinct=True).astype(np.int64)


def _targets(field: str, given: TensorLike | None, sources: Array, cache: CacheInfo) -> Array:
    if given is None and sources.max(initial=0) >= cache.num_blocks:
        raise InvalidArgument(
            f"{field} is missing, and block {sources.max()} cannot keep its id: "
            f"{cache.name!r} has {cache.num_blocks} blocks"
        )
    ids = checked_ids(field, sources if given is None else given, cache, distinct=True)
    if len(ids) != len(sources):
        raise InvalidArgument(
            f"{field} has {len(ids)} ids; it must have one for each of the {len(sources)} blocks"
        )
    return ids.astype(np.int64)


def _check_fit(subject: str, source: Source, target: Resident) -> None:
    """Refuses up front whatever the import of some layer would."""
    ours = target.info
    check_kind(subject, source.spec, ours.spec, any_layout=target._family.converts_layouts)
    for name in ("layers", "block_format_version", "block_bytes"):
        if (found := getattr(source, name)) != (wanted := getattr(ours, name)):
            raise InvalidArgument(f"{subject} has {name}={found}; {ours.name!r} has {wanted}")
    for layer in range(ours.layers):
        check_descales(subject, descales_of(source.descales, layer), ours, layer)
