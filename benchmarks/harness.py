"""Checking, timing and reporting, the same for every contender."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch
import triton

from mqa_kernels.conformance import timing
from mqa_kernels.conformance.timing import Run as Run

Work = TypeVar("Work")

SKEWED = [131072] + [2048] * 63

# A long turn reaches the power limit, and without a rest the next would get the lowered clock.
time_us = partial(timing.time_us, rest=4)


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
