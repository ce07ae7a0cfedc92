"""Writes a snapshot. The safetensors library cannot: it needs all of a file's bytes in memory."""

import json
import os
import secrets
import shutil
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mqa_client.errors import InvalidArgument
from mqa_client.results import CacheInfo
from mqa_client.snapshots.description import (
    DESCRIPTION_KEY,
    VERSION,
    VERSION_KEY,
    describe,
    first_checksum,
)
from mqa_client.wire.tensors import Array

MAX_HEADER_BYTES = 64 << 20
"""The safetensors library refuses to open a header of over 100 MB."""
_CHECKSUM = struct.Struct("<I")


class Writer:
    """Give `write` each layer's blocks in order, and then call `commit`."""

    def __init__(self, file: BinaryIO, target: Path, start: bytes, checksum: int) -> None:
        """`start` is the header and the block ids."""
        self._file = file
        self._target = target
        self._checksum = checksum
        self._checksum_at = file.write(start)
        file.write(bytes(_CHECKSUM.size))

    def write(self, blocks: Array) -> None:
        with _naming(self._target):
            self._file.write(blocks.data)
        self._checksum = zlib.crc32(blocks.data, self._checksum)

    def commit(self) -> None:
        """The file is on the disk before it takes the name, so a crash cannot leave half of it."""
        file = self._file
        with _naming(self._target):
            file.seek(self._checksum_at)
            file.write(_CHECKSUM.pack(self._checksum))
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
    start = _header(description, cache, len(ids)) + ids.astype("<i8").tobytes()
    target = Path(os.path.realpath(path))  # A symbolic link keeps pointing at the snapshot.
    partial = target.parent / f".mqa-{secrets.token_hex(8)}.partial"
    with _naming(path):
        file = partial.open("xb")
    try:
        with suppress(OSError):  # There may be no old file, or no modes on this file system.
            shutil.copymode(target, partial)
        yield Writer(file, target, start, first_checksum(description, ids))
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


def _header(description: str, cache: CacheInfo, count: int) -> bytes:
    ids_end = 8 * count
    blocks_at = ids_end + _CHECKSUM.size
    blocks_end = blocks_at + cache.layers * count * cache.block_bytes
    shape = [cache.layers, count, cache.block_bytes]
    entries = {
        "__metadata__": {VERSION_KEY: str(VERSION), DESCRIPTION_KEY: description},
        "block_ids": {"dtype": "I64", "shape": [count], "data_offsets": [0, ids_end]},
        "checksum": {"dtype": "U32", "shape": [1], "data_offsets": [ids_end, blocks_at]},
        "blocks": {"dtype": "U8", "shape": shape, "data_offsets": [blocks_at, blocks_end]},
    }
    text = json.dumps(entries).encode()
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
