"""Capturing a graph, while other threads go on using the GPU."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def capturing(stream: torch.cuda.Stream, pool: Any = None) -> Iterator[torch.cuda.CUDAGraph]:
    """Unlike `torch.cuda.graph`, keeps the allocator's cache, and leaves the stream on an error."""
    graph = torch.cuda.CUDAGraph()
    with ExitStack() as stack:
        stack.enter_context(torch.cuda.stream(stream))
        if gc.isenabled():
            gc.disable()  # Collecting an old graph in mid-capture would invalidate this one.
            stack.callback(gc.enable)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        yield graph
