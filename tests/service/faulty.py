"""`python -m tests.service.faulty serve` is the real server, but for a kernel that obeys orders.

A logits call gives its order by its first query weight. The kernel then waits, while the file
$GATE is missing, and breaks as it was told.
"""

import os
import resource
import time
from enum import IntEnum
from pathlib import Path

import torch

from mqa_kernels.indexer import backends
from mqa_server.cli import app
from mqa_server.engine.staging import Staging


class Order(IntEnum):
    WAIT = 1001
    CRASH = 1002
    RUN_OUT_OF_MEMORY = 1003
    BREAK_THE_DEVICE = 1004
    ABORT = 1005


def wait_at_the_gate():
    while not Path(os.environ["GATE"]).exists():
        time.sleep(0.01)


def illegal_access(*_):
    raise RuntimeError("CUDA error: an illegal memory access was encountered\nAdvice follows.")


def abort():
    """As ROCm does on a bad access."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def obey(order, device):
    wait_at_the_gate()
    if order == Order.ABORT:
        abort()
    if order == Order.CRASH:
        raise IndexError("a bug")
    if order == Order.RUN_OUT_OF_MEMORY:
        torch.empty(2**54, dtype=torch.uint8, device=device)  # Past any address space.
    if order == Order.BREAK_THE_DEVICE and device.type == "cuda":
        torch._assert_async(torch.zeros((), device=device))
    elif order == Order.BREAK_THE_DEVICE:
        Staging.wait = illegal_access


class Obedient:
    def __init__(self, kernels):
        self._kernels = kernels

    def __getattr__(self, name):
        return getattr(self._kernels, name)

    def logits(self, q, q_scales, weights, cache, plan, *others):
        if os.environ.get("ABORT_IN") == plan.backend:
            abort()
        if os.environ.get("GATE_WARM_UP"):
            wait_at_the_gate()
        if weights.numel() and (order := weights.flatten()[0].item()) in tuple(Order):
            obey(order, weights.device)
        self._kernels.logits(q, q_scales, weights, cache, plan, *others)


if __name__ == "__main__":
    load = backends.load
    backends.load = lambda backend: Obedient(load(backend))
    app()
