"""The description of a family. Shared code takes one, and never asks which family it has."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

from mqa_kernels import Backend, Schedule
from mqa_kernels.conformance.placement import Placement
from mqa_kernels.conformance.quantized import QuantizedWriteVariant
from mqa_server.caches.spec import Spec
from mqa_server.engine.job import Job
from mqa_server.engine.staging import TensorType
from mqa_server.operations.call import Call, Operation, Resources

FloatName: TypeAlias = Literal["bfloat16", "float16", "float32"]
FP8Name: TypeAlias = Literal["fp8_e4m3fn", "fp8_e4m3fnuz"]


@dataclass(frozen=True, kw_only=True)
class CallShape:
    """What a kernel is compiled for, besides its cache."""

    heads: int
    q_dtype: str = "bfloat16"
    tokens_dtype: str = "bfloat16"
    backend: Backend | None = None
    # Each of the rest is among the `shape_options` of some family.
    weights_dtype: str | None = None
    q_scales: bool = False
    sinks: bool = False
    softcap: bool = False
    alibi: bool = False


@dataclass(frozen=True)
class KernelOperation(Operation):
    is_kernel = True
    answer: ClassVar[str]
    """The main tensor of the reply."""
    tolerance: ClassVar[float] = 0
    """How far a row of the answer may differ between two splits, as a share of its norm."""
    schedules: ClassVar[tuple[Schedule, ...]]
    """Those that need no `split_kv`, the default first."""

    @classmethod
    def tuned_as(cls) -> tuple[str, ...]:
        """The `operation` of each kind of entry that serves it in a tuning table."""
        return (cls.key(),)

    @classmethod
    def to_warm(cls, call: Call) -> Iterable[Call]:
        """Forms of a one-row call that between them launch all of the operation's kernels."""
        return [call]


@dataclass(frozen=True, kw_only=True)
class Family:
    spec: type[Spec]
    operations: tuple[type[KernelOperation], ...]
    prepare_write: Callable[[Call, Any, Placement, int, Resources], Job]
    """Takes the spec, the placement and the number of tokens. The job lacks only its slots."""
    quantized_write: type[QuantizedWriteVariant] | None = None
    """For tokens that arrive in the cache's own format, if it has any quantised ones."""
    shape_options: tuple[str, ...]
    row_types: Callable[[Any, CallShape], dict[str, TensorType]]
    """Checks a shape against a spec. Returns the tensors of a call that has one row."""
    usual_spec: Mapping[str, Any]
    """For `tune` and `bench`: the fields that differ from the spec's defaults, or that lack one."""
