"""What `Sequences` costs in a decode step. It needs no GPU: no kernel is called.

Bookkeeping is all that `Sequences` does: checking the counts, taking blocks, making the batch's
tables, lengths and slots, and committing. Encoding adds the cache's own `step`, which copies those
arrays into its message, as it does for any caller. Lists is the usual way in its place: a Python
list of blocks for each sequence, padded into an array at each step.
"""

import argparse
from collections.abc import Callable, Sequence
from itertools import product
from time import perf_counter_ns

import numpy as np

from benchmarks.harness import print_table
from mqa_client import Client, KVCache, Sequences
from mqa_server import Config, Server

BLOCK_SIZE = 64
WINDOW = 128
TARGET_US = 100

Decode = Callable[[], object]


def prompt_lengths(batch: int, longest: int) -> list[int]:
    """From half the longest up, so that about one sequence in 64 takes a block in each step."""
    return np.random.default_rng(0).integers(longest // 2, longest, batch).tolist()


def with_sequences(
    cache: KVCache, lengths: list[int], *, window: int | None = None, encodes: bool = False
) -> Decode:
    sequences = Sequences(cache, windows={cache: window} if window else None)
    for n, length in enumerate(lengths):
        # With token ids, so that the pool has prefixes to keep track of.
        with sequences.step({sequences.new(np.full(length, n)): length}):
            pass
    new_tokens = dict.fromkeys(sequences, 1)

    def decode() -> object:
        with sequences.step(new_tokens) as step:
            return step[cache] if encodes else step.batch()

    return decode


def with_lists(cache: KVCache, lengths: list[int]) -> Decode:
    free, lengths = list(range(cache.info.num_blocks)), list(lengths)
    tables = [[free.pop() for _ in range(0, length, BLOCK_SIZE)] for length in lengths]

    def decode() -> object:
        slots = []
        for n, table in enumerate(tables):
            if (offset := lengths[n] % BLOCK_SIZE) == 0:
                table.append(free.pop())
            slots.append(table[-1] * BLOCK_SIZE + offset)
            lengths[n] += 1
        padded = np.full((len(tables), max(map(len, tables))), -1, np.int32)
        for row, table in zip(padded, tables, strict=True):
            row[: len(table)] = table
        return padded, np.array(lengths), np.array(slots)

    return decode


def times_us(decode: Decode, steps: int) -> np.ndarray:
    stamps = [perf_counter_ns()]
    for _ in range(steps):
        decode()
        stamps.append(perf_counter_ns())
    return np.diff(stamps) / 1000


def measure(client: Client, batch: int, longest: int, steps: int, runs: int) -> dict[str, float]:
    """For each column, the median step of the best run."""
    lengths = prompt_lengths(batch, longest)
    aligned = [length // BLOCK_SIZE * BLOCK_SIZE for length in lengths]
    blocks = sum(-(-(length + steps) // BLOCK_SIZE) for length in lengths)
    shape = {"kv_heads": 1, "head_dim": 64, "block_size": BLOCK_SIZE, "dtype": "fp8_e4m3fn"}
    cache = client.create_kv_cache("sequences", layers=1, num_blocks=blocks, **shape)

    def best(start: Callable[[], Decode], every: int = 1) -> float:
        return min(np.median(times_us(start(), steps)[::every]) for _ in range(runs))

    line = {
        "Sequences": batch,
        "Longest": longest,
        "Bookkeeping": best(lambda: with_sequences(cache, lengths)),
        "With a window": best(lambda: with_sequences(cache, lengths, window=WINDOW)),
        "All take a block": best(lambda: with_sequences(cache, aligned), every=BLOCK_SIZE),
        "With encoding": best(lambda: with_sequences(cache, lengths, encodes=True)),
        "Lists": best(lambda: with_lists(cache, lengths)),
    }
    cache.delete()
    return line


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--contexts", type=int, nargs="+", default=[2048, 8192, 32768])
    parser.add_argument("--steps", type=int, default=256, help="in each run")
    parser.add_argument("--runs", type=int, default=9)
    args = parser.parse_args(argv)
    config = Config(port=0, metrics_port=0, device="cpu")
    with Server(config) as server, Client(server.address) as client:
        sizes = product(args.batches, args.contexts)
        print_table(
            f"µs a step. The target for the bookkeeping of 256 sequences is {TARGET_US}.",
            (measure(client, *size, args.steps, args.runs) for size in sizes),
        )


if __name__ == "__main__":
    main()
