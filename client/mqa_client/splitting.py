"""Which part of a context holds each key, and at which position."""

from numbers import Integral
from typing import Self

import numpy as np

from mqa_client.calling import typed_errors
from mqa_client.errors import InvalidArgument
from mqa_client.wire.tensors import Array, TensorLike, as_array

_POSITIONS = 2**31
"""The number of possible positions, as selected indices are int32."""


class ContextSplit:
    """Divides contexts into parts. A pod stores its part, in order, as a sequence of its own.

    The methods take integers of any shape, and return that shape. If `starts` differ by sequence,
    the first axis runs over the sequences, or over rows with the same number to each. If their
    numbers differ, give each row its own line of `starts`.
    """

    def __init__(self, starts: TensorLike, *, period: int | None = None) -> None:
        """Each part holds the keys from its start up to the next part's, and the last the rest.

        Args:
            starts: `[parts]`, or `[sequences, parts]`. They begin at 0 and never fall.
            period: the pattern begins again after this many keys. By default it never does.
        """
        self._period = _POSITIONS if period is None else _integer("period", period, 1, _POSITIONS)
        self._starts = _integers("starts", starts)
        if self._starts.ndim not in (1, 2) or not self._starts.shape[-1]:
            raise InvalidArgument(
                f"starts has shape {list(self._starts.shape)}; "
                "it must be [parts] or [sequences, parts], with at least one part"
            )
        self._widths = np.diff(self._starts, append=self._period)
        wrong = (self._starts[..., 0] != 0) | (self._widths < 0).any(axis=-1)
        if wrong.any():
            raise InvalidArgument(
                f"starts holds {self._starts[wrong][0].tolist()}; "
                f"they must begin at 0, never fall, and not pass {self._period}"
            )

    @classmethod
    def round_robin(cls, *, parts: int, block_size: int) -> Self:
        """Gives each part `block_size` keys in rotation, beginning with part 0."""
        parts = _integer("parts", parts, 1, _POSITIONS)
        block_size = _integer("block_size", block_size, 1, _POSITIONS // parts)
        return cls(np.arange(parts) * block_size, period=parts * block_size)

    @property
    def parts(self) -> int:
        return int(self._starts.shape[-1])

    def part_lens(self, part: int, context_lens: TensorLike) -> Array:
        """How many of a context's first `context_lens` keys the part holds."""
        lens = _integers("context_lens", context_lens)
        start, width = self._range(part, "context_lens", lens)
        rounds, rest = np.divmod(lens.clip(0), self._period)
        return np.asarray(rounds * width + (rest - start).clip(0, width))

    def to_part(self, part: int, positions: TensorLike) -> Array:
        """Where positions of the context lie in the part: -1 for padding and other parts' keys."""
        positions = _integers("positions", positions)
        start, width = self._range(part, "positions", positions)
        rounds, rest = np.divmod(positions, self._period)
        is_held = (positions >= 0) & (start <= rest) & (rest < start + width)
        return np.where(is_held, rounds * width + rest - start, -1)

    def to_context(self, part: int, positions: TensorLike) -> Array:
        """Where positions of the part lie in the context. Padding stays -1."""
        positions = _integers("positions", positions)
        start, width = self._range(part, "positions", positions)
        rounds, rest = np.divmod(positions, np.maximum(width, 1))
        translated = rounds * self._period + start + rest
        is_beyond = (positions >= 0) & ((width == 0) | (translated >= _POSITIONS))
        if is_beyond.any():
            raise InvalidArgument(
                f"part {part} has no position {positions[is_beyond][0]} under this split"
            )
        return np.where(positions >= 0, translated, -1)

    def _range(self, part: int, field: str, values: Array) -> tuple[Array, Array]:
        """The part's start and width, shaped to broadcast against `values`."""
        part = _integer("part", part, 0, self.parts - 1)
        start, width = self._starts[..., part], self._widths[..., part]
        if self._starts.ndim == 1:
            return start, width
        sequences = len(self._starts)
        rows_each = len(values) // sequences if values.ndim and sequences else 0
        if values.shape[:1] != (rows_each * sequences,):
            raise InvalidArgument(
                f"{field} has shape {list(values.shape)}; "
                f"it must have the same number of rows for each of the {sequences} sequences"
            )
        shape = (len(values),) + (1,) * (values.ndim - 1)
        return start.repeat(rows_each).reshape(shape), width.repeat(rows_each).reshape(shape)


def _integer(field: str, value: object, low: int, high: int) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    raise InvalidArgument(f"{field} is {value!r}; it must be an integer from {low} to {high}")


def _integers(field: str, values: TensorLike) -> Array:
    with typed_errors():
        array = as_array(field, values)
    if array.size and array.dtype.kind not in "iu":
        raise InvalidArgument(f"the dtype of {field} is {array.dtype}; it must be an integer type")
    if array.size and (largest := int(array.max())) >= _POSITIONS:
        raise InvalidArgument(f"{field} holds {largest}; the limit is {_POSITIONS - 1}")
    return array.astype(np.int64)
