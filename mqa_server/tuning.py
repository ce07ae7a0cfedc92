"""Tuning tables: the split or schedule to use for a shape of call."""

import json
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, get_args

from mqa_kernels import MAX_SPLIT_KV, Backend, Device, IndexLayout, InvalidArgument, KVLayout
from mqa_kernels.checks import check_choice, check_int
from mqa_kernels.formats.kv_layout import KV_DTYPES
from mqa_server.fields import dtype_name
from mqa_server.specs import Spec

VERSION = 1
SCHEDULES = {
    "logits": ("balanced", "legacy"),
    "select": ("balanced", "legacy"),
    "attend": ("balanced",),
}
"""By operation: the schedules that need no `split_kv`."""

_KV_DTYPES = {dtype_name(dtype).replace("float8_", "fp8_"): dtype for dtype in KV_DTYPES}
_INDEX_FIELDS = ("format", "layout", "head_dim", "block_size")
_KV_FIELDS = ("dtype", "layout", "kv_heads", "head_dim", "block_size", "token_scales")


def bucket(size: int) -> int:
    """Rounds up to a power of two. 0 stays 0."""
    return size and 1 << (size - 1).bit_length()


class Key(NamedTuple):
    """The calls that one entry serves. `rows` and `longest` are buckets."""

    operation: str
    layout: IndexLayout | KVLayout
    heads: int
    rows: int
    longest: int
    backend: Backend | None = None
    """None serves any that has no entry of its own."""


@dataclass
class TuningTable:
    entries: dict[Key, dict[str, Any]] = field(default_factory=dict)
    """Each has either `split_kv` or `schedule`."""

    def choose(
        self,
        operation: str,
        spec: Spec,
        heads: int,
        rows: int,
        longest: int,
        backend: Backend | None = None,
    ) -> dict[str, Any]:
        """Arguments for a plan, or none. `longest` is the most keys that a row sees."""
        if not self.entries:
            return {}
        key = Key(operation, spec.layout, heads, bucket(int(rows)), bucket(int(longest)))
        return dict(self.entries.get(key._replace(backend=backend)) or self.entries.get(key, {}))

    @classmethod
    def load(cls, path: Path, device: Device) -> "TuningTable":
        return cls.read(path, device.arch)

    @classmethod
    def read(cls, path: Path, arch: str) -> "TuningTable":
        table = cls()
        with _at(f"tuning table {path}"):
            for number, entry in enumerate(_read_entries(path, arch)):
                with _at(f"entries[{number}]"):
                    key, choice = _parse_entry(entry)
                    if key in table.entries:
                        raise InvalidArgument("an earlier entry has the same shape and buckets")
                    table.entries[key] = choice
        return table

    def write(self, path: Path, arch: str) -> None:
        """Replaces the file in one step, so that no reader sees half of it."""
        entries = [_format_entry(key, choice) for key, choice in self.entries.items()]
        text = json.dumps({"version": VERSION, "arch": arch, "entries": entries}, indent=2)
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        try:
            draft.write_text(text + "\n")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def parse_layout(operation: str, cache: Any) -> IndexLayout | KVLayout:
    """From an entry's `cache`, whose names are those of the client's `create_*_cache`."""
    if operation != "attend":
        _check_fields("cache", cache, _INDEX_FIELDS)
        check_choice("layout", cache["layout"], ("plain", "shuffled"))
        same = {name: cache[name] for name in ("format", "head_dim", "block_size")}
        return IndexLayout(**same, shuffled=cache["layout"] == "shuffled")
    _check_fields("cache", cache, _KV_FIELDS)
    check_choice("dtype", cache["dtype"], _KV_DTYPES)
    check_choice("token_scales", cache["token_scales"], (False, True))
    same = {name: cache[name] for name in ("kv_heads", "head_dim", "block_size", "token_scales")}
    return KVLayout(**same, dtype=_KV_DTYPES[cache["dtype"]], order=cache["layout"])


def _format_layout(layout: IndexLayout | KVLayout) -> dict[str, Any]:
    renamed: dict[str, str]
    if isinstance(layout, IndexLayout):
        renamed = {"layout": "shuffled" if layout.shuffled else "plain"}
        return {name: renamed.get(name) or getattr(layout, name) for name in _INDEX_FIELDS}
    dtype = next(name for name, dtype in _KV_DTYPES.items() if dtype == layout.dtype)
    renamed = {"layout": layout.order, "dtype": dtype}
    return {name: renamed.get(name) or getattr(layout, name) for name in _KV_FIELDS}


def _read_entries(path: Path, arch: str) -> list[Any]:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InvalidArgument(f"it cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"it is not JSON: {error}") from None
    # The version comes first, since another version may have other fields.
    if isinstance(document, dict):
        version = document.get("version")
        if type(version) is not int or version != VERSION:
            raise InvalidArgument(f"version is {version!r}; it must be {VERSION}")
    _check_fields("the table", document, ("version", "arch", "entries"))
    if document["arch"] != arch:
        raise InvalidArgument(f"arch is {document['arch']!r}; it must be the device's, {arch!r}")
    if not isinstance(entries := document["entries"], list):
        raise InvalidArgument(f"entries is {entries!r}; it must be a list")
    return entries


def _parse_entry(entry: Any) -> tuple[Key, dict[str, Any]]:
    choices = ("split_kv", "schedule")
    required = ("operation", "cache", "heads", "rows", "longest")
    _check_fields("the entry", entry, required, (*choices, "backend"))
    check_choice("backend", backend := entry.get("backend"), (None, *get_args(Backend)))
    check_choice("operation", operation := entry["operation"], SCHEDULES)
    choice = {name: entry[name] for name in choices if name in entry}
    if len(choice) != 1:
        raise InvalidArgument("the entry must have either split_kv or schedule")
    if "split_kv" in choice:
        check_int("split_kv", choice["split_kv"], 1, MAX_SPLIT_KV)
    else:
        check_choice("schedule", choice["schedule"], SCHEDULES[operation])
    heads, rows, longest = (
        check_int(name, entry[name], 1, 2**31) for name in ("heads", "rows", "longest")
    )
    layout = parse_layout(operation, entry["cache"])
    return Key(operation, layout, heads, bucket(rows), bucket(longest), backend), choice


def _format_entry(key: Key, choice: dict[str, Any]) -> dict[str, Any]:
    sizes = {"heads": key.heads, "rows": key.rows, "longest": key.longest}
    shape = {"operation": key.operation, "cache": _format_layout(key.layout), **sizes}
    return shape | ({"backend": key.backend} if key.backend else {}) | choice


def _check_fields(
    name: str, value: object, required: Collection[str], optional: Collection[str] = ()
) -> None:
    if not isinstance(value, dict):
        raise InvalidArgument(f"{name} is a {type(value).__name__}; it must be an object")
    for given in value:
        check_choice(f"a field of {name}", given, (*required, *optional))
    if missing := [wanted for wanted in required if wanted not in value]:
        raise InvalidArgument(f"{name} lacks {', '.join(missing)}")


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(f"{place}: {error}") from None
