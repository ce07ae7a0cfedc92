"""What a remote layer costs beside its kernel: `python -m benchmarks.transport [table ...]`.

The tables are layers, steps, python, clients, load and memory.
"""

import sys
import tempfile
import threading
import time
import timeit
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from benchmarks import attention, index_workloads, load
from benchmarks.harness import print_setup, print_table, time_us
from benchmarks.processes import ServerProcess, running_echo
from mqa_kernels import Device, DeviceSlots, IndexLayout, write_index_keys, write_kv
from mqa_kernels.staging.copies import Signals, copy_in, copy_out
from mqa_server import Config, Server
from mqa_server.cli.shape import Shape
from mqa_server.cli.tune import ANSWERS
from mqa_server.cli.workload import PATHS, connect, temporary_workload

SHAPES = {
    f"{operation}, {batch} × {context // 1024}K": Shape(
        operation=operation, layout=layout, batch=batch, context=context, layers=2, append=True
    )
    for operation, layout, context in (("select", "plain", 32768), ("attend", "shuffled", 8192))
    for batch in (1, 16, 64)
}
LANE_ALLOWANCE = {"lane": (30, 8e3), "tcp": (80, 3e3)}
"""Beyond the kernel: microseconds, and bytes to a microsecond."""
ECHO_ALLOWANCE = {"unary": 1.5, "stream": 1.25}
LAYERS = 61
Line = dict[str, Any]


@cache
def kernel_us(shape: Shape) -> float:
    """The same write and kernel from the library, timed as in the kernel benchmarks."""
    lens, slots = [shape.context] * shape.batch, DeviceSlots(torch.arange(shape.batch).cuda())
    if shape.operation == "select":
        batch = index_workloads.Batch(index_workloads.Workload("", lens), IndexLayout())
        batch.q = batch.q.bfloat16()
        write, run = partial(write_index_keys, batch.cache, batch.q[:, 0], slots), batch.select()
    else:
        attending = attention.Batch(attention.Workload("", lens))
        kv, new = attending.cache("shuffled"), attending.q[:, :8]
        write, run = partial(write_kv, kv, new, new, slots), attending.ours(kv)
    return time_us({"": lambda: write() or run()})[""]


