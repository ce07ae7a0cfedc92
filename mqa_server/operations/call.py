"""A decoded request, and what an operation gets with it."""

import re
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch

from mqa_kernels import AttentionKernel, Backend, Device, InvalidArgument, Schedule
from mqa_kernels.checks import check_int
from mqa_kernels.planning.schedule import check_split
from mqa_server.caches.descales import Descales
from mqa_server.caches.limits import Limits
from mqa_server.caches.registry import Handle, Registry
from mqa_server.caches.spec import Spec
from mqa_server.engine.backends import Backends
from mqa_server.engine.fences import Fence
from mqa_server.engine.job import Job
from mqa_server.engine.selections import Selections, StepId
from mqa_server.engine.staging import Array, Bytes, TensorType, numpy_dtype

if TYPE_CHECKING:
    from mqa_server.config.tuning import TuningTable

T = TypeVar("T")

_REMEMBERED = 16


@dataclass(frozen=True)
class Resources:
    """The parts of the server that operations use."""

    device: Device
    registry: Registry
    limits: Limits
    selections: Selections
    backends: Backends
    tuning: "TuningTable"
    decode_kernel: AttentionKernel


class Payload(NamedTuple):
    """A tensor as it arrived. Its bytes may lie in a lane, where the client can still write."""

    type: TensorType
    data: Bytes

    def array(self) -> Array:
        return np.frombuffer(self.data, numpy_dtype(self.type.dtype)).reshape(self.type.shape)

    def copy(self) -> torch.Tensor:
        tensor = torch.empty(self.type.shape, dtype=self.type.dtype)
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(self.data, np.uint8)
        return tensor


class InlineCache(NamedTuple):
    spec: Spec
    blocks: Payload


class ContiguousKeys(NamedTuple):
    keys: Payload
    key_scales: Payload


CacheSource: TypeAlias = Handle | InlineCache | ContiguousKeys


@dataclass(frozen=True)
class Execution:
    split_kv: int | None = None
    schedule: Schedule | None = None
    backend: Backend | None = None

    def __post_init__(self) -> None:
        check_split(self.split_kv, self.schedule)


class Executed(NamedTuple):
    """What ran. Unlike an `Execution`, it has a split under the balanced schedule too."""

    split_kv: int
    schedule: Schedule
    backend: Backend


@dataclass(frozen=True)
class Step:
    """What the layers of a step share, and what has been worked out from it."""

    batch: Mapping[str, Array] = field(default_factory=dict)
    slots: Array | None = None
    id: StepId = StepId()  # noqa: RUF009  It is a tuple.
    _known: dict[str, dict[Hashable, Any]] = field(default_factory=dict)

    def recall(self, kind: str, key: Hashable) -> Any:
        return self._known.get(kind, {}).get(key)

    def remember(self, kind: str, key: Hashable, work_out: Callable[[], T]) -> T:
        """Each kind has its own bound, so that many different jobs do not evict their plan."""
        known = self._known.setdefault(kind, {})
        if (value := known.get(key)) is None:
            if len(known) >= _REMEMBERED:
                known.clear()
            value = known[key] = work_out()
        return value


@dataclass(frozen=True)
class Operation:
    """A subclass has the name of its RPC. Its fields are the request's options."""

    is_kernel: ClassVar[bool] = False
    """Whether it can run in a step, with one job for all layers."""

    @classmethod
    def key(cls) -> str:
        """Its name in a step's messages."""
        return re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).lower()

    def prepare(self, call: "Call", server: Resources) -> Job:
        raise NotImplementedError


@dataclass(slots=True)
class Call:
    operation: Operation
    cache: CacheSource
    step: Step
    layer: int | None = None
    execution: Execution = Execution()
    tensors: Mapping[str, Payload] = field(default_factory=dict)
    scalars: Mapping[str, float] = field(default_factory=dict)
    """Scales and the like. They can differ by layer, so they reach the device as data."""
    appends: bool = False
    fence: Fence | None = None
    other_caches: Mapping[str, Handle] = field(default_factory=dict)
    """By their fields. Their layers are among the scalars: that of "index" is "index_layer"."""
    planning: Callable[[str], AbstractContextManager[object]] = nullcontext
    """Holds the device, for work of this description."""

    @property
    def signature(self) -> Hashable:
        """All that its job depends on, besides the step. It is the same for every layer."""
        types = tuple((name, tensor.type) for name, tensor in self.tensors.items())
        caches = self.cache, *self.other_caches.items()
        return self.operation, caches, self.execution, types, tuple(self.scalars), self.appends

    def under(self, descales: Descales) -> "Call":
        """This call, with the scales that its cache remembers for its layer."""
        if not descales:
            return self
        return replace(self, scalars=descales.added_to(self.scalars, self.layer or 0))

    def layer_of(self, name: str, layers: int) -> int:
        """Of one of `other_caches`, which has so many."""
        layer = self.scalars[key := f"{name}_layer"]
        return check_int(key, int(layer) if layer.is_integer() else layer, 0, layers - 1)

    def meta(self, name: str) -> torch.Tensor:
        """A tensor's dtype and shape."""
        return required(name, self.tensors.get(name)).type.meta()


def required(name: str, value: T | None) -> T:
    if value is None:
        raise InvalidArgument(f"{name} is missing")
    return value


def per_head_bytes(call: Call, name: str) -> bytes:
    """A copy is checked and sent, because in a lane the client can still change the original."""
    values = call.tensors[name].array().copy()
    # One bad entry would spoil its head in every row. A sink of -inf is no sink.
    if not (good := np.isfinite(values) | (name == "sinks") & (values < 0)).all():
        head = good.argmin()
        raise InvalidArgument(f"{name}[{head}] is {values[head]}; it must be finite")
    return values.tobytes()


def scalars_type(count: int) -> TensorType:
    """Each scalar fills 16 bytes, because Triton compiles again for any other alignment."""
    return TensorType(torch.float32, (count, 4))


def scalars_bytes(*values: float) -> bytes:
    with np.errstate(over="ignore"):
        return np.array(values, np.float32).repeat(4).tobytes()
