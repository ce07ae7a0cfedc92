"""Timing on the current device, so that neither launch overhead nor a warm L2 cache counts."""

import time
import timeit
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import TypeAlias, TypeVar

import torch

from mqa_kernels.graphs import capturing

Run: TypeAlias = Callable[[], torch.Tensor]
Timer: TypeAlias = Callable[[], list[float]]
"""Times one round of runs, in microseconds. The device is idle when it returns."""
Name = TypeVar("Name")

ROUNDS = 5
"""Runs that are compared alternate by rounds, so that a chip that warms up slows them alike."""

_REPLAYS = 7
_L2_FLUSH_FLOATS = 64 << 20


def make_timer(run: Run, *, on_cpu: bool) -> Timer:
    if on_cpu:
        return lambda: [timeit.timeit(run, number=1) * 1e6]
    run()  # Compiling and uploading cannot be captured.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with capturing(torch.cuda.Stream()) as graph:
        run()
    return partial(_time_replays, graph, keep_alive=run)


def time_us(runs: Mapping[Name, Run], *, on_cpu: bool = False, rest: int = 0) -> dict[Name, float]:
    """The median microseconds of each run. After its turn the device idles `rest` times as long."""
    timers = {name: make_timer(run, on_cpu=on_cpu) for name, run in runs.items()}
    times: dict[Name, list[float]] = {name: [] for name in runs}
    for name, timer in [*timers.items()] * ROUNDS:
        turn = timer()
        times[name] += turn
        time.sleep(rest * sum(turn) / 1e6)
    return {name: median(each) for name, each in times.items()}


def _time_replays(graph: torch.cuda.CUDAGraph, keep_alive: Run) -> list[float]:
    """`keep_alive` holds the tensors that the graph reads."""
    flush = torch.ones(_L2_FLUSH_FLOATS, device="cuda")
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPLAYS)]
    for start, stop in spans:
        flush.sum()
        start.record()
        graph.replay()
        stop.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(stop) * 1e3 for start, stop in spans]
