"""A step's kernel calls. The first of each shape goes the general way, and binds later ones."""

from collections.abc import Callable, Coroutine, Hashable
from functools import wraps
from math import inf
from time import monotonic
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from mqa_client.bound import Bound
from mqa_client.calling import Call, Offer, awaitable, blocking
from mqa_client.converting import ConvertingBound
from mqa_client.errors import MqaError, Unavailable
from mqa_client.handles import Resident, Step
from mqa_client.messages import as_float
from mqa_client.outputs import facts_of_out
from mqa_client.transport.base import Flight
from mqa_client.transport.forks import LOCK
from mqa_client.wire import WireError
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.steps import layer_tensor_owners, other_caches
from mqa_client.wire.tensors import as_array, is_torch

P = ParamSpec("P")
T = TypeVar("T")

_CALLS = pb.RunStepsRequest.DESCRIPTOR.oneofs_by_name["call"].fields
_REQUESTS = [field.message_type for field in _CALLS if field.message_type]
_TENSORS = frozenset(name for request in _REQUESTS for name in layer_tensor_owners(request))
_SCALARS = frozenset(
    f.name for request in _REQUESTS for f in request.fields if f.type == f.TYPE_FLOAT
)
_OTHER_LAYERS = frozenset(
    f"{name}_layer" for request in _REQUESTS for name in other_caches(request)
)
_PLAIN = frozenset({int, bool, str, float})
_ROUNDS_TO_ZERO = 2.0**-150
"""In float32."""


def shape_of(call: Any, arguments: dict[str, Any]) -> Hashable:
    """Equal for calls that differ only in their layer and data. None if it cannot be bound.

    It converts the arguments in place, to what a bound call can write.
    """
    facts = [call]
    for name, value in arguments.items():
        kind = type(value)
        if name in _TENSORS:
            if kind is np.ndarray:
                facts += name, value.dtype, value.shape
            elif is_torch(value):
                facts += name, value.dtype, value.shape, value.device
            elif value is not None:
                try:
                    arguments[name] = array = as_array(name, value)
                except WireError:
                    return None
                facts += name, array.dtype, array.shape
        elif value is None:
            facts.append(name)
        elif name in _SCALARS:
            if kind is not float:
                if (value := as_float(value)) is None:
                    return None
                arguments[name] = value
            # A softcap of 0 is none, which is another kernel.
            facts += name, abs(value) > _ROUNDS_TO_ZERO or value.hex()
        else:
            if kind not in _PLAIN:
                if name == "out":
                    facts += name, facts_of_out(value)
                    continue
                if isinstance(value, Resident):
                    facts += name, value.info.epoch
                    continue
                if isinstance(value, np.generic):
                    arguments[name] = value = value.item()
                    kind = type(value)
            if name == "layer" or name == "timeout":
                continue
            if kind not in _PLAIN:
                return None
            is_data = name in _OTHER_LAYERS and kind is int and 0 <= value < 2**31
            facts += name, kind, None if is_data else value
    return tuple(facts)


def checked_shape(call: Any, step: Step, arguments: dict[str, Any]) -> Hashable:
    """The call's shape, with its `timeout` filled in. The general way reports any bad argument."""
    connection, shape = step._connection, shape_of(call, arguments)
    layer, timeout = arguments.get("layer"), arguments.get("timeout")
    if timeout is None:
        timeout = connection.timeout
    if (
        connection.step is None
        or not (type(layer) is int and 0 <= layer < step._cache.info.layers)
        or not (timeout is None or (type(timeout) in (float, int) and timeout > 0))
    ):
        return None
    arguments["timeout"] = inf if timeout is None or timeout > 1e8 else timeout
    return shape


def _limit(arguments: dict[str, Any]) -> float | None:
    return None if arguments["timeout"] == inf else arguments["timeout"]


def _of_ended_steps(step: Step, shape: Hashable) -> list[Bound]:
    return [x for x, its, owner in step._cache._bound if owner.step is None and its == shape]


def take_over(step: Step, shape: Hashable, arguments: dict[str, Any]) -> Flight | None:
    """Starts the call with the binding of a step that has ended, which needs only a new plan."""
    connection, started = step._connection, monotonic()
    if not (earlier := _of_ended_steps(step, shape)) or (batch := connection.step) is None:
        return None
    bound = connection.transport.advance(earlier, batch, _limit(arguments))
    return _resume(step, shape, arguments, bound, started)


async def _take_over_async(step: Step, shape: Hashable, arguments: dict[str, Any]) -> Flight | None:
    connection, started = step._connection, monotonic()
    if not (earlier := _of_ended_steps(step, shape)) or (batch := connection.step) is None:
        return None
    bound = await connection.transport.advance(earlier, batch, _limit(arguments))
    return _resume(step, shape, arguments, bound, started)


