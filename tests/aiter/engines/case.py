"""A call, its tensors and what it must return."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch

from tests.support import assert_logits

CASES = {}
UNDEFINED = torch.nan


def case(**variants):
    """Adds a function to `CASES`, once for each named tuple of arguments."""

    def register(function):
        name = f"{function.__module__.rpartition('.')[2]}-{function.__name__}"
        named = {f"{name}-{key}": partial(function, *args) for key, args in variants.items()}
        CASES.update(named or {name: function})
        return function

    return register


def exact(actual, expected, _):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def close_logits(actual, expected, result):
    # Hopper's FP8 units accumulate with about 13 bits.
    tolerance = 1e-5 if result.is_cpu else 1e-3
    assert_logits(actual, expected, tolerance + 2**-8 * (result.dtype == torch.bfloat16))


class Case(NamedTuple):
    call: Callable
    """Takes the tensors as attributes, and returns the results or the buffers that it filled."""
    tensors: dict[str, torch.Tensor]
    """Whole allocations. `call` makes the engine's views of them."""
    expected: list[torch.Tensor]
    compare: Callable = exact

    def on(self, device):
        return SimpleNamespace(**{n: x.to(device, copy=True) for n, x in self.tensors.items()})

    def defined(self, results):
        """Each result in float64, with 0 wherever it is undefined."""
        results = [results] if isinstance(results, torch.Tensor) else results
        assert [x.shape for x in results] == [x.shape for x in self.expected]
        pairs = zip(results, self.expected, strict=True)
        return [x.cpu().double().masked_fill(wanted.double().isnan(), 0) for x, wanted in pairs]

    def check(self, results):
        results = [results] if isinstance(results, torch.Tensor) else results
        for compared in zip(*map(self.defined, (results, self.expected)), results, strict=True):
            self.compare(*compared)
