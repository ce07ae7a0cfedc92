"""Checking, timing and reporting, the same for every contender."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import torch
import triton

Run: TypeAlias = Callable[[], torch.Tensor]
Work = TypeVar("Work")

SKEWED = [131072] + [2048] * 63


def time_us(runs: Mapping[str, Run], rounds: int = 5, replays: int = 7) -> dict[str, float]:
    """Median microseconds of graph replays, each with a cold L2 cache.

    Contenders take turns, so that none is timed on a hotter chip than another.
    """
    evictor = torch.ones(64 << 20, device="cuda")
    graphs = {name: torch.cuda.CUDAGraph() for name in runs}
    for name, run in runs.items():
        run()
        with torch.cuda.graph(graphs[name]):
            run()
    spans: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, graph in graphs.items():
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


def checked_error(name: str, actual: torch.Tensor, expected: torch.Tensor, limit: float) -> float:
    """The largest relative error of a row, over the entries that are finite in `expected`."""
    valid = expected.isfinite()
    errors = (actual.double() - expected).where(valid, 0).flatten(1).norm(dim=1)
    error = float((errors / expected.where(valid, 0).flatten(1).norm(dim=1)).max())
    if not error <= limit:
        raise AssertionError(f"{name} has a relative error of {error:.1e}; the limit is {limit}")
    return error


def sample_rows(rows: int) -> list[int]:
    """The rows that are held against the slow reference."""
    return sorted({0, 1 % rows, rows // 3, rows // 2, rows - 1})


def shuffled_tables(lens: Sequence[int], block_size: int) -> tuple[torch.Tensor, int]:
    """Block tables that scatter the sequences over a pool, and that pool's size."""
    counts = [-(-length // block_size) for length in lens]
    tables = torch.zeros(len(lens), max(counts), dtype=torch.int32)
    for table, ids in zip(tables, torch.randperm(sum(counts)).split(counts), strict=True):
        table[: len(ids)] = ids
    return tables, sum(counts)


def chosen(workloads: Mapping[str, Work], names: Sequence[str]) -> dict[str, Work]:
    """The named workloads, or all of them."""
    return {name: work for name, work in workloads.items() if name in names or not names}


def print_setup() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")


def print_table(title: str, lines: Iterable[Mapping[str, object]]) -> None:
    """Prints Markdown, a line as soon as it is measured."""
    print(f"\n{title}\n")
    for number, line in enumerate(lines):
        if number == 0:
            print("| " + " | ".join(line) + " |\n" + "|---" * len(line) + "|")
        cells = (f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in line.values())
        print("| " + " | ".join(cells) + " |", flush=True)
