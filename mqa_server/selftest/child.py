"""The process that runs the self-test's cases, one at a time, for `runner`."""

import ctypes
import os
import resource
import signal
import sys
from multiprocessing.connection import Connection

import torch

from mqa_kernels.conformance.results import DeviceLost

_PR_SET_PDEATHSIG = 1


def main(descriptor: int, parent_pid: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        # The kernel sends this when the parent dies, even if a driver call here never returns.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        return
    parent = Connection(descriptor)
    device, list_cases = parent.recv()
    if device.arch != "cpu":
        torch.cuda.set_device(device.torch_device)
    cases = list(list_cases())
    parent.send("ready")
    while True:
        try:
            parent.send(cases[parent.recv()].run(device))
        except DeviceLost as error:
            parent.send(error)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
