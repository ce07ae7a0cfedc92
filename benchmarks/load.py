"""The server under load: many clients, a long prefill beside decodes, and many calls."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.synchronize import Event

import ml_dtypes
import numpy as np
import psutil
import torch

from mqa_server.cli.workload import PATHS, Shape, connect, temporary_workload

DECODE = Shape(operation="select", batch=16, context=32768)


def sixteen_clients(address: str) -> dict[str, str]:
    with connect(address) as owner, temporary_workload(owner, DECODE) as load:
        weights = [np.roll(load.arguments["weights"], n) for n in range(16)]
        call = load.arguments | {"layer": 0}
        serial = [load.cache.select(**load.batch, **call | {"weights": w}).indices for w in weights]

        def equal_results(n: int) -> int:
            with connect(address, PATHS[n % 3]) as client:
                own = load.on(client)
                with replace(own, arguments=own.arguments | {"weights": weights[n]}).step(
                    PATHS[n % 3]
                ) as call:
                    return sum(np.array_equal(call().indices, serial[n]) for _ in range(50))

        with ThreadPoolExecutor(16) as pool:
            equal = sum(pool.map(equal_results, range(16)))
    if equal != 800:
        raise AssertionError(f"only {equal} of 800 concurrent results equal the serial ones")
    return {
        "Check": "16 clients on all three paths",
        "Result": "all 800 results equal the serial ones",
    }


def _prefill(address: str, started: Event, calls: int) -> None:
    """L6: 6144 rows on one sequence of 33280 keys."""
    random = np.random.default_rng(0)
    q = np.tile(random.standard_normal((64, 64, 128)).astype(ml_dtypes.float8_e4m3fn), (96, 1, 1))
    call = {"q": q, "weights": random.standard_normal((6144, 64), np.float32), "k": 2048}
    with connect(address) as client, temporary_workload(client, Shape(context=33280)) as load:
        batch = {
            "block_tables": load.batch["block_tables"],
            "context_lens": np.full((1, 6144), 33280),
        }
        load.cache.select(layer=0, **call, **batch)
        started.set()
        for _ in range(calls):
            load.cache.select(layer=0, **call, **batch)


def decode_beside_prefill(address: str) -> dict[str, str]:
    context = multiprocessing.get_context("spawn")
    started, times = context.Event(), []
    prefill = context.Process(target=_prefill, args=(address, started, 8), daemon=True)
    prefill.start()
    with (
        connect(address, "lane") as client,
        temporary_workload(client, DECODE) as load,
        load.step("lane") as call,
    ):
        call(), call(), started.wait(60)
        while prefill.is_alive() and len(times) < 100_000:
            before = time.perf_counter()
            call()
            times.append((time.perf_counter() - before) * 1e3)
    prefill.join()
    if prefill.exitcode:
        raise AssertionError("the prefill failed")
    p50, p99, worst = np.percentile(times, [50, 99, 100])
    result = f"p50 {p50:.2f} ms, p99 {p99:.1f} ms, worst {worst:.0f} ms"
    return {"Check": "A lane's decodes during another process's L6 selects", "Result": result}


def memory_over_many_calls(address: str, pid: int, calls: int = 100_000) -> dict[str, str]:
    """Steps of 50 layers whose lengths keep changing: most on a lane, some on the other paths."""
    shape, readings = Shape(operation="select", batch=2, context=8192, append=True), []
    with (
        connect(address) as client,
        connect(address, "lane") as lane,
        temporary_workload(client, shape) as load,
    ):
        loads = {"unary": load, "stream": load, "lane": load.on(lane)}
        for number in range(calls // 50):
            load.batch["context_lens"][:] = 1 + number * 997 % shape.context
            path = PATHS[min(number % 20, 2)]
            with loads[path].step(path) as call:
                for _ in range(50):
                    call()
            if (number + 1) * 50 in (calls // 10, calls // 2, calls):
                free, total = torch.cuda.mem_get_info()
                readings.append((psutil.Process(pid).memory_info().rss >> 20, total - free >> 20))
    host, gpu = (", ".join(map(str, values)) for values in zip(*readings, strict=True))
    check = f"Memory after {calls // 10:,}, {calls // 2:,} and {calls:,} calls"
    return {"Check": check, "Result": f"host {host} MiB; GPU {gpu} MiB"}
