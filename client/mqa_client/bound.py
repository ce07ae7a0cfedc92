"""A bound call, which is sent as a header and its tensors' bytes.

This runs for every layer, where each Python call counts.
"""

import struct
from time import perf_counter
from typing import Any

import numpy as np

from mqa_client.calling import Offer
from mqa_client.results import Timings
from mqa_client.wire import bound as wire
from mqa_client.wire.tensors import Array, numpy_dtype

_new = object.__new__
"""A frozen dataclass's own constructor takes several times as long."""
_read_reply = wire.REPLY.unpack_from


class Bound:
    """A call that the server has checked and planned, for one step and on one link."""

    def __init__(self, offer: Offer, result: Any) -> None:
        assert offer.binding is not None
        self.link, self.number, binding = offer.link, offer.number, offer.binding
        self.is_write = binding.is_write
        self.memory: memoryview = offer.link.bound_memory
        self.end = binding.request_end
        self._prefix = wire.prefix(wire.REQUEST_AT, self.end)
        self._scalars = binding.scalars[:]
        self._header = f"<{wire.PREFIX.size}s{wire.REQUEST.format[1:]}{len(self._scalars)}d"
        self._kind, self._fields = type(result), dict(vars(result))
        self._inputs: list[tuple[str, Array]] = [
            (place.name, np.ndarray(*offer.types[place.name], self.memory, place.offset))
            for place in binding.tensors
        ]
        self._results: list[tuple[str, Array]] = []
        for place in binding.results:
            like = self._fields.pop(place.name)
            where = self.memory, place.offset, place.strides[:]
            self._results.append((place.name, np.ndarray(like.shape, numpy_dtype(like), *where)))

    @property
    def is_held(self) -> bool:
        """Whether it still has its number."""
        return self.link.bindings[self.number] is self

    def advanced(self, split_kv: int) -> "Bound":
        """Its like for a later step. As another object, the earlier step can never send it."""
        later = _new(type(self))
        vars(later).update(vars(self), _fields=self._fields | {"split_kv": split_kv})
        return later

    def write(self, arguments: dict[str, Any], fence: int, timeout: float | None) -> None:
        for name, view in self._inputs:
            view[...] = arguments[name]
        scalars = map(arguments.get, self._scalars) if self._scalars else ()
        struct.pack_into(
            self._header, self.memory, wire.REQUEST_AT,
            self._prefix, self.number, arguments["layer"], fence, timeout or 0, *scalars,
        )  # fmt: skip
        self._written = perf_counter()

    def read(self, arguments: dict[str, Any]) -> Any:
        """The result, from the reply in the link's memory."""
        validate, queue, kernel, nan_count = _read_reply(self.memory, wire.REPLY_HEADER_AT)
        if not kernel:  # The GPU has answered before the server knew how long it took.
            kernel = max(perf_counter() - self._written - validate - queue, 0.0)
        timings, result = _new(Timings), _new(self._kind)
        timings.__dict__.update(
            validate=validate, queue=queue, copy_in=0.0, kernel=kernel, copy_out=0.0
        )
        fields = result.__dict__
        fields |= self._fields
        fields["timings"] = timings
        if "nan_count" in fields:
            fields["nan_count"] = nan_count
        for name, view in self._results:
            fields[name] = view.copy()
        return result

    def take_back(self, arguments: dict[str, Any]) -> None:
        """Puts in the tensors that were written, as the caller may have reused its own."""
        for name, view in self._inputs:
            arguments[name] = view.copy()
