"""Kernels made wrong on purpose."""

from collections import Counter
from types import SimpleNamespace

from mqa_kernels import Device, operators
from mqa_kernels.attention import backends as attention_backends
from mqa_kernels.indexer import backends as indexer_backends
from mqa_kernels.latent import backends as latent_backends
from mqa_kernels.planning.batch import Batch

FUNCTIONS = {
    indexer_backends: ("logits", "mask", "top_k", "write"),
    attention_backends: ("attend", "write"),
    latent_backends: ("dense", "sparse"),
}


class _Forgetful(dict):
    """A replayed call would not reach the back end."""

    def get(self, key, default=None):
        return default


class Saboteur:
    """Counts each back end's launches, and spoils some. With `stand_ins`, the CPU has two more
    back ends, which are copies of torch: the interpreter would take seconds for each check."""

    def __init__(self, monkeypatch, *, stand_ins):
        self.launches, self._faults = Counter(), {}
        monkeypatch.setattr(operators, "_recordings", _Forgetful())
        if stand_ins:
            monkeypatch.setattr(Batch, "runs_kernels", False)
            monkeypatch.setattr(Device, "backends", ("triton", "gluon", "torch"))
        for module, names in FUNCTIONS.items():

            def load(backend, real=module.load, names=names):
                kernels = real("torch" if stand_ins else backend)
                return SimpleNamespace(**{n: self._watched(backend, kernels, n) for n in names})

            monkeypatch.setattr(module, "load", load)

    def spoil(self, backend, function, fault):
        """`fault` takes the function's arguments, after it has run."""
        self._faults[backend, function] = fault

    def mend(self):
        self._faults.clear()

    def _watched(self, backend, kernels, name):
        def run(*arguments, **options):
            self.launches[backend] += 1
            getattr(kernels, name)(*arguments, **options)
            if fault := self._faults.get((backend, name)):
                fault(*arguments)

        return run


def one_percent_high(*arguments):
    """For logits."""
    arguments[-1].mul_(1.01)


def raising(error):
    def fault(*_):
        raise error

    return fault
