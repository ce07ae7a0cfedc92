"""Runs `mqa-server selftest` on an emulated card, with that command's options.

EMULATE=gfx942 python -m tests.amd.selftest --backend gluon
"""

import os
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from unittest import mock

from mqa_kernels import Backend, Device
from mqa_kernels.conformance.selftest import Case, cases
from mqa_server.cli import app
from tests.amd.emulator.driver import emulate

# On import, because the command's child process imports this module to list its cases.
emulate(os.environ["EMULATE"])


def untimed_cases(device: Device, backends: Sequence[Backend], named: str = "") -> Iterator[Case]:
    """The others capture graphs, which only a real driver can."""
    listed = cases(device, backends)
    return (case for case in listed if case.group in ("fault", "sweep") and named in case.name)


def run(*options: str, named: str = "") -> int:
    """Returns the exit status."""
    listing = partial(untimed_cases, named=named)
    with mock.patch.object(import_module("mqa_server.cli.selftest"), "cases", listing):
        return app(["selftest", "--device=cpu", *options], standalone_mode=False)


if __name__ == "__main__":
    # Run as __main__, the function would be pickled under a name that the child cannot import.
    sys.exit(import_module("tests.amd.selftest").run(*sys.argv[1:]))
