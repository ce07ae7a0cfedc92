"""etcd, Kubernetes and Prometheus, each in a process of its own, on loopback."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


def bare_environment(home):
    """Without the user's kubeconfig, proxies and plugins."""
    return {"PATH": os.environ["PATH"], "HOME": str(home), "KUBECONFIG": str(home / "kubeconfig")}


@contextmanager
def running(folder, program, flags):
    """Its output goes to `folder`, in a file of its name."""
    command = [program, *(f"--{name}={value}" for name, value in flags.items())]
    with (folder / f"{program}.log").open("wb") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=bare_environment(folder), stdout=log, stderr=log
        )
    try:
        yield
    finally:
        process.kill()
        process.wait()


def eventually(read, seconds=60):
    """The first true result. Until then, the server may refuse or not yet listen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if result := read():
                return result
        time.sleep(0.1)
    result = read()
    assert result
    return result
