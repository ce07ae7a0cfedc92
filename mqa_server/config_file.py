"""The TOML file that declares caches. Its keys are the fields of the messages that it fills."""

import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import torch
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
from google.protobuf.message import Message

from mqa_client.wire import WireError
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.enums import encode_enum
from mqa_kernels import Device, InvalidArgument
from mqa_kernels.checks import check_choice
from mqa_server.registry import Registry
from mqa_server.specs import parse_spec
from mqa_server.warmup import check_shapes

VERSION = 1

Table: TypeAlias = dict[str, Any]

_COMMON = ("name", "layers", "num_blocks")
_KV_DTYPES = ("bfloat16", "float16", "fp8_e4m3fn", "fp8_e4m3fnuz")


def declared_caches(path: Path) -> list[pb.CreateCacheRequest]:
    """The file's caches, index caches first. All is checked but whether the server has room."""
    with _at(str(path)):
        document = _read(path)
        version = document.get("version")
        if type(version) is not int or version != VERSION:
            found = "missing" if version is None else repr(version)
            raise InvalidArgument(f"version is {found}; the file must begin: version = {VERSION}")
        _check_keys(document, ("version", "index_caches", "kv_caches"))

        requests, places = [], dict[str, str]()
        for kind, parse in (("index_caches", _index_cache), ("kv_caches", _kv_cache)):
            for number, table in enumerate(_tables(document, kind, f"[[{kind}]] tables")):
                place = f"{kind}[{number}]"
                with _at(place):
                    request = parse(table)
                    if (first := places.setdefault(request.name, place)) != place:
                        raise InvalidArgument(f"name is {request.name!r}, which {first} has too")
                requests.append(request)
        return requests


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except (InvalidArgument, WireError) as error:
        raise InvalidArgument(f"{place}: {error}") from error


def _read(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InvalidArgument(f"cannot be read: {error.strerror}") from error
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InvalidArgument(f"is not TOML in UTF-8: {error}") from error


def _index_cache(table: Table) -> pb.CreateCacheRequest:
    spec = pb.CacheSpec(index=pb.IndexCacheSpec(head_dim=128))
    return _cache(table, spec, spec.index, required=_COMMON)


def _kv_cache(table: Table) -> pb.CreateCacheRequest:
    check_choice("dtype", table.get("dtype", "bfloat16"), _KV_DTYPES)
    spec = pb.CacheSpec(kv=pb.KvCacheSpec())
    return _cache(table, spec, spec.kv, required=(*_COMMON, "kv_heads", "head_dim"))


def _cache(
    table: Table, spec: pb.CacheSpec, kind: Message, required: Sequence[str]
) -> pb.CreateCacheRequest:
    """`kind` is the part of `spec` that takes the table's other keys."""
    _check_keys(table, (*_COMMON, *_fields(kind), "warm"), required)
    _fill(kind, table, _fields(kind))
    request = pb.CreateCacheRequest(spec=spec)
    _fill(request, table, _COMMON)
    for number, entry in enumerate(_tables(table, "warm", "a list such as [{heads = 64}]")):
        with _at(f"warm[{number}]"):
            shape = request.warm.add()
            _check_keys(entry, _fields(shape), required=["heads"])
            _fill(shape, entry, _fields(shape))

    parsed = parse_spec(request.spec)
    boundless = Registry(Device.of(torch.device("cpu")), max_bytes=2**63, max_caches=1)
    boundless.check_room(request.name, parsed, request.layers, request.num_blocks)
    check_shapes(parsed, request.warm)
    return request


def _tables(table: Table, key: str, wanted: str) -> list[Table]:
    found = table.get(key, [])
    if not isinstance(found, list) or not all(isinstance(entry, dict) for entry in found):
        raise InvalidArgument(f"{key} is {found!r}; it must be {wanted}")
    return found


def _check_keys(table: Table, known: Sequence[str], required: Sequence[str] = ()) -> None:
    for key in table:
        check_choice("a key", key, known)
    for key in required:
        if key not in table:
            raise InvalidArgument(f"{key} is missing")


def _fields(message: Message) -> list[str]:
    return [field.name for field in message.DESCRIPTOR.fields]


def _fill(message: Message, table: Table, keys: Sequence[str]) -> None:
    for key in filter(table.__contains__, keys):
        field, value = message.DESCRIPTOR.fields_by_name[key], table[key]
        if field.enum_type is not None:
            enum: EnumTypeWrapper = getattr(pb, field.enum_type.name)
            value = encode_enum(key, enum, value)
        else:
            kind = type(getattr(message, key))
            if type(value) is not kind:
                wanted = {int: "an integer", bool: "true or false", str: "a string"}[kind]
                raise InvalidArgument(f"{key} is {value!r}; it must be {wanted}")
            if kind is int and not -(2**31) <= value < 2**31:
                raise InvalidArgument(f"{key} is {value}; it must fit in 32 bits")
        setattr(message, key, value)
