"""What a snapshot says about itself. docs/snapshots.md describes the format."""

import json
import zlib
from dataclasses import dataclass, field

import numpy as np

from mqa_client.errors import InvalidArgument
from mqa_client.results import CacheInfo, CacheSpec
from mqa_client.wire.tensors import Array

VERSION = 1
VERSION_KEY = "mqa_snapshot_version"
DESCRIPTION_KEY = "description"

_SPECS = {spec.kind: spec for spec in CacheSpec.__subclasses__()}
_COUNTS = ("layers", "num_blocks", "block_bytes", "block_format_version")
_MALFORMED = ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError


@dataclass(frozen=True, kw_only=True)
class SnapshotInfo:
    """The fields that a `CacheInfo` has too are those of the cache that was saved."""

    name: str
    spec: CacheSpec
    layers: int
    num_blocks: int
    block_bytes: int
    block_format_version: int
    descales: dict[str, tuple[float, ...]] = field(hash=False)
    block_ids: tuple[int, ...] = field(repr=False)
    """Where the blocks were in that cache, in the order of the file."""
    metadata: dict[str, str] = field(hash=False)
    """Whatever the caller gave to `save`."""

    @property
    def nbytes(self) -> int:
        """Of the blocks, in all layers."""
        return self.layers * len(self.block_ids) * self.block_bytes


def describe(cache: CacheInfo, metadata: dict[str, str]) -> str:
    counts = {name: getattr(cache, name) for name in _COUNTS}
    kind = {"kind": cache.spec.kind, "spec": vars(cache.spec), "descales": cache.descales}
    return json.dumps({"name": cache.name, **kind, **counts, "metadata": metadata})


def parse(description: str, block_ids: Array) -> SnapshotInfo:
    try:
        given = json.loads(description)
        info = SnapshotInfo(
            name=str(given["name"]),
            spec=_SPECS[given["kind"]](**given["spec"]),
            descales={name: tuple(map(float, x)) for name, x in given["descales"].items()},
            block_ids=tuple(block_ids.tolist()),
            metadata=dict(given["metadata"]),
            **{name: given[name] for name in _COUNTS},
        )
    except _MALFORMED as error:
        raise InvalidArgument(f"its description cannot be read: {error!r}") from None
    for name in _COUNTS:
        if type(count := given[name]) is not int or count < 1:
            raise InvalidArgument(f"its {name} is {count!r}; it must be an integer, 1 or more")
    for name, values in info.descales.items():
        if name not in info.spec._descale_names:
            raise InvalidArgument(f"its descales have {name!r}, which {info.spec} does not take")
        if len(values) != info.layers:
            raise InvalidArgument(f"its {name} has {len(values)} values for {info.layers} layers")
    return info


def tensor_types(cache: CacheInfo | SnapshotInfo, count: int) -> dict[str, tuple[str, list[int]]]:
    """The dtype and shape of each tensor in a snapshot of so many blocks, in the file's order."""
    return {
        "block_ids": ("I64", [count]),
        "checksum": ("U32", [1]),
        **({"positions": ("I32", [cache.layers, count, 2])} if cache.spec._holds_state else {}),
        "blocks": ("U8", [cache.layers, count, cache.block_bytes]),
    }


def first_checksum(description: str, block_ids: Array) -> int:
    """The CRC-32 of what comes before the blocks."""
    return zlib.crc32(np.asarray(block_ids, "<i8").tobytes(), zlib.crc32(description.encode()))


def last_checksum(so_far: int, positions: Array | None) -> int:
    """The CRC-32 of everything, given that up to the end of the blocks."""
    return so_far if positions is None else zlib.crc32(positions.astype("<i4").tobytes(), so_far)
