"""What a remote call costs beside its kernel: `python -m benchmarks.transport [plot.svg]`."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks import attention, index_workloads
from benchmarks.harness import print_setup, print_table, time_us
from benchmarks.load import decode_beside_prefill, memory_over_many_calls, sixteen_clients
from benchmarks.processes import ServerProcess, running_echo
from mqa_kernels import IndexLayout
from mqa_server.cli.workload import PATHS, Shape, connect, temporary_workload

SHAPES = {
    "select, 16 × 32K": Shape(operation="select", batch=16, context=32768, layers=2),
    "attention, 16 × 8K": Shape(
        operation="attend", layout="shuffled", batch=16, context=8192, layers=2
    ),
}
ECHO_ALLOWANCE = {"unary": 1.5, "stream": 1.25}
LANE_ALLOWANCE_US = 100
LAYERS = 61
Line = dict[str, Any]


def kernel_times() -> dict[str, float]:
    """The same work from the library, as in the kernel benchmarks."""
    select = index_workloads.Batch(index_workloads.WORKLOADS["L2"], IndexLayout())
    select.q = select.q.bfloat16()
    attend = attention.Batch(attention.Workload("", [8192] * 16))
    return time_us(
        dict(zip(SHAPES, (select.select(), attend.ours(attend.cache("shuffled"))), strict=True))
    )


def latencies(
    calls: dict[str, Callable[[], object]], rounds: int = 3, count: int = 100
) -> dict[str, np.ndarray]:
    """Microseconds. The calls take turns, and each turn's first few are not counted."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            for number in range(-10, count):
                started = time.perf_counter()
                call()
                times[name] += [(time.perf_counter() - started) * 1e6] * (number >= 0)
    return {name: np.array(values) for name, values in times.items()}


def paths(
    address: str, echoes: dict[str, Callable[[bytes], object]], kernels: dict[str, float]
) -> Iterator[Line]:
    for name, shape in SHAPES.items():
        with ExitStack() as stack:
            clients = {path: stack.enter_context(connect(address, path)) for path in PATHS}
            load = stack.enter_context(temporary_workload(clients["unary"], shape))
            calls = {path: stack.enter_context(load.on(clients[path]).step(path)) for path in PATHS}
            field = "indices" if shape.operation == "select" else "output"
            first, *others = (getattr(call(), field) for call in [*calls.values()] * 2)
            if not all(np.array_equal(first, other) for other in others):
                raise AssertionError("the paths disagree")

            sent = sum(getattr(value, "nbytes", 0) for value in load.arguments.values())
            sizes = {
                "stream": sent,
                "unary": sent + sum(array.nbytes for array in load.batch.values()),
            }
            for path, echo in echoes.items():
                calls[f"{path} echo"] = partial(echo, first.nbytes.to_bytes(4) + bytes(sizes[path]))
            times = latencies(calls)
        for path in PATHS:
            echo_us = float(np.median(times[f"{path} echo"])) if path in echoes else None
            allowance = ECHO_ALLOWANCE[path] * echo_us if echo_us else LANE_ALLOWANCE_US
            p50, p99 = np.percentile(times[path], [50, 99])
            figures = {
                "Kernel": kernels[name],
                "Echo": echo_us,
                "p50": p50,
                "p99": p99,
                "Target": kernels[name] + allowance,
            }
            yield {
                "Work": name,
                "Path": path,
                **{k: round(v) if v else "" for k, v in figures.items()},
            }


def whole_steps(address: str) -> Iterator[Line]:
    """Every step has a new batch, one token longer, and so is planned anew."""
    for shape in SHAPES.values():
        for batch in (1, 16, 64):
            line: Line = {"Work": f"{shape.operation}, {batch} × {shape.context // 1024}K"}
            with (
                connect(address) as owner,
                temporary_workload(owner, replace(shape, batch=batch, append=True)) as load,
            ):
                for path in PATHS:
                    with connect(address, path) as client:
                        own, times = load.on(client), []
                        for shorter in range(8, 0, -1):
                            own.batch["context_lens"][:] = shape.context - shorter
                            started = time.perf_counter()
                            with own.step(path) as call:
                                for layer in range(LAYERS):
                                    call(layer % shape.layers)
                            times.append(time.perf_counter() - started)
                    line[path] = float(np.median(times[1:])) * 1e3
            yield line


def plot(lines: dict[str, list[Line]], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(
        len(lines), len(SHAPES), figsize=(9, 4.5), sharex=True, layout="constrained"
    )
    for row, (title, table) in zip(axes, lines.items(), strict=True):
        for ax, name in zip(row, SHAPES, strict=True):
            own = [line for line in table if line["Work"] == name]
            ax.bar_label(
                ax.barh(PATHS, [x["p50"] for x in own], color="#9ecae1", label="call, p50"),
                label_type="center",
            )
            ax.barh(PATHS, [x["Kernel"] for x in own], color="#08519c", label="kernel")
            ax.plot([x["Target"] for x in own], PATHS, "k|", markersize=20, label="target")
            ax.set_title(f"{name}; {title}", fontsize=10)
    figure.supxlabel("µs", fontsize=10)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path)


def measure(title: str, kernels: dict[str, float], cpus: Sequence[int]) -> list[Line]:
    with ServerProcess(*(f"--cpu={n}" for n in cpus)) as server, running_echo(cpus) as echoes:
        address = server.address
        lines = list(paths(address, echoes, kernels))
        print_table(f"One call, µs; {title}", lines)
        if not cpus:
            print_table(f"A step of {LAYERS} layers, ms", whole_steps(address))
            checks = (
                sixteen_clients,
                decode_beside_prefill,
                partial(memory_over_many_calls, pid=server.pid),
            )
            print_table("Under load", (check(address) for check in checks))
    return lines


if __name__ == "__main__":
    print_setup()
    kernels, cpus = kernel_times(), sorted(os.sched_getaffinity(0))
    torch.cuda.empty_cache()
    tables = {"any CPU": measure("any CPU", kernels, ())}
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cpus[:2])
    tables["both ends on two CPUs"] = measure("both ends on two CPUs", kernels, cpus[:2])
    if sys.argv[1:]:
        plot(tables, sys.argv[1])
