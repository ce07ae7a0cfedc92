"""Exported blocks, labelled with the kind of cache that they came from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mqa_client.errors import InvalidArgument
from mqa_client.messages import dtype_name
from mqa_client.results import CacheInfo, CacheSpec
from mqa_client.wire.tensors import Array, TensorLike, as_array

_KEEP_LABELS = {np.concatenate, np.stack, np.vstack, np.hstack, np.append, np.delete, np.copy}
"""These return plain arrays for a subclass, though they only move its bytes."""


class Label(NamedTuple):
    spec: CacheSpec
    version: int
    descales: tuple[tuple[str, float], ...] = ()
    """Those that their cache remembers for their layer, each with its name."""

    def __str__(self) -> str:
        scales = "".join(f" with {name} {np.float32(x)!s}" for name, x in self.descales)
        return f"{self.spec} in block format {self.version}{scales}"


class Blocks(np.ndarray[Any, Any]):
    """A uint8 array that knows its format. Slices, copies, pickles and concatenations do too."""

    _labels: tuple[Label, ...]
    """More than one after unlike blocks are concatenated."""

    def __new__(
        cls,
        array: Any,
        spec: CacheSpec,
        block_format_version: int = 1,
        *,
        descales: Mapping[str, float] = {},
    ) -> "Blocks":
        return _labelled(array, (Label(spec, block_format_version, tuple(descales.items())),))

    @property
    def spec(self) -> CacheSpec | None:
        """The kind of cache that the bytes are for, or None if they are of several kinds."""
        return self._labels[0].spec if len(self._labels) == 1 else None

    @property
    def block_format_version(self) -> int | None:
        return self._labels[0].version if len(self._labels) == 1 else None

    @property
    def descales(self) -> dict[str, float]:
        """Those of their layer, if their cache remembers any."""
        return dict(self._labels[0].descales) if len(self._labels) == 1 else {}

    def __array_finalize__(self, source: object) -> None:
        self._labels = getattr(source, "_labels", ())

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """The results of arithmetic and comparisons are not blocks, so they get no label."""
        return array if array.ndim else array[()]

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(function, types, args, kwargs)
        if function in _KEEP_LABELS:
            return _labelled(result, _labels_in(*args, *kwargs.values()))
        return result

    def __reduce__(self) -> Any:
        return _labelled, (np.asarray(self), self._labels)


def label_of(field: str, value: object) -> Label | None:
    """The label of an array or of a list of arrays. Bare bytes have none."""
    labels = _labels_in(value)
    if len(labels) > 1:
        kinds = " and ".join(map(str, labels))
        raise InvalidArgument(f"{field} mixes {kinds}; it must be of one kind")
    return labels[0] if labels else None


def check_kind(
    field: str, found: CacheSpec, wanted: CacheSpec, *, any_layout: bool = False
) -> None:
    """Refuses bytes that would be misread."""
    if _kind(found, any_layout) != _kind(wanted, any_layout):
        raise InvalidArgument(f"{field} holds blocks of {found}; they cannot be read as {wanted}")


def check_label(field: str, value: object, wanted: CacheSpec) -> None:
    if label := label_of(field, value):
        check_kind(field, label.spec, wanted)


def descales_of(descales: Mapping[str, Sequence[float]], layer: int) -> dict[str, float]:
    return {name: values[layer] for name, values in descales.items()}


def check_descales(field: str, found: Mapping[str, float], info: CacheInfo, layer: int) -> None:
    """Refuses blocks that were stored under other scales than the layer's. A missing one is 1."""
    own = descales_of(info.descales, layer)
    for name in {**found, **own}:
        if found.get(name, 1) != own.get(name, 1):
            theirs = f"a {name} of {np.float32(found[name])!s}" if name in found else f"no {name}"
            ours = np.float32(own[name]) if name in own else "none"
            raise InvalidArgument(
                f"{field} has {theirs}; layer {layer} of {info.name!r} was created with {ours!s}"
            )


def checked_ids(field: str, block_ids: TensorLike, info: CacheInfo, *, distinct: bool) -> Array:
    ids, last = as_array(field, block_ids), info.num_blocks - 1
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InvalidArgument(f"{field} is {ids.dtype} {list(ids.shape)}; it must be integers [n]")
    outside = np.flatnonzero((ids < 0) | (ids > last))
    if outside.size:
        at = outside[0]
        raise InvalidArgument(f"{field}[{at}] is {ids[at]}; it must be from 0 to {last}")
    if distinct:
        values, counts = np.unique(ids, return_counts=True)
        if len(values) < len(ids):
            repeated = values[counts.argmax()]
            raise InvalidArgument(f"{field} holds {repeated} more than once; each must be distinct")
    return ids


def check_dtype(blocks: Array, stored: str) -> None:
    """Raw bytes may have any dtype, except a 16- or 8-bit float other than the stored one."""
    name = dtype_name(blocks.dtype)
    if name != stored and (name.startswith("fp8_") or name in ("bfloat16", "float16")):
        raise InvalidArgument(f"the dtype of blocks is {name}; it must be {stored}, or raw bytes")


def in_layout(spec: Any, layout: str | None) -> Any:
    if layout is None:
        return spec
    if "layout" not in vars(spec):
        raise InvalidArgument(f"layout is {layout!r}; blocks of {spec} have only one layout")
    return replace(spec, layout=layout)


def _kind(spec: CacheSpec, any_layout: bool = False) -> tuple[object, ...]:
    """What decides the meaning of a block's bytes. `key_scales` only guides writes."""
    ignored = ("key_scales", "layout") if any_layout else ("key_scales",)
    return tuple(item for item in vars(spec).items() if item[0] not in ignored)


def _labels_in(*values: object) -> tuple[Label, ...]:
    arrays = (
        x for value in values for x in (value if isinstance(value, list | tuple) else [value])
    )
    labels = (label for array in arrays if isinstance(array, Blocks) for label in array._labels)
    return tuple({(_kind(label.spec), *label[1:]): label for label in labels}.values())


def _labelled(array: Any, labels: tuple[Label, ...]) -> Blocks:
    """Pickles refer to this function by name."""
    blocks = np.asarray(array).view(Blocks)
    blocks._labels = labels
    return blocks
