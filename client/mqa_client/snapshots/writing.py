"""Writes a snapshot. The safetensors library cannot: it needs all of a file's bytes in memory."""

import json
import math
import os
import secrets
import shutil
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from mqa_client.errors import InvalidArgument
from mqa_client.results import CacheInfo
from mqa_client.snapshots.description import (
    DESCRIPTION_KEY,
    VERSION,
    VERSION_KEY,
    describe,
    first_checksum,
    last_checksum,
    tensor_types,
)
from mqa_client.wire.tensors import Array

MAX_HEADER_BYTES = 64 << 20
"""The safetensors library refuses to open a header of over 100 MB."""
_CHECKSUM = struct.Struct("<I")


class Writer:
    """Give `write` each layer's blocks in order, and then call `commit`."""

    def __init__(self, file: BinaryIO, target: Path, start: bytes, gap: int, checksum: int) -> None:
        """`start` is the header and the block ids. `commit` fills the `gap` that follows them."""
        self._file = file
        self._target = target
        self._checksum = checksum
        self._gap_at = len(start)
        with _naming(target):
            file.write(start + bytes(gap))

    def write(self, blocks: Array) -> None:
        with _naming(self._target):
            self._file.write(blocks.data)
        self._checksum = zlib.crc32(blocks.data, self._checksum)

    def commit(self, positions: Array | None) -> None:
        """The file is on the disk before it takes the name, so a crash cannot leave half of it."""
        file = self._file
        with _naming(self._target):
            file.seek(self._gap_at)
            file.write(_CHECKSUM.pack(last_checksum(self._checksum, positions)))
            if positions is not None:
                file.write(positions.astype("<i4").tobytes())
            file.flush()
            os.fsync(file.fileno())
            os.replace(file.name, self._target)
        with suppress(OSError):  # Some file systems cannot sync a folder.
            _sync_folder(self._target.parent)


@contextmanager
def writing(
    path: Path, cache: CacheInfo, ids: Array, metadata: Mapping[str, str]
) -> Iterator[Writer]:
    """Whatever is at `path` stays as it is until the writer commits."""
    description = describe(cache, _checked(metadata))
    tensors = _tensors(cache, len(ids))
    start = _header(description, tensors) + ids.astype("<i8").tobytes()
    gap = tensors["blocks"]["data_offsets"][0] - tensors["checksum"]["data_offsets"][0]
    target = Path(os.path.realpath(path))  # A symbolic link keeps pointing at the snapshot.
    partial = target.parent / f".mqa-{secrets.token_hex(8)}.partial"
    with _naming(path):
        file = partial.open("xb")
    try:
        with suppress(OSError):  # There may be no old file, or no modes on this file system.
            shutil.copymode(target, partial)
        yield Writer(file, target, start, gap, first_checksum(description, ids))
    finally:
        with suppress(OSError):  # On a full disk, it fails like the write that brought us here.
            file.close()
        partial.unlink(missing_ok=True)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """The system's errors would name no file, or the partial one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _checked(metadata: object) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise InvalidArgument(f"metadata is a {type(metadata).__name__}; it must be a mapping")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise InvalidArgument(
                f"metadata[{key!r}] is a {type(value).__name__}; keys and values must be text"
            )
    return dict(metadata)


def _tensors(cache: CacheInfo, count: int) -> dict[str, Any]:
    """Their entries in the header."""
    entries, end = {}, 0
    for name, (dtype, shape) in tensor_types(cache, count).items():
        start, end = end, end + math.prod(shape) * int(dtype[1:]) // 8
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    return entries


def _header(description: str, tensors: dict[str, Any]) -> bytes:
    metadata = {VERSION_KEY: str(VERSION), DESCRIPTION_KEY: description}
    text = json.dumps({"__metadata__": metadata, **tensors}).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise InvalidArgument(
            f"metadata makes a header of {len(text)} bytes; the limit is {MAX_HEADER_BYTES}"
        )
    return struct.pack("<Q", len(text)) + text


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
