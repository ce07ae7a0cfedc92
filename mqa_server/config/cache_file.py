"""The TOML file that declares caches. Each family has a list of tables, `<kind>_caches`."""

import tomllib
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field, create_model

from mqa_client.wire import service_pb2 as pb
from mqa_kernels import InvalidArgument
from mqa_server.caches.spec import Spec
from mqa_server.config.schema import Table, read_document, table_of, validate
from mqa_server.errors import at
from mqa_server.operations.families import FAMILIES
from mqa_server.operations.family import CallShape
from mqa_server.operations.lifecycle import NewCache

VERSION = 1

_LISTS: dict[str, Any] = {
    f"{kind}_caches": (list[Any], Field([], description=f"[[{kind}_caches]] tables"))
    for kind in FAMILIES
}
_File = create_model("File", __base__=Table, version=(int, ...), **_LISTS)


class _Cache(Table):
    name: str
    layers: int
    num_blocks: int
    warm: list[Any] = Field(default_factory=list)
    idle_seconds: float | None = Field(None, description="a number")


_DESCALES: dict[str, Any] = dict.fromkeys(
    pb.Descales.DESCRIPTOR.fields_by_name,
    (float | list[float] | None, Field(None, description="a number, or a list of them")),
)
_ScaledCache = create_model("Cache", __base__=_Cache, **_DESCALES)


def declared_caches(path: Path) -> list[NewCache]:
    """The file's caches, family by family. Only the server's limits are left to check."""
    caches, places = [], dict[str, str]()
    with at(str(path)):
        document = validate(_File, read_document(partial(_read, path), "TOML in UTF-8", VERSION))
        for key, family in zip(_LISTS, FAMILIES.values(), strict=True):
            for number, table in enumerate(getattr(document, key)):
                with at(place := f"{key}[{number}]"):
                    caches.append(cache := _cache(table, family.spec))
                    if (first := places.setdefault(cache.name, place)) != place:
                        raise InvalidArgument(f"name is {cache.name!r}, which {first} has too")
    return caches


def _read(path: Path) -> Any:
    return tomllib.loads(path.read_text(encoding="utf-8-sig"))


def _cache(given: object, kind: type[Spec]) -> NewCache:
    table: Any = validate(table_of(kind, _ScaledCache), given)
    spec, shapes = kind(**{field.name: getattr(table, field.name) for field in fields(kind)}), []
    for number, shape in enumerate(table.warm):
        with at(f"warm[{number}]"):
            shapes.append(CallShape(**dict(validate(table_of(CallShape), shape))))
    descales = {name: x for name in _DESCALES if (x := getattr(table, name)) is not None}
    return NewCache(
        name=table.name,
        spec=spec,
        layers=table.layers,
        num_blocks=table.num_blocks,
        given_descales={n: x if isinstance(x, list) else [x] for n, x in descales.items()},
        idle_seconds=table.idle_seconds,
        warm=shapes,
    )
