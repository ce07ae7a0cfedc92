"""A short self-test whose kernels go wrong on purpose, in the child process that runs them."""

import ctypes
import os
import resource
import sys

import pytest
import torch

from mqa_kernels.conformance import families, results, selftest
from tests.service.sabotage import Saboteur, one_percent_high, raising


def shorten(monkeypatch):
    """Leaves one case of each group, and gives the CPU three back ends."""
    for name in ("known_faults", "checked_variants", "timed_variants"):
        cases = getattr(families, name)
        monkeypatch.setattr(families, name, lambda device, cases=cases: cases(device)[:1])
    return Saboteur(monkeypatch, stand_ins=True)


def abort(*_):
    limit, dumps = resource.getrlimit(resource.RLIMIT_CORE), "HSA_DISABLE_COREDUMP_ON_EXCEPTION"
    os.write(2, b"noise\xff" * 10_000)
    os.write(2, f"Memory access fault; core {limit}; {dumps}={os.environ[dumps]}\n".encode())
    os.abort()


def hang(*_):
    """Holds the GIL, as a call into a driver may."""
    if path := os.environ.get("HUNG_PID_FILE"):
        with open(path, "w") as file:
            file.write(str(os.getpid()))
    ctypes.PyDLL(None).sleep(120)


def lose_device(*_):
    results._is_alive = lambda _: False
    raise RuntimeError("an illegal memory access")


FAULTS = {
    "wrong": one_percent_high,
    "nan": lambda *a: a[-1].copy_(a[-1].where(a[-1].isinf(), torch.nan)),
    "full": raising(torch.OutOfMemoryError("full")),
    "no gluon": raising(ImportError("cannot import name 'cdna3'")),
    "abort": abort,
    "abort when large": lambda *a: len(a[-1]) == 32 and abort(),
    "exit": lambda *_: os._exit(3),
    "hang": hang,
    "lose device": lose_device,
}


def spoiled_cases(faults, parent, device, backends):
    """`faults` names a fault for the logits of some back ends."""
    if os.getpid() != parent:
        if faults is None:
            sys.exit("no driver")
        saboteur = shorten(pytest.MonkeyPatch())
        for backend, fault in faults.items():
            saboteur.spoil(backend, "logits", FAULTS[fault])
        print("a child starts", file=sys.stderr)
    return selftest.cases(device, backends)
