"""Runs small calls as captured graphs, which launch all their kernels and small copies at once.

A graph's addresses and launch sizes are fixed, yet one serves every layer and many steps. The plan
is padded to a bucket and travels with the inputs. The cache is the whole pool, and a layer is
reached by adding its first block to the plan's block ids. The queries and the first result,
which are most of the bytes, are copied outside the graph, so that they can lie in any lane.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from mqa_client.wire.tensors import Array
from mqa_kernels import AttentionPlan, LogitsPlan, buckets
from mqa_kernels.graphs import capturing
from mqa_server.operations.prepared import Prepared
from mqa_server.registry import Cache
from mqa_server.staging import (
    STAGING_BYTES,
    Bytes,
    PinnedLane,
    Staging,
    bytes_of,
    host_view_like,
    offsets,
    view_like,
)
from mqa_server.worker import Stopwatch

MAX_GRAPHS = 64
MAX_SCRATCH_BYTES = 64 << 20
"""Graphs share their working memory, and keep it."""
CHECKED_REPLAYS = 2
"""A graph's first replays are compared with plain launches. The second has new inputs."""

_CALLS_AFTER_NO_MEMORY = 1000


class Replayable:
    """A prepared call's padded plan, as the bytes that go to the device."""

    def __init__(self, call: Prepared, cache: Cache) -> None:
        self.plan = buckets.padded(call.plan)
        self.key: Hashable = (call.options, call.plan.backend, buckets.signature(self.plan))
        # Each array, with what one layer adds to it.
        arrays: list[tuple[Array, Array | int]] = [
            (array, 0 if number else cache.num_blocks)
            for part in buckets.parts(self.plan)
            for number, array in enumerate(part.arrays)
        ]
        if call.slots is not None:
            arrays.append((call.slots.host, (call.slots.host >= 0) * cache.num_slots))
        plan_likes = [torch.empty(a.shape, dtype=torch.int32, device="meta") for a, _ in arrays]
        self.likes = [*plan_likes, *[*call.tensors.values()][::-1]]  # The queries come last.
        *self.starts, self.size = offsets(like.nbytes for like in self.likes)
        self.tensor_starts = self.starts[len(arrays) :]
        self.words, self.layer_step = np.zeros((2, self.tensor_starts[0] // 4), np.int32)
        for start, (array, step) in zip(self.starts, arrays, strict=False):
            self.words[start // 4 :][: array.size] = array.ravel()
            self.layer_step[start // 4 :][: array.size] = step

    @classmethod
    def of(cls, call: Prepared, cache: Cache) -> "Replayable | None":
        inputs = sum(like.nbytes for like in call.tensors.values())
        if (
            call.plan.backend == "torch"
            or not cache.pool.is_cuda
            or not cache.pool.is_contiguous()
            or cache.layers * cache.num_slots >= 2**31
            or not 0 < max(inputs, call.reply_bytes) <= STAGING_BYTES // 2
            or call.scratch_bytes > MAX_SCRATCH_BYTES
            # A graph cannot pause, and even a few rows take long over a long context.
            or (isinstance(call.plan, AttentionPlan) and any(call.plan.cuts))
        ):
            return None
        replayable = cls(call, cache)
        return replayable if replayable.size <= STAGING_BYTES else None


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    queries: torch.Tensor
    first_result: torch.Tensor
    """Like `queries`, bytes on the device."""
    results: dict[str, Array]
    """Their places in pinned memory."""


@dataclass
class _Shape:
    calls_before_capture: int = 1
    captured: _Captured | None = None
    replays: int = 0


class Graphs:
    """Only the call that has the device may use this."""

    def __init__(self, staging: Staging) -> None:
        self._in = staging
        self._out = Staging(staging.device)
        self._inputs = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=staging.device)
        self._stream = torch.cuda.Stream(staging.device)
        self._shape = lru_cache(MAX_GRAPHS)(lambda _: _Shape())
        self._latest: torch.cuda.CUDAGraph | None = None

    def is_on_trial(self, replayable: Replayable) -> bool:
        """Whether the next call of this shape is a replay that must be checked."""
        shape = self._shape(replayable.key)
        return not shape.calls_before_capture and shape.replays < CHECKED_REPLAYS

    def run(
        self,
        call: Prepared,
        replayable: Replayable,
        cache: Cache,
        layer: int,
        payloads: Sequence[Bytes],
        stopwatch: Stopwatch,
        lane: PinnedLane | None,
    ) -> dict[str, Array] | None:
        """Returns None when a shape is first seen: it may have to compile, or never come again."""
        shape = self._shape(replayable.key)
        if shape.calls_before_capture:
            shape.calls_before_capture -= 1
            return None
        try:
            shape.captured = shape.captured or self._capture(call, replayable, cache)
        except torch.OutOfMemoryError:  # A capture cannot use the memory that other calls reuse.
            shape.calls_before_capture = _CALLS_AFTER_NO_MEMORY
            return None
        shape.replays += 1
        graph, queries, first_result, places = shape.captured

        staged = self._in.array
        words = staged[: replayable.words.nbytes].view(np.int32)
        np.multiply(replayable.layer_step, layer, out=words)
        words += replayable.words
        source = lane.find(payloads[0]) if lane else None
        to_stage = payloads if source is None else payloads[1:]
        for start, payload in zip(replayable.tensor_starts, reversed(to_stage), strict=False):
            staged.data[start : start + len(payload)] = payload
        if source is None:
            source = self._in.pinned[replayable.starts[-1] :][: len(payloads[0])]
        stopwatch.lap("copy_in")

        size = first_result.nbytes
        target = lane if lane and size <= len(lane.array) else self._out
        queries.copy_(source, non_blocking=True)
        graph.replay()
        target.pinned[:size].copy_(first_result, non_blocking=True)
        self._in.wait()
        stopwatch.lap("kernel")

        (name, first), *others = places.items()
        # A lane's first result is now where its reply will point. The rest must outlast the turn.
        first = np.ndarray(first.shape, first.dtype, lane.array) if target is lane else first.copy()
        results = {name: first} | {name: array.copy() for name, array in others}
        if "slots" in results:
            results["slots"] -= (results["slots"] >= 0) * np.int32(layer * cache.num_slots)
        if isinstance(call.plan, LogitsPlan):
            results["logits"] = results["logits"][:, : call.plan.width]
        return results

    def _capture(self, call: Prepared, replayable: Replayable, cache: Cache) -> _Captured:
        places = zip(replayable.starts, replayable.likes, strict=True)
        views = iter([view_like(self._inputs, start, like) for start, like in places])
        plan = buckets.reading(replayable.plan, views)
        slots = None if call.slots is None else call.slots.reading([next(views)])
        tensors = dict(zip([*call.tensors][::-1], views, strict=True))
        whole_pool = cache.spec.wrap(cache.pool.flatten(0, 1))

        with capturing(self._stream, self._latest.pool() if self._latest else None) as captured:
            small = replayable.starts[-1]
            self._inputs[:small].copy_(self._in.pinned[:small], non_blocking=True)
            results = call.run(whole_pool, plan, slots, tensors, lambda: None)
            first, *others = map(bytes_of, results.values())
            starts = offsets(result.nbytes for result in results.values())
            for start, other in zip(starts[1:], others, strict=False):
                self._out.pinned[start:][: len(other)].copy_(other, non_blocking=True)
        self._latest = captured
        fetched = {
            name: host_view_like(self._out.array, start, result)
            for start, (name, result) in zip(starts, results.items(), strict=False)
        }
        return _Captured(captured, bytes_of(tensors["q"]), first, fetched)
