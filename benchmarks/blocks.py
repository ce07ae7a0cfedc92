"""How fast blocks move on each path, beside a bare socket: `python -m benchmarks.blocks [MiB]`."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.harness import print_setup, print_table
from benchmarks.processes import ServerProcess, running_socket
from mqa_server.cli.workload import connect

PATHS = {"gRPC": "unary", "shared memory": "lane", "TCP": "tcp"}
KV = {"kv_heads": 8, "head_dim": 64, "block_size": 64}
BLOCK_BYTES = 128 << 10
ROUNDS = 5


def rates(size: int, moves: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Median GB/s. Freeing a result is not counted."""
    seconds: dict[str, list[float]] = {name: [] for name in moves}
    for _ in range(ROUNDS):
        for name, move in moves.items():
            started = time.perf_counter()
            result = move()
            seconds[name].append(time.perf_counter() - started)
            del result
    return {name: size / statistics.median(times) / 1e9 for name, times in seconds.items()}


def lines(address: str, count: int) -> Iterator[dict[str, object]]:
    random = np.random.default_rng(0)
    blocks = np.frombuffer(random.bytes(count * BLOCK_BYTES), np.uint8).reshape(count, -1).copy()
    out = np.ones_like(blocks)

    with running_socket(blocks.nbytes) as (send, receive):
        moves = {
            "Import": partial(send, blocks),
            "Export": lambda: receive(np.empty_like(blocks)),
            "Export into out": partial(receive, out),
        }
        yield {"Path": "a bare socket", **rates(blocks.nbytes, moves)}

    with connect(address) as owner:
        checker = owner.create_kv_cache("blocks", layers=1, num_blocks=count, **KV)
        for name, path in PATHS.items():
            where = {"layer": 0, "block_ids": random.permutation(count)}
            with connect(address, path) as client:
                cache = client.kv_cache("blocks")
                moves = {
                    "Import": partial(cache.import_blocks, **where, blocks=blocks),
                    "Export": partial(cache.export_blocks, **where),
                    "Export into out": partial(cache.export_blocks, **where, out=out),
                }
                out.fill(0)
                _, *exports = (move() for move in moves.values())
                for exported in (*exports, checker.export_blocks(**where)):
                    if not np.array_equal(exported, blocks):
                        raise AssertionError(f"the blocks changed on their way over {name}")
                yield {"Path": name, **rates(blocks.nbytes, moves)}
        checker.delete()


if __name__ == "__main__":
    if torch.cuda.is_available():
        print_setup()
    mebibytes = int(sys.argv[1]) if sys.argv[1:] else 128
    with ServerProcess() as server:
        table = lines(server.address, (mebibytes << 20) // BLOCK_BYTES)
        print_table(f"Moving {mebibytes} MiB of blocks, GB/s", table)
