"""What the engine runs, and for whom."""

import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch

from mqa_kernels import Backend, Slots
from mqa_kernels.planning.plan import Plan
from mqa_server.caches.positions import Continuation
from mqa_server.engine.backends import SelfCheck
from mqa_server.engine.selections import SelectionUse
from mqa_server.engine.staging import Bytes, TensorType
from mqa_server.engine.workspace import Layout, Workspace

OWN = "cache"
"""A job's caches go by their fields in the request. This one comes first."""
LAYER_STARTS = "layer_starts"
"""A checked tensor of a job with further caches: int32 `[caches, 4]`, with the first block and
the first slot of the layer of each."""
SELECTION = "selection"
"""The result that a job keeps for its step, or the tensor in which a later one finds it."""
SELECTOR = "selector"
"""The further cache whose layer says which selection a job means to reuse."""

UNCAPTURABLE: frozenset[Backend] = frozenset({"torch"})
"""It reads values on the host, which no graph can."""

MAX_GRAPH_PLAN_BYTES = 8 << 20
MAX_GRAPH_SCRATCH_BYTES = 64 << 20
"""Each graph keeps its plan, and all keep the working memory that they share."""

Results: TypeAlias = dict[str, Any]
"""Arrays, numbers and other values, each under the name of its field in the reply."""


class CacheUse(NamedTuple):
    """How a job reads and writes one of its caches, in one step."""

    plan: Plan[Any] | None = None
    slots: Slots | None = None
    execution: Any = None
    """What the plan will run."""
    unread_tokens: int = 0
    """How many of the appended tokens no row reads."""
    following: Callable[[Any], "CacheUse | None"] | None = None
    """The same for a later step, if that fits the launches. Its caller must hold the device."""
    continuation: Continuation | None = None


class Operands(NamedTuple):
    """A cache on the device, with the plan and the slots that point into it."""

    cache: Any
    plan: Any
    slots: Any


class Inputs(NamedTuple):
    """A job's arguments, on the device."""

    caches: Mapping[str, Operands]
    tensors: Mapping[str, torch.Tensor]
    pause: Callable[[], None] | None
    """To call between the chunks of long work. It lets waiting calls go first."""

    @property
    def own(self) -> Operands:
        return self.caches[OWN]

    def adding(self, tensors: Mapping[str, torch.Tensor]) -> "Inputs":
        return self._replace(tensors={**self.tensors, **tensors})


Run: TypeAlias = Callable[[Inputs], dict[str, torch.Tensor] | None]


@dataclass(frozen=True, kw_only=True, eq=False)
class Job:
    """A call that is checked and planned, and lacks only its layers and its tensors' bytes.

    A kernel's job serves every layer of a step. It must not refer to a resident cache's memory,
    which has to be freed when the cache is deleted.
    """

    description: str
    """Names the work in the crash record and the log."""
    run: Run
    tensors: Mapping[str, TensorType] = field(default_factory=dict)
    """What `run` finds in `Inputs.tensors`."""
    layer_data: Callable[[Any], Mapping[str, Bytes]] = lambda call: {}
    """Checks the values in a call that can differ by layer. Returns the bytes of those tensors."""
    checked: frozenset[str] = frozenset()
    """The names of those tensors."""
    checks_against_step: bool = False
    """Whether what `layer_data` accepts depends on the call's step."""
    unsigned_scales: tuple[str, ...] = ()
    """The tensors that hold a scale for each new token, which must not be negative or infinite."""
    results: Mapping[str, TensorType] = field(default_factory=dict)
    """What a kernel's `run` returns under padded plans, besides `nan_counts` and `SELECTION`."""
    finish: Callable[[Results], Results] = lambda results: results
    """Makes the reply's fields of the results, on the host."""
    self_checks: tuple[SelfCheck, ...] = ()
    """Kernels that must pass their self-check before this job runs."""
    part_backends: frozenset[Backend] = frozenset()
    """Those of its kernels that have no plan, such as its writes."""
    inline_cache: Any = None
    uses: Mapping[str, CacheUse] = field(default_factory=lambda: {OWN: CacheUse()})
    selection: SelectionUse | None = None
    transfer_bytes: int = 0
    """How much a write, an import or an export moves. Such a job has at most one result."""
    signature: Hashable = None
    """What decides the launches, besides the plans. Long jobs have none: graphs cannot pause."""

    @property
    def unread_tokens(self) -> int:
        return max(use.unread_tokens for use in self.uses.values())

    def admit(self, layers: Mapping[str, int]) -> None:
        """Checks it against what earlier calls left in its further caches, and notes what it will.

        The caller must hold the device, and launch the job next.
        """
        if self.selection is not None and SELECTOR in layers:
            self.selection.check(layers[SELECTOR])
        checked = [
            (use.continuation, layers[name], use.continuation.checked_firsts(name, layers[name]))
            for name, use in self.uses.items()
            if use.continuation is not None
        ]
        for continuation, layer, firsts in checked:
            continuation.record(layer, firsts)

    def reply(self, results: Results) -> Results:
        execution = self.uses[OWN].execution
        return self.finish(results) | ({} if execution is None else {"execution": execution})

    @cached_property
    def layout(self) -> Layout | None:
        return Layout.of(self.tensors, self.checked, self.results)

    @cached_property
    def graph_key(self) -> Hashable:
        """Equal for jobs that one graph can serve. None for a job that does not suit a graph."""
        plans = [use.plan for use in self.uses.values() if use.plan is not None]
        if (
            self.signature is None
            or self.layout is None
            or self.part_backends & UNCAPTURABLE
            or sum(plan.buffer.nbytes for plan in plans) > MAX_GRAPH_PLAN_BYTES
            or sum(plan.scratch_bytes for plan in plans) > MAX_GRAPH_SCRATCH_BYTES
        ):
            return None
        return self.signature, *(plan.spec.padded() for plan in plans)


class Stopwatch:
    """Times the stages of one call, each from the end of the one before."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._started = self._last = time.perf_counter()

    def lap(self, stage: str) -> None:
        now = time.perf_counter()
        self.seconds[stage] = self.seconds.get(stage, 0.0) + now - self._last
        self._last = now

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started


class Caller(NamedTuple):
    stopwatch: Stopwatch
    check_present: Callable[[], None] = lambda: None
    """Raises if the caller has cancelled, or its deadline has passed."""
    request_bytes: int = 0
    workspace: Workspace | None = None
    """That of its stream or lane."""
