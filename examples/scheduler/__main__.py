"""Serves random requests on two server processes, kills one half-way, and prints the speed."""

import argparse
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from uuid import uuid4

import numpy as np

from benchmarks.processes import ServerProcess
from examples.scheduler.model import Model
from examples.scheduler.replica import Replica
from examples.scheduler.scheduler import SERVER_LOST, Scheduler
from mqa_client import CallShape, Client, KVCache

LANES = {"shared": True, "tcp": "tcp", "none": False}
BLOCK_SIZE = 16
SYSTEM_PROMPT_TOKENS = 64


@contextmanager
def kv_cache(client: Client, model: Model, num_blocks: int) -> Iterator[KVCache]:
    cache = client.create_kv_cache(
        f"scheduler-{uuid4().hex}",
        layers=model.layers,
        num_blocks=num_blocks,
        block_size=BLOCK_SIZE,
        kv_heads=model.kv_heads,
        head_dim=model.head_dim,
        dtype="float16",
        warm=[CallShape(heads=model.heads, q_dtype="float32", tokens_dtype="float32")],
        timeout=600,  # Warming compiles kernels.
    )
    try:
        yield cache
    finally:
        with suppress(*SERVER_LOST):
            cache.delete()


def random_requests(count: int, new_tokens: int) -> Iterator[tuple[list[int], int]]:
    """Each has the system prompt, 8 to 127 tokens of its own, and up to so many to generate."""
    random = np.random.default_rng(0)
    system = random.integers(Model.vocabulary, size=SYSTEM_PROMPT_TOKENS).tolist()
    for _ in range(count):
        own = random.integers(Model.vocabulary, size=random.integers(8, 128)).tolist()
        yield system + own, int(random.integers(new_tokens // 2, new_tokens)) + 1


def report(replicas: list[Replica], requests: int, seconds: float) -> None:
    print(f"{'Server':<24}{'Generated':>10}{'Reused':>10}{'Preempted':>10}")
    for replica in replicas:
        counts = (replica.counts[name] for name in ("generated", "reused", "preempted"))
        print(f"{replica.name:<24}" + "".join(f"{count:>10}" for count in counts))
    tokens = sum(replica.counts["generated"] for replica in replicas)
    rate = f"{tokens / seconds:.0f} tokens a second"
    print(f"{requests} requests, {tokens} new tokens in {seconds:.1f} s: {rate}")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m examples.scheduler", description=__doc__)
    parser.add_argument("--addresses", nargs="+", help="of running servers, which are not killed")
    parser.add_argument("--device", default="auto", help="of the servers that are started")
    parser.add_argument("--no-kill", action="store_true", help="keep both of those servers")
    parser.add_argument("--lane", choices=LANES, default="shared")
    parser.add_argument("--timeout", type=float, default=30, help="seconds until a server is lost")
    sizes = {"requests": 64, "new-tokens": 64, "layers": 4, "blocks": 256, "token-budget": 256}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    return parser.parse_args(argv)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"it is {number}; it must be at least 1")
    return number


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    model = Model(args.layers)
    with ExitStack() as stack:
        processes = [
            stack.enter_context(
                ServerProcess("--device", args.device, env={"OMP_NUM_THREADS": "1"})
            )
            for _ in range(0 if args.addresses else 2)
        ]
        replicas = []
        for address in args.addresses or [process.address for process in processes]:
            client = stack.enter_context(
                Client(address, lane=LANES[args.lane], timeout=args.timeout)
            )
            cache = stack.enter_context(kv_cache(client, model, args.blocks))
            replicas.append(Replica(address, model, cache, args.token_budget))

        scheduler = Scheduler(replicas)
        try:
            for prompt, new_tokens in random_requests(args.requests, args.new_tokens):
                scheduler.submit(prompt, new_tokens)
        except ValueError as error:
            raise SystemExit(f"{error}; raise --blocks") from None
        started = time.perf_counter()
        for finished, _ in enumerate(scheduler.run(), 1):
            if processes and not args.no_kill and finished == args.requests // 2:
                print(f"Killing {replicas[-1].name} after {finished} requests.", flush=True)
                processes[-1].kill()
        report(replicas, args.requests, time.perf_counter() - started)


if __name__ == "__main__":
    main()
