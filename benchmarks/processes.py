"""A real server and a bare gRPC echo, each in a process of its own, on loopback."""

import multiprocessing
import os
import queue
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection

import grpc


@contextmanager
def running_server(cpus: Sequence[int] = ()) -> Iterator[tuple[str, int]]:
    """Yields the address and the process id."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "--port=0",
            "--metrics-port=0",
            f"--lane-dir={folder}",
            *(f"--cpu={n}" for n in cpus),
        ]
        command = [sys.executable, "-m", "mqa_server", "serve", *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                lines = process.stderr or ()
                yield (
                    next(m[1] for line in lines if (m := re.search(r" on (127\S+),", line))),
                    process.pid,
                )
            finally:
                process.terminate()


def _serve_echo(parent: Connection, cpus: Sequence[int]) -> None:
    """A request's first four bytes give the size of its reply."""
    if cpus:
        os.sched_setaffinity(0, cpus)
    zeros = bytes(1 << 20)

    def reply(request: bytes) -> bytes:
        return zeros[: int.from_bytes(request[:4])]

    methods = {
        "unary": grpc.unary_unary_rpc_method_handler(lambda request, _: reply(request)),
        "stream": grpc.stream_stream_rpc_method_handler(lambda requests, _: map(reply, requests)),
    }
    server = grpc.server(
        ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("echo", methods)]
    )
    parent.send(server.add_insecure_port("127.0.0.1:0"))
    server.start()
    server.wait_for_termination()


@contextmanager
def running_echo(cpus: Sequence[int] = ()) -> Iterator[dict[str, Callable[[bytes], object]]]:
    """Yields a function for each path, which sends a request and waits for its reply."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve_echo, args=(theirs, cpus), daemon=True)
    process.start()
    try:
        with grpc.insecure_channel(f"127.0.0.1:{ours.recv()}") as channel:
            requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
            replies = channel.stream_stream("/echo/stream")(
                iter(requests.get, None), wait_for_ready=True
            )
            yield {
                "unary": channel.unary_unary("/echo/unary"),
                "stream": lambda request: (requests.put(request), next(replies)),
            }
            requests.put(None)
    finally:
        process.terminate()