def _resume(
    step: Step, shape: Hashable, arguments: dict[str, Any], bound: Bound | None, started: float
) -> Flight | None:
    arguments["timeout"] = max(arguments["timeout"] - (monotonic() - started), 0.0)
    if bound is not None:
        with LOCK:
            _keep(step, shape, bound)
    if bound is None or not arguments["timeout"]:
        return None
    flight: Flight | None = step._connection.transport.start([bound], arguments)
    return flight


def _keep(step: Step, shape: Hashable, bound: Bound) -> None:
    # The newest comes first: the others were busy, perhaps with another step.
    step._bound[shape] = [bound, *(x for x in step._bound.get(shape, ()) if x.is_held)]
    held = (entry for entry in step._cache._bound if entry[0].is_held)
    step._cache._bound = [*held, (bound, shape, step._connection)]


def finish(flight: Flight, transport: Any) -> Any:
    """The result, or None if the call must go the general way."""
    try:
        if (result := transport.finish(flight)) is not None:
            return result
    except MqaError as error:
        _raise_unless_retried(error, flight, transport)
    _keep_deadline(flight)
    return None


async def _finish_async(flight: Flight, transport: Any) -> Any:
    try:
        if (result := await transport.finish(flight)) is not None:
            return result
    except MqaError as error:
        _raise_unless_retried(error, flight, transport)
    _keep_deadline(flight)
    return None


def _raise_unless_retried(error: MqaError, flight: Flight, transport: Any) -> None:
    """The general way repeats a call that changes nothing, on a new link."""
    if flight.bound.is_write or not transport.retries or not isinstance(error, Unavailable):
        raise error


def _keep_deadline(flight: Flight) -> None:
    if flight.deadline is not None:
        flight.arguments["timeout"] = max(flight.deadline - monotonic(), 0.0)


def accept(
    step: Step, shape: Hashable, offer: Offer | None, arguments: dict[str, Any], result: T
) -> T:
    """Keeps the binding that came with a result."""
    if offer is not None and offer.binding is not None:
        is_plain = (
            step._connection.tensors == "numpy"
            and arguments.get("out") is None
            and all(type(arguments[name]) is np.ndarray for name in offer.types)
        )
        bound = Bound(offer, result) if is_plain else ConvertingBound(offer, result, arguments)
        with LOCK:
            # The link has been idle, so another thread may have given the number to a new offer.
            if offer.link.bindings[offer.number] is offer:
                offer.link.bindings[offer.number] = bound
                _keep(step, shape, bound)
    return result


def flat_form(call: Any) -> tuple[Any, Any]:
    """The call that takes plain keywords, and what makes those, or None. See `flattening`."""
    return getattr(call, "flat", call), getattr(call, "flatten", None)


def blocking_in_step(
    call: Callable[Concatenate[Any, P], Call[T]],
) -> Callable[Concatenate[Any, P], T]:
    flat, flatten = flat_form(call)
    general: Any = blocking(flat)

    @wraps(call)
    def method(step: Step, /, *args: Any, **arguments: Any) -> Any:
        if flatten is not None:
            args, arguments = (), flatten(step, *args, **arguments)
        shape = None if args else checked_shape(call, step, arguments)
        transport = step._connection.transport
        flight = transport.start(step._bound.get(shape, ()), arguments)
        flight = flight or take_over(step, shape, arguments)
        if flight and (result := finish(flight, transport)):
            return result
        offer = None if shape is None else Offer()
        result = general(step._offering(offer), *args, **arguments)
        return accept(step, shape, offer, arguments, result)

    method.kernel_call = call  # type: ignore[attr-defined]  # For `submit`.
    return method


def awaitable_in_step(
    call: Callable[Concatenate[Any, P], Call[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    flat, flatten = flat_form(call)
    general: Any = awaitable(flat)

    @wraps(call)
    async def method(step: Step, /, *args: Any, **arguments: Any) -> Any:
        if flatten is not None:
            args, arguments = (), flatten(step, *args, **arguments)
        shape = None if args else checked_shape(call, step, arguments)
        transport = step._connection.transport
        flight = transport.start(step._bound.get(shape, ()), arguments)
        flight = flight or await _take_over_async(step, shape, arguments)
        if flight and (result := await _finish_async(flight, transport)):
            return result
        offer = None if shape is None else Offer()
        result = await general(step._offering(offer), *args, **arguments)
        return accept(step, shape, offer, arguments, result)

    return method
