"""The server under load: many clients, a long prefill beside decodes, and many calls."""

import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Barrier, Event

import ml_dtypes
import numpy as np
import psutil
import torch

from mqa_server.cli.shape import Shape
from mqa_server.cli.workload import PATHS, Workload, connect, temporary_workload

DECODE = Shape(operation="select", batch=16, context=32768)
CLIENTS = (1, 2, 4)


def set_length(work: Workload, length: int) -> None:
    """Every sequence's, with the slot of its last token."""
    size, batch = work.shape.spec.block_layout.block_size, work.batch
    batch["context_lens"][:] = length
    batch["slots"][:] = batch["block_tables"][:, (length - 1) // size] * size + (length - 1) % size


def _client(address: str, shape: Shape, number: int, start: Barrier, calls: "Queue[int]") -> None:
    with (
        connect(address, "lane") as client,
        temporary_workload(client, shape) as work,
        work.step("lane") as call,
    ):
        for clients in CLIENTS:
            for _ in range(10):
                call()
            start.wait(120)
            until, count = time.perf_counter() + 1, 0
            while number < clients and time.perf_counter() < until:
                call(count % shape.layers)
                count += 1
            calls.put(count)
            start.wait(120)


def busy_share(address: str, shape: Shape, kernel_us: float) -> Iterator[dict[str, object]]:
    """Each client is a process with a lane and a cache of its own, and calls for one second."""
    context, most = multiprocessing.get_context("spawn"), max(CLIENTS)
    start, calls = context.Barrier(most), context.Queue()
    processes = [
        context.Process(target=_client, args=(address, shape, number, start, calls), daemon=True)
        for number in range(most)
    ]
    for process in processes:
        process.start()
    for clients in CLIENTS:
        rate = sum(calls.get(timeout=120) for _ in processes)
        yield {
            "Clients": clients,
            "Layers a second": rate,
            "In kernels": f"{rate * kernel_us / 1e6:.0%}",
        }
    for process in processes:
        process.join()


def under_load(address: str) -> Iterator[dict[str, str]]:
    yield sixteen_clients(address)
    for path in ("lane", "unary"):
        yield decode_beside_prefill(address, path)


def sixteen_clients(address: str) -> dict[str, str]:
    with connect(address) as owner, temporary_workload(owner, DECODE) as load:
        weights = [np.roll(load.arguments["weights"], n) for n in range(16)]
        call = load.arguments | {"layer": 0}
        serial = [load.cache.select(**load.batch, **call | {"weights": w}).indices for w in weights]

        def equal_results(n: int) -> int:
            with connect(address, PATHS[n % len(PATHS)]) as client:
                own = load.on(client)
                with replace(own, arguments=own.arguments | {"weights": weights[n]}).step(
                    PATHS[n % len(PATHS)]
                ) as call:
                    return sum(np.array_equal(call().indices, serial[n]) for _ in range(50))

        with ThreadPoolExecutor(16) as pool:
            equal = sum(pool.map(equal_results, range(16)))
    if equal != 800:
        raise AssertionError(f"only {equal} of 800 concurrent results equal the serial ones")
    return {
        "Check": "16 clients on all paths",
        "Result": "all 800 results equal the serial ones",
    }


def _prefill(address: str, path: str, started: Event, calls: int) -> None:
    """L6: 6144 rows on one sequence of 33280 keys."""
    random = np.random.default_rng(0)
    q = np.tile(random.standard_normal((64, 64, 128)).astype(ml_dtypes.float8_e4m3fn), (96, 1, 1))
    call = {"q": q, "weights": random.standard_normal((6144, 64), np.float32), "k": 2048}
    with connect(address, path) as client, temporary_workload(client, Shape(context=33280)) as load:
        batch = {
            "block_tables": load.batch["block_tables"],
            "context_lens": np.full((1, 6144), 33280),
        }
        load.cache.select(layer=0, **call, **batch)
        started.set()
        for _ in range(calls):
            load.cache.select(layer=0, **call, **batch)
        started.clear()  # Deleting the cache is no part of a prefill.


def decode_beside_prefill(address: str, path: str) -> dict[str, str]:
    context = multiprocessing.get_context("spawn")
    started, times = context.Event(), []
    prefill = context.Process(target=_prefill, args=(address, path, started, 8), daemon=True)
    prefill.start()
    with (
        connect(address, "lane") as client,
        temporary_workload(client, DECODE) as load,
        load.step("lane") as call,
    ):
        for _ in range(10):
            call()
        started.wait(60)
        while started.is_set() and prefill.is_alive():
            before = time.perf_counter()
            call()
            times.append((time.perf_counter() - before) * 1e3)
    prefill.join()
    if prefill.exitcode:
        raise AssertionError("the prefill failed")
    p50, p99, worst = np.percentile(times, [50, 99, 100])
    result = f"p50 {p50:.2f} ms, p99 {p99:.1f} ms, worst {worst:.1f} ms"
    return {"Check": f"A lane's decodes during another's {path} L6 selects", "Result": result}


def memory(address: str, pid: int, calls: int = 1_000_000) -> Iterator[dict[str, object]]:
    """Steps of 200 layers whose lengths keep changing: most on a lane, some on each other path."""
    shape = Shape(operation="select", batch=2, context=8192, append=True)
    with ExitStack() as stack:
        clients = {path: stack.enter_context(connect(address, path)) for path in PATHS}
        work = stack.enter_context(temporary_workload(clients["unary"], shape))
        works = {path: work.on(client) for path, client in clients.items()}
        for number in range(calls // 200):
            set_length(work, 1 + number * 997 % shape.context)
            path = PATHS[number % 199] if number % 199 < len(PATHS) else "lane"
            with works[path].step(path) as call:
                for _ in range(200):
                    call()
            if (done := (number + 1) * 200) in (calls // 10, calls // 2, calls):
                free, total = torch.cuda.mem_get_info()
                host = psutil.Process(pid).memory_info().rss
                yield {
                    "Calls": f"{done:,}",
                    "Host, MiB": host >> 20,
                    "GPU, MiB": total - free >> 20,
                }
