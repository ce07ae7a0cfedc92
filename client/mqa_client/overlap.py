"""Calls that are sent now and collected later.

Such a call is a generator, which yields once its request is on its way and keeps its link until it
is resumed. It needs no thread, which would wait for the GIL while the caller works.
"""

import os
import threading
from collections.abc import Callable, Generator
from functools import wraps
from time import monotonic
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from mqa_client.calling import Offer, in_halves
from mqa_client.errors import MqaError
from mqa_client.handles import Step
from mqa_client.steps import accept, checked_shape, finish, flat_form, take_over

T = TypeVar("T")


class Pending(Generic[T]):
    """A call from `step.submit`. Dropping it cancels the call: its append may or may not happen."""

    def __init__(self, call: Generator[None, None, T], transport: Any) -> None:
        self._call: Generator[None, None, T] | None = call
        self._transport = transport
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._error: Exception | None = None
        try:
            next(call)
        except Exception as error:
            self._call, self._error = None, error

    def result(self) -> T:
        """Waits for the call, up to its timeout. Returns its result or raises its error."""
        if self._call is not None:
            if self._pid != os.getpid():
                raise MqaError("the call was submitted before a fork; its result is the parent's")
            with self._lock:
                if (call := self._call) is not None:
                    self._collect(call)
        if self._error is not None:
            raise self._error
        return self._result

    def _collect(self, call: Generator[None, None, T]) -> None:
        try:
            if self._transport.is_closed:
                raise MqaError("the client is closed")
            while True:
                next(call)
        except StopIteration as done:
            self._result: T = done.value
        except Exception as error:
            self._error = error
        except BaseException:
            self._error = MqaError("the wait for the call was interrupted, which cancelled it")
            raise
        finally:
            self._call = None
            call.close()


class Submitter:
    """A step's kernel calls, with the same arguments. Each returns a `Pending` at once."""

    def __init__(self, step: Step) -> None:
        self._step = step

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Pending[Any]]: ...


class BlockingStep(Step):
    """The base of a family's step. Every `blocking_in_step` method can also be submitted."""

    _submitter: ClassVar[type[Submitter]] = Submitter

    def __init_subclass__(cls) -> None:
        methods = {
            name: _submitting(method.kernel_call)
            for name, method in vars(cls).items()
            if hasattr(method, "kernel_call")
        }
        cls._submitter = type(f"{cls.__name__}Submitter", (cls._submitter,), methods)

    @property
    def submit(self) -> Submitter:
        """`step.submit.select(...)` starts `step.select(...)`, and returns a `Pending`.

        The arguments may be reused at once, except for `out`, which `result` fills.
        """
        return self._submitter(self)


def _submitting(call: Any) -> Callable[..., Pending[Any]]:
    flat, flatten = flat_form(call)

    @wraps(call)
    def method(submitter: Submitter, /, *args: Any, **arguments: Any) -> Pending[Any]:
        step = submitter._step
        if flatten is not None:
            arguments = flatten(step, *args, **arguments)
        elif args:
            raise TypeError(f"{call.__name__}() takes only keyword arguments")
        return Pending(_submitted(call, flat, step, arguments), step._connection.transport)

    return method


def _submitted(
    call: Any, flat: Any, step: Step, arguments: dict[str, Any]
) -> Generator[None, None, Any]:
    # The step may end before the call is collected.
    transport, batch = step._connection.transport, step._connection.step
    shape = checked_shape(call, step, arguments)
    flight = transport.start(step._bound.get(shape, ()), arguments)
    if flight := flight or take_over(step, shape, arguments):
        try:
            yield
        except GeneratorExit:
            transport.abandon(flight)
            raise
        if flight.timeout is not None:
            flight.deadline = monotonic() + flight.timeout
        if result := finish(flight, transport):
            return result
    offer = None if shape is None else Offer()
    source = step._offering(offer, transport.submit, batch)
    result = yield from in_halves(flat(source, **arguments), source._connection)
    return accept(step, shape, offer, arguments, result)
