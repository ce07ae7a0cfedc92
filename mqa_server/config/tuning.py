"""Tuning tables: the split or schedule to use for a shape of call."""

import json
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mqa_kernels import MAX_SPLIT_KV, Backend, Device, InvalidArgument
from mqa_kernels.checks import case_hint, check_choice, check_int
from mqa_server.caches.spec import Spec
from mqa_server.config.schema import Table, read_document, table_of, validate
from mqa_server.errors import at
from mqa_server.operations.families import TUNED

VERSION = 1


def bucket(size: int) -> int:
    """Rounds up to a power of two. 0 stays 0."""
    return size and 1 << (size - 1).bit_length()


class Key(NamedTuple):
    """The calls that one entry serves. `rows` and `longest` are buckets."""

    operation: str
    cache: Spec
    heads: int
    rows: int
    longest: int
    backend: Backend | None = None
    """With None, the entry is for every back end that has no entry of its own."""


class _File(Table):
    version: int
    arch: str
    entries: list[Any]


class _Entry(Table):
    operation: str
    cache: dict[str, Any]
    heads: int
    rows: int
    longest: int
    backend: Backend | None = None
    split_kv: int | None = None
    schedule: str | None = None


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
        """The entry's plan arguments, if there is one. `longest` is the most keys a row sees."""
        key = Key(operation, spec, heads, bucket(int(rows)), bucket(int(longest)))
        return dict(self.entries.get(key._replace(backend=backend)) or self.entries.get(key, {}))

    @classmethod
    def load(cls, path: Path, device: Device) -> "TuningTable":
        return cls.read(path, device.arch)

    @classmethod
    def read(cls, path: Path, arch: str) -> "TuningTable":
        table = cls()
        with at(f"tuning table {path}"):
            # Given bytes, json also reads UTF-16, which PowerShell writes.
            parsed = read_document(lambda: json.loads(path.read_bytes()), "JSON", VERSION)
            document = validate(_File, parsed)
            if document.arch != arch:
                wanted = f"the device's, {arch!r}{case_hint(document.arch, [arch])}"
                raise InvalidArgument(f"arch is {document.arch!r}; it must be {wanted}")
            for number, entry in enumerate(document.entries):
                with at(f"entries[{number}]"):
                    key, choice = _parse(validate(_Entry, entry))
                    if table.entries.setdefault(key, choice) is not choice:
                        raise InvalidArgument("an earlier entry has the same shape and buckets")
        return table

    def write(self, path: Path, arch: str) -> None:
        """Replaces the file in one step, so that no reader sees half of it."""
        entries = [
            _Entry.model_validate(
                {**key._asdict(), "cache": key.cache.byte_format, **choice}
            ).model_dump(exclude_none=True)
            for key, choice in self.entries.items()
        ]
        text = json.dumps({"version": VERSION, "arch": arch, "entries": entries}, indent=2)
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        try:
            draft.write_text(text + "\n")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _parse(entry: _Entry) -> tuple[Key, dict[str, Any]]:
    check_choice("operation", entry.operation, TUNED)
    family, operation = TUNED[entry.operation]
    choice = entry.model_dump(include={"split_kv", "schedule"}, exclude_unset=True)
    if len(choice) != 1:
        raise InvalidArgument("the entry must have either split_kv or schedule")
    if "split_kv" in choice:
        check_int("split_kv", entry.split_kv, 1, MAX_SPLIT_KV)
    else:
        check_choice("schedule", entry.schedule, operation.schedules)
    heads, rows, longest = (
        check_int(name, getattr(entry, name), 1, 2**31) for name in ("heads", "rows", "longest")
    )
    with at("cache"):
        spec = family.spec(**dict(validate(table_of(family.spec), entry.cache)))
    return Key(entry.operation, spec, heads, bucket(rows), bucket(longest), entry.backend), choice