def copies_us(sent: int, received: int) -> float:
    """What a layer's bytes cost on shared memory: the client's two copies, and two over the bus."""
    device, words = Device.of("cuda"), -(-max(sent, received) // 16) * 4
    host, gpu = torch.zeros(words, dtype=torch.int32).pin_memory(), torch.zeros(words).int().cuda()
    signals, nothing = Signals(*torch.zeros(5, 4, dtype=torch.int32, device="cuda")), gpu[:0]

    def over_the_bus() -> torch.Tensor:
        copy_in(device, gpu[: sent // 16 * 4], host[:4], host, nothing, nothing)
        copy_out(device, host, [(gpu[: received // 4], 0)], nothing, signals)
        return gpu

    times = time_us({"copies": over_the_bus, "launch": lambda: gpu[:1].zero_()})
    memory, tensors = host.numpy().view(np.uint8), np.ones(sent, np.uint8)
    on_host = timeit.repeat(
        lambda: (np.copyto(memory[:sent], tensors), memory[:received].copy()), number=1, repeat=99
    )
    return times["copies"] - times["launch"] + float(np.median(on_host)) * 1e6


def latencies(call: Callable[[int], object], count: int) -> np.ndarray:
    """Microseconds. The first few calls are not counted."""
    times = []
    for number in range(count + 20):
        started = time.perf_counter()
        call(number % 2)
        times.append(time.perf_counter() - started)
    return np.array(times[20:]) * 1e6


def layers(address: str) -> Iterator[Line]:
    with running_echo() as echoes, connect(address) as owner:
        for name, shape in SHAPES.items():
            with temporary_workload(owner, shape) as work:
                expected = getattr(work.call(), ANSWERS[shape.operation])
                sent = sum(getattr(value, "nbytes", 0) for value in work.arguments.values())
                kernel, copies = kernel_us(shape), copies_us(sent, expected.nbytes)
                for path in PATHS:
                    with connect(address, path) as client, work.on(client).step(path) as call:
                        answers = [getattr(call(), ANSWERS[shape.operation]) for _ in range(8)]
                        if not all(np.array_equal(answer, expected) for answer in answers):
                            raise AssertionError(f"{path} disagrees with a unary call")
                        p50, p99 = np.percentile(
                            latencies(call, 150 if path in echoes else 2000), [50, 99]
                        )
                    line = {"Work": name, "Path": path, "Kernel": kernel, "Copy": copies}
                    line |= {"Wait": p50 - kernel - copies, "p50": p50, "p99": p99, "Echo": None}
                    if path in echoes:
                        size = sent + (path == "unary") * sum(x.nbytes for x in work.batch.values())
                        request = expected.nbytes.to_bytes(4) + bytes(size)
                        line["Echo"] = np.median(latencies(lambda _: echoes[path](request), 150))  # noqa: B023
                        line["Target"] = kernel + ECHO_ALLOWANCE[path] * line["Echo"]
                    else:
                        fixed, rate = LANE_ALLOWANCE[path]
                        line["Target"] = kernel + fixed + (sent + expected.nbytes) / rate
                    yield {
                        k: v if isinstance(v, str) else round(v) if v else ""
                        for k, v in line.items()
                    }


def steps(address: str) -> Iterator[Line]:
    """Every step has a new batch, one token longer, and so is planned anew."""
    with connect(address) as owner:
        for name, shape in SHAPES.items():
            line: Line = {"Work": name}
            with temporary_workload(owner, shape) as work:
                for path in PATHS:
                    with connect(address, path) as client:
                        own, times = work.on(client), []
                        for shorter in reversed(range(40 if path in LANE_ALLOWANCE else 4)):
                            load.set_length(own, shape.context - shorter)
                            marks = [time.perf_counter()]
                            with own.step(path) as call:
                                for layer in range(LAYERS):
                                    call(layer % shape.layers)
                                    marks.append(time.perf_counter())
                            times.append(np.diff(marks))
                    line[f"{path}, ms"] = f"{np.median(np.sum(times[1:], axis=1)) * 1e3:.1f}"
                    if path == "lane":
                        first, *others = np.median(times[1:], axis=0)
                        opening = round((first - np.median(others)) * 1e6)
            yield line | {"Opening on a lane, µs": opening}


def python_calls() -> Iterator[Line]:
    """Python functions entered, with a server in this process."""
    counts, is_counting = Counter[bool](), False

    def count(frame: object, event: str, argument: object) -> None:
        if is_counting and event == "call":
            counts[threading.current_thread() is threading.main_thread()] += 1

    threading.setprofile(count)
    with tempfile.TemporaryDirectory() as folder:
        config = Config(port=0, metrics_port=0, lane_dir=folder, lane_port=0)
        with Server(config) as server, connect(server.address) as owner:
            for path in LANE_ALLOWANCE:
                shape = replace(SHAPES["select, 1 × 32K"], context=4096)
                with (
                    temporary_workload(owner, shape) as work,
                    connect(server.address, path) as client,
                    work.on(client).step(path) as call,
                ):
                    latencies(call, 0)
                    counts.clear()
                    sys.setprofile(count)
                    is_counting = True
                    latencies(call, 80)
                    is_counting = False
                    sys.setprofile(None)
                yield {"Path": path, "Client": counts[True] // 100, "Server": counts[False] // 100}
    threading.setprofile(None)


if __name__ == "__main__":
    print_setup()
    with ServerProcess() as process:
        address, shape = process.address, SHAPES["select, 16 × 32K"]
        tables: dict[str, tuple[str, Callable[[], Any]]] = {
            "layers": ("One layer, µs", partial(layers, address)),
            "steps": (f"A step of {LAYERS} layers", partial(steps, address)),
            "clients": (
                "The GPU's busy share",
                lambda: load.busy_share(address, shape, kernel_us(shape)),
            ),
            "load": ("Under load", lambda: load.under_load(address)),
            "memory": ("Memory", lambda: load.memory(address, process.pid)),
            "python": ("Python calls in one layer", python_calls),
        }
        for table in sys.argv[1:] or tables:
            print_table(tables[table][0], tables[table][1]())
