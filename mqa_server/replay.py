"""Runs small calls as captured graphs: one copy in, the kernels, one copy out, in one launch.

A graph's addresses and launch sizes are fixed, yet one serves every layer and many steps. The plan
is padded to a bucket and travels with the inputs. The cache is the whole pool, and a layer is
reached by adding its first block to the plan's block ids.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache

import numpy as np
import torch

from mqa_client.wire.tensors import Array
from mqa_kernels import buckets
from mqa_server.operations.prepared import Prepared
from mqa_server.registry import Cache
from mqa_server.staging import (
    STAGING_BYTES,
    Bytes,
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


class Replayable:
    """A prepared call's padded plan, as the bytes that go to the device."""

    def __init__(self, call: Prepared, cache: Cache) -> None:
        self.plan = buckets.padded(call.plan)
        self.key: Hashable = (call.options, buckets.signature(self.plan))
        # Each array, with what one layer adds to it.
        arrays: list[tuple[Array, Array | int]] = [
            (array, 0 if number else cache.num_blocks)
            for part in buckets.parts(self.plan)
            for number, array in enumerate(part.arrays)
        ]
        if call.slots is not None:
            arrays.append((call.slots.host, (call.slots.host >= 0) * cache.num_slots))
        plan_likes = [torch.empty(a.shape, dtype=torch.int32, device="meta") for a, _ in arrays]
        self.likes = [*plan_likes, *call.tensors.values()]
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
            call.plan.backend != "triton"
            or not cache.pool.is_cuda
            or not cache.pool.is_contiguous()
            or cache.layers * cache.num_slots >= 2**31
            or not 0 < max(inputs, call.reply_bytes) <= STAGING_BYTES // 2
            or call.scratch_bytes > MAX_SCRATCH_BYTES
        ):
            return None
        replayable = cls(call, cache)
        return replayable if replayable.size <= STAGING_BYTES else None


class _Graph:
    def __init__(self) -> None:
        self.calls = 0
        self.captured: torch.cuda.CUDAGraph | None = None
        self.results: dict[str, Array] = {}


class Graphs:
    """Only the call that has the device may use this."""

    def __init__(self, staging: Staging) -> None:
        self._in = staging
        self._out = Staging(staging.device)
        self._inputs = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=staging.device)
        self._stream = torch.cuda.Stream(staging.device)
        self._graph = lru_cache(MAX_GRAPHS)(lambda _: _Graph())
        self._latest: torch.cuda.CUDAGraph | None = None

    def run(
        self,
        call: Prepared,
        replayable: Replayable,
        cache: Cache,
        layer: int,
        payloads: Sequence[Bytes],
        stopwatch: Stopwatch,
    ) -> dict[str, Array] | None:
        """Returns views of pinned memory, good until the next call has the device.

        Or None, when a shape is first seen: that call may have to compile, or be the only one.
        """
        graph = self._graph(replayable.key)
        graph.calls += 1
        if graph.calls == 1:
            return None

        staged = self._in.array
        words = staged[: replayable.words.nbytes].view(np.int32)
        np.multiply(replayable.layer_step, layer, out=words)
        words += replayable.words
        for start, payload in zip(replayable.tensor_starts, payloads, strict=True):
            staged.data[start : start + len(payload)] = payload
        stopwatch.lap("copy_in")

        (graph.captured or self._capture(graph, call, replayable, cache)).replay()
        self._in.wait()
        stopwatch.lap("kernel")

        results = dict(graph.results)
        if "slots" in results:
            results["slots"] -= (results["slots"] >= 0) * np.int32(layer * cache.num_slots)
        return results

    def _capture(
        self, graph: _Graph, call: Prepared, replayable: Replayable, cache: Cache
    ) -> torch.cuda.CUDAGraph:
        places = zip(replayable.starts, replayable.likes, strict=True)
        views = iter([view_like(self._inputs, start, like) for start, like in places])
        plan = buckets.reading(replayable.plan, views)
        slots = None if call.slots is None else call.slots.reading([next(views)])
        tensors = dict(zip(call.tensors, views, strict=True))
        whole_pool = cache.spec.wrap(cache.pool.flatten(0, 1))

        captured = torch.cuda.CUDAGraph()
        # torch.cuda.graph would also empty the allocator's cache, which is slow.
        with torch.cuda.stream(self._stream):
            pool = self._latest.pool() if self._latest else None
            captured.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self._inputs[: replayable.size].copy_(
                    self._in.pinned[: replayable.size], non_blocking=True
                )
                results = call.run(whole_pool, plan, slots, tensors, lambda: None)
                packed = torch.cat([bytes_of(result) for result in results.values()])
                self._out.pinned[: len(packed)].copy_(packed, non_blocking=True)
            finally:
                captured.capture_end()
        start = 0
        for name, result in results.items():
            graph.results[name] = host_view_like(self._out.array, start, result)
            start += result.nbytes
        graph.captured = self._latest = captured
        return captured
