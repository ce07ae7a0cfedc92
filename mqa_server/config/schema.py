"""Validates users' files with pydantic. Errors name the key, its value and what is allowed."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields
from typing import Any, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from mqa_kernels import InvalidArgument
from mqa_kernels.checks import case_hint

M = TypeVar("M", bound=BaseModel)

_WANTED = {
    "int_type": "an integer",
    "bool_type": "true or false",
    "string_type": "a string",
    "list_type": "a list",
    "dict_type": "an object of keys and values",
    "model_type": "an object of keys and values",
}


class Table(BaseModel):
    """Unknown keys are refused, and no value is converted: 64.0 and "64" are no integers."""

    model_config = ConfigDict(strict=True, extra="forbid")


def read_document(read: Callable[[], Any], language: str, version: int) -> Any:
    """`read` parses the file. Its version is checked first, as another may have other keys."""
    try:
        document = read()
    except OSError as error:
        raise InvalidArgument(f"cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"is not {language}: {error}") from None
    if isinstance(document, dict):
        found = document.get("version")
        if type(found) is not int or found != version:
            shown = "missing" if found is None else repr(found)
            hint = case_hint("version", document)
            raise InvalidArgument(f"version is {shown}; it must be {version}{hint}")
    return document


def table_of(kind: Any, base: type[Table] = Table) -> type[Table]:
    """A pydantic model with the keys of `base` and the fields of the dataclass `kind`."""
    types = get_type_hints(kind)
    keys: Any = {
        field.name: (types[field.name], ... if field.default is MISSING else field.default)
        for field in fields(kind)
    }
    return create_model(kind.__name__, __base__=base, **keys)


def validate(table: type[M], given: object) -> M:
    try:
        return table.model_validate(given)
    except ValidationError as invalid:
        # A misspelt key gives two errors, unknown and missing. The unknown key says more.
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise InvalidArgument(_describe(error, table)) from None


def _describe(error: Mapping[str, Any], table: type[BaseModel]) -> str:
    key, *path = error["loc"] or ["the value"]
    indices = [part for part in path if isinstance(part, int)]  # The rest name a union's members.
    name, value = key + "".join(f"[{index}]" for index in indices), error["input"]
    match error["type"]:
        case "missing":
            return f"{name} is missing"
        case "extra_forbidden":
            name, value = "a key", key
            wanted = f"one of {', '.join(map(repr, table.model_fields))}"
        case "literal_error":
            wanted = f"one of {error['ctx']['expected']}"
        case other:
            field = table.model_fields.get(name)
            wanted = (field and field.description) or _WANTED.get(other, error["msg"])
    quoted = wanted.split("'")
    return f"{name} is {value!r}; it must be {wanted}{case_hint(value, quoted)}"
