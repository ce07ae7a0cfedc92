"""A real server, a bare gRPC echo and a bare socket, each in a process of its own, on loopback."""

import json
import multiprocessing
import os
import queue
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from mqa_client.wire.steps import receive_into, tune_tcp
from mqa_client.wire.tensors import Array

_PACKAGES = [str(Path(__file__).parents[1] / folder) for folder in ("", "kernels", "client")]
_PATIENCE_SECONDS = 120


class ServerProcess(subprocess.Popen[bytes]):
    """`mqa-server serve` on free ports, with its log in a file. Leaving `with` kills it."""

    def __init__(
        self, *flags: str, env: Mapping[str, str] | None = None, module: str = "mqa_server"
    ) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.log_file = Path(self._folder.name, "log")
        paths = os.pathsep.join([*_PACKAGES, os.environ.get("PYTHONPATH", "")])
        defaults = {"MQA_PORT": "0", "MQA_METRICS_PORT": "0", "MQA_LOG_FORMAT": "json"}
        defaults |= {"MQA_LANE_DIR": self._folder.name, "MQA_LANE_PORT": "0", "PYTHONPATH": paths}
        with self.log_file.open("wb") as log:
            command = [sys.executable, "-m", module, "serve", *flags]
            super().__init__(command, env={**os.environ, **defaults, **(env or {})}, stderr=log)

    def events(self, event: str) -> list[dict[str, Any]]:
        *lines, _unfinished = self.log_file.read_text().split("\n")
        records = (json.loads(line) for line in lines if line.startswith("{"))
        return [record for record in records if record["event"] == event]

    def wait_for(self, event: str) -> dict[str, Any]:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (found := self.events(event)):
            if time.monotonic() > deadline or (self.poll() is not None and not self.events(event)):
                raise RuntimeError(f"no {event!r} in the log:\n{self.log_file.read_text()}")
            time.sleep(0.05)
        return found[0]

    @property
    def address(self) -> str:
        return self.wait_for("serving")["address"]

    @property
    def metrics_url(self) -> str:
        return self.wait_for("warming up")["metrics_url"]

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.wait()
        self._folder.cleanup()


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


def _serve_socket(port: int, size: int) -> None:
    """One byte asks it to take `size` bytes and confirm, and another to send them."""
    memory = np.ones(size, np.uint8).data
    with socket.create_connection(("127.0.0.1", port)) as peer:
        tune_tcp(peer)
        while order := peer.recv(1):
            if order == b"<":
                receive_into(peer, memory)
            peer.sendall(order if order == b"<" else memory)


@contextmanager
def running_socket(size: int) -> Iterator[tuple[Callable[[Array], Array], ...]]:
    """Yields two functions, which send an array of `size` bytes to another process or fill one."""

    def send(array: Array) -> Array:
        peer.sendall(b"<")
        peer.sendall(array.data)
        peer.recv(1)
        return array

    def receive(array: Array) -> Array:
        peer.sendall(b">")
        receive_into(peer, array.data.cast("B"))
        return array

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(_PATIENCE_SECONDS)
        arguments = listener.getsockname()[1], size
        context = multiprocessing.get_context("spawn")
        context.Process(target=_serve_socket, args=arguments, daemon=True).start()
        peer, _ = listener.accept()
    with peer:
        tune_tcp(peer)
        yield send, receive
