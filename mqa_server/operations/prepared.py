"""A kernel call that is checked and planned, and lacks only its layer and its tensors' bytes."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import torch
from google.protobuf.message import Message

from mqa_client.wire import service_pb2 as pb
from mqa_kernels import IndexCache, KVCache, Slots
from mqa_kernels.buckets import Plan
from mqa_server.trust import Question

T = TypeVar("T")
Tensors: TypeAlias = Mapping[str, torch.Tensor]

Run: TypeAlias = Callable[
    [Any, Any, Slots | None, Tensors, Callable[[], None]], dict[str, torch.Tensor]
]
"""Takes the cache, plan, slots, tensors and a function to call between pieces of long work.
Returns tensors by the name of their field in the reply."""

_REMEMBERED = 16


@dataclass(frozen=True)
class Step:
    """What the layers of a step share, and what has been worked out from it."""

    batch: pb.Batch
    slots: pb.Tensor | None
    _known: dict[str, dict[Hashable, Any]] = field(default_factory=dict)

    def remember(self, kind: str, key: Hashable, work_out: Callable[[], T]) -> T:
        """Each kind is bounded apart, so that many different calls do not push out their plan."""
        known = self._known.setdefault(kind, {})
        if (value := known.get(key)) is None:
            if len(known) >= _REMEMBERED:
                known.clear()
            value = known[key] = work_out()
        return value


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """It holds no part of a resident cache, which must be freed when it is deleted."""

    options: bytes
    """The request, less the step, the layer and the tensors' bytes."""
    inline_cache: IndexCache | KVCache | None
    tensors: Tensors
    """Their dtypes and shapes, on the meta device."""
    plan: Plan
    slots: Slots | None
    run: Run
    reply: Message
    reply_bytes: int
    scratch_bytes: int = 0
    description: str
    """Names the kernels, for the crash record."""
    unread_slots: int = 0
    """How many of the appended tokens no row reads."""
    unsettled: tuple[Question, ...]
    """While there is any, the call must not run."""
