"""Timing on the current device, so that neither launching nor a warm cache decides."""

import statistics
import timeit
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

import torch

from mqa_kernels.device import Device
from mqa_kernels.graphs import capturing

Run: TypeAlias = Callable[[], torch.Tensor]
Name = TypeVar("Name")

_EVICTOR_FLOATS = 64 << 20


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    run: Run
    """Keeps alive the tensors that the graph reads."""


def capture(run: Run) -> Captured:
    run()  # Compiling and uploading cannot be captured.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with capturing(torch.cuda.Stream()) as graph:
        run()
    return Captured(graph, run)


def replay_us(
    graphs: Mapping[Name, Captured], rounds: int = 5, replays: int = 7
) -> dict[Name, float]:
    """Median microseconds of graph replays, each with a cold L2 cache.

    Contenders take turns, so that none is timed on a hotter chip than another.
    """
    evictor = torch.ones(_EVICTOR_FLOATS, device="cuda")
    spans: dict[Name, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {n: [] for n in graphs}
    for _ in range(rounds):
        for name, (graph, _run) in graphs.items():
            for _ in range(replays):
                start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                evictor.sum()
                start.record()
                graph.replay()
                stop.record()
                spans[name].append((start, stop))
    torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(stop) for start, stop in pairs) * 1e3
        for name, pairs in spans.items()
    }


def time_us(runs: Mapping[Name, Run], rounds: int = 5, replays: int = 7) -> dict[Name, float]:
    """Captures each run on the GPU, and times it as `replay_us` does."""
    return replay_us({name: capture(run) for name, run in runs.items()}, rounds, replays)


def host_us(run: Run) -> float:
    """Median microseconds on a CPU."""
    return statistics.median(timeit.repeat(run, repeat=3, number=1)) * 1e6


def device_us(run: Run, device: Device) -> float:
    """Median microseconds on a CPU or a GPU."""
    return host_us(run) if device.arch == "cpu" else time_us({"run": run})["run"]


def read_bandwidth(device: Device) -> float:
    """Bytes a second at which the device sums a buffer far larger than its caches."""
    buffer = torch.ones(2**26 if device.arch == "cpu" else 2**29, device=device.torch_device)
    return buffer.nbytes / device_us(buffer.sum, device) * 1e6
