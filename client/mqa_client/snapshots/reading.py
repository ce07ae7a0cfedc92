"""Reads a snapshot.

The safetensors library checks the file and reads its header. The blocks are read here, because the
library would end up with all of them in the process's memory.
"""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from mqa_client.errors import InvalidArgument
from mqa_client.snapshots.description import (
    DESCRIPTION_KEY,
    VERSION,
    VERSION_KEY,
    SnapshotInfo,
    first_checksum,
    last_checksum,
    parse,
    tensor_types,
)
from mqa_client.wire.tensors import Array


def snapshot_info(path: Path | str) -> SnapshotInfo:
    """Describes a snapshot without reading its blocks. It refuses a file that was cut short."""
    with reading(as_path(path)) as reader:
        return reader.info


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InvalidArgument(f"path is {path!r}; it must be the path of a file")
    # Opening a pipe could wait for ever, and a save would replace a device such as /dev/null.
    if (file := Path(path)).exists() and not file.is_file():
        raise InvalidArgument(f"path is {str(file)!r}; it must be a regular file")
    return file


class Reader:
    """Call `read` for each layer's blocks in order. `rewind` starts again."""

    def __init__(self, file: BufferedReader) -> None:
        self._file, self._stamp = file, _stamp(file)
        self.subject = f"the snapshot {file.name!r}"
        try:
            # By its descriptor, because a save may give the name to another file at any time.
            with safe_open(f"/dev/fd/{file.fileno()}", "numpy") as contents:
                self._read_header(contents)
        except SafetensorError as error:
            # The library's message quotes the file, which may hold anything.
            reason = f"it was cut short, or is no safetensors file ({str(error)[:200]!r})"
            raise InvalidArgument(f"{self.subject} cannot be used: {reason}") from None
        except InvalidArgument as error:
            raise InvalidArgument(f"{self.subject} cannot be used: {error}") from None
        file.seek(0)
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        self._blocks_at = file.tell() + header["blocks"]["data_offsets"][0]
        self.rewind()

    def rewind(self) -> None:
        self._file.seek(self._blocks_at)
        self._checksum = self._first_checksum

    def read(self, blocks: Array) -> None:
        if self._file.readinto(blocks.data) != blocks.nbytes or _stamp(self._file) != self._stamp:
            raise OSError(f"{self.subject} was changed while it was being read")

    def read_and_sum(self, blocks: Array) -> None:
        self.read(blocks)
        self._checksum = zlib.crc32(blocks.data, self._checksum)

    def check_sum(self) -> None:
        """After `read_and_sum` has had all blocks."""
        if (found := last_checksum(self._checksum, self.positions)) != self._stored_checksum:
            raise InvalidArgument(
                f"{self.subject} is damaged: its checksum is {self._stored_checksum:08x}, "
                f"and its contents give {found:08x}"
            )

    def _read_header(self, contents: Any) -> None:
        header = contents.metadata() or {}
        if (version := header.get(VERSION_KEY)) != str(VERSION):
            found = "missing" if version is None else repr(version[:20])
            raise InvalidArgument(f"its {VERSION_KEY} is {found}; this client reads '{VERSION}'")
        tensors = {name: contents.get_slice(name) for name in contents.keys()}  # noqa: SIM118
        types = {name: (x.get_dtype(), x.get_shape()) for name, x in sorted(tensors.items())}
        match types:
            case {"block_ids": ("I64", [count]), "checksum": _, "blocks": _}:
                ids, description = contents.get_tensor("block_ids"), header.get(DESCRIPTION_KEY, "")
            case _:
                raise InvalidArgument("its tensors must be block_ids, checksum and blocks")
        self.info = parse(description, ids)
        wanted = tensor_types(self.info, count)
        for name, found_type in types.items():
            if found_type != (wanted_type := wanted.get(name, "absent")):
                raise InvalidArgument(
                    f"its {name[:40]!r} is {found_type}; it must be {wanted_type}"
                )
        self.positions = contents.get_tensor("positions") if "positions" in types else None
        self._first_checksum = first_checksum(description, ids)
        self._stored_checksum = int(contents.get_tensor("checksum")[0])


def _stamp(file: BufferedReader) -> tuple[int, int]:
    """It changes if a program writes to the file in place, as `cp` does."""
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


@contextmanager
def reading(path: Path) -> Iterator[Reader]:
    with path.open("rb") as file:
        yield Reader(file)
