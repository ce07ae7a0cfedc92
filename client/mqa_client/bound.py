"""A step's kernel calls. After the first of a shape, each is a header and its tensors' bytes.

This runs for every layer, and each Python call on the way costs about a microsecond.
"""

import copy
import struct
from collections.abc import Callable, Coroutine, Hashable
from functools import wraps
from time import perf_counter
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from mqa_client.calling import Call, Offer, awaitable, blocking, typed_errors
from mqa_client.errors import MqaError, Unavailable
from mqa_client.handles import Step
from mqa_client.results import Timings
from mqa_client.wire import bound as wire
from mqa_client.wire.tensors import as_array

P = ParamSpec("P")
T = TypeVar("T")

_PLAIN = frozenset({int, bool, str, type(None)})
_NUMBERS = (int, float)


class Bound:
    """A call that the server has checked and planned, for one step and on one link."""

    def __init__(self, offer: Offer, arguments: dict[str, Any], result: Any) -> None:
        assert offer.binding is not None
        self.link, self.number, binding = offer.link, offer.number, offer.binding
        self.is_write = binding.is_write
        self.memory: memoryview = offer.link.bound_memory
        self.end = binding.request_end
        self._prefix = wire.prefix(wire.REQUEST_AT, self.end)
        self._scalars = [*binding.scalars]
        self._header = struct.Struct(
            f"<{wire.PREFIX.size}s{wire.REQUEST.format[1:]}{len(self._scalars)}d"
        )
        self._inputs = []
        for place in binding.tensors:
            like = as_array(place.name, arguments[place.name])
            view = np.ndarray(like.shape, like.dtype, self.memory, place.offset)
            self._inputs.append((place.name, view))
        self._kind, self._fields = type(result), dict(vars(result))
        self._results = [
            (place.name, like.shape, like.dtype, place.offset, tuple(place.strides))
            for place in binding.results
            for like in [self._fields.pop(place.name)]
        ]
        self.link.bindings[self.number] = self

    def write(self, arguments: dict[str, Any], fence: int, timeout: float | None) -> None:
        for name, view in self._inputs:
            view[...] = arguments[name]
        self._header.pack_into(
            self.memory, wire.REQUEST_AT, self._prefix, self.number, arguments["layer"], fence,
            timeout or 0, *map(arguments.get, self._scalars),
        )  # fmt: skip
        self._written = perf_counter()

    def read(self, memory: Any, origin: int) -> Any:
        """The result, from a reply whose offsets count from `origin`."""
        validate, queue, kernel, nans = wire.REPLY.unpack_from(
            memory, wire.REPLY_HEADER_AT - origin
        )
        if not kernel:  # The GPU has answered before the server knew how long it took.
            kernel = max(perf_counter() - self._written - validate - queue, 0.0)
        # A frozen dataclass's own constructor takes several times as long.
        timings, result = object.__new__(Timings), object.__new__(self._kind)
        vars(timings).update(
            validate=validate, queue=queue, copy_in=0.0, kernel=kernel, copy_out=0.0
        )
        fields = vars(result)
        fields.update(self._fields, timings=timings)
        if "nan_count" in fields:
            fields["nan_count"] = nans
        for name, shape, dtype, offset, strides in self._results:
            fields[name] = np.ndarray(shape, dtype, memory, offset - origin, strides).copy()
        return result


def shape_of(call: Any, step: Step, arguments: dict[str, Any]) -> Hashable:
    """Equal for calls that differ only in their layer and data. None if it cannot be bound."""
    layer, timeout = arguments.get("layer"), arguments.get("timeout", step._connection.timeout)
    if (
        type(layer) is not int
        or not 0 <= layer < step._cache.info.layers
        or not (timeout is None or (type(timeout) in _NUMBERS and timeout > 0))
        or step._connection.step is None
    ):
        return None  # The general way says what is wrong.
    facts = [call]
    for name, value in arguments.items():
        kind = type(value)
        if kind is np.ndarray:
            facts += name, value.dtype, value.shape
        elif name in ("layer", "timeout"):
            continue
        elif kind is float:
            facts += name, not value  # A softcap of 0 is none, which is another kernel.
        elif kind in _PLAIN:
            facts += name, kind, value
        elif isinstance(value, np.generic):
            arguments[name] = value.item()
            return shape_of(call, step, arguments)
        elif hasattr(value, "shape"):
            with typed_errors():
                arguments[name] = array = as_array(name, value)
            facts += name, array.dtype, array.shape
        else:
            return None
    return tuple(facts)


def offering(step: Step, offer: Offer) -> Any:
    """The same step, whose next call asks the server to bind it."""
    asking = copy.copy(step)
    asking._connection = step._connection.with_offer(offer)
    return asking


def accept(
    step: Step, shape: Hashable, offer: Offer, arguments: dict[str, Any], result: Any
) -> None:
    if offer.binding and all(type(arguments.get(n)) in _NUMBERS for n in offer.binding.scalars):
        others = [x for x in step._bound.get(shape, ()) if x.link.bindings[x.number] is x]
        step._bound[shape] = [*others, Bound(offer, arguments, result)]


def timeout_of(step: Step, arguments: dict[str, Any]) -> float | None:
    timeout = arguments.get("timeout") or step._connection.timeout
    return None if timeout is None or timeout > 1e8 else timeout


def blocking_in_step(
    call: Callable[Concatenate[Any, P], Call[T]],
) -> Callable[Concatenate[Any, P], T]:
    general: Any = blocking(call)

    @wraps(call)
    def method(step: Step, /, *args: P.args, **arguments: P.kwargs) -> Any:
        if args or (shape := shape_of(call, step, arguments)) is None:
            return general(step, *args, **arguments)
        transport = step._connection.transport
        if flight := transport.start(
            step._bound.get(shape, ()), arguments, timeout_of(step, arguments)
        ):
            try:
                if (result := transport.finish(flight)) is not None:
                    return result
            except MqaError as error:
                raise_unless_retried(error, transport, flight.bound)
        result = general(offering(step, offer := Offer()), **arguments)
        accept(step, shape, offer, arguments, result)
        return result

    return method


def awaitable_in_step(
    call: Callable[Concatenate[Any, P], Call[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    general: Any = awaitable(call)

    @wraps(call)
    async def method(step: Step, /, *args: P.args, **arguments: P.kwargs) -> Any:
        if args or (shape := shape_of(call, step, arguments)) is None:
            return await general(step, *args, **arguments)
        transport = step._connection.transport
        if flight := transport.start(
            step._bound.get(shape, ()), arguments, timeout_of(step, arguments)
        ):
            try:
                if (result := await transport.finish(flight)) is not None:
                    return result
            except MqaError as error:
                raise_unless_retried(error, transport, flight.bound)
        result = await general(offering(step, offer := Offer()), **arguments)
        accept(step, shape, offer, arguments, result)
        return result

    return method


def raise_unless_retried(error: MqaError, transport: Any, bound: Bound) -> None:
    """The general way repeats a call that changes nothing, on a new link."""
    if bound.is_write or not transport.retries or not isinstance(error, Unavailable):
        raise error
