"""Comparing a result with the right one, with the tolerances of the kernels' own tests."""

from typing import NamedTuple

import torch

ROW_TOLERANCE = 5e-3


class Accuracy(NamedTuple):
    error: float
    limit: float


EXACT = Accuracy(0.0, 0.0)


class Mismatch(Exception):
    """A result is wrong."""

    def __init__(self, message: str, accuracy: Accuracy | None = None) -> None:
        super().__init__(message)
        self.accuracy = accuracy


def expect_rows(what: str, actual: torch.Tensor, expected: torch.Tensor) -> Accuracy:
    """Each row's error is a share of its own norm, so one wrong row cannot hide among the rest."""
    errors = (actual.cpu().double() - expected).flatten(1).norm(dim=1)
    relative = (errors / expected.flatten(1).norm(dim=1)).where(errors != 0, 0)
    return expect_within(what, relative, ROW_TOLERANCE)


def expect_within(what: str, errors: torch.Tensor, limit: float) -> Accuracy:
    accuracy = Accuracy(float(errors.max()), limit)
    if not accuracy.error <= limit:  # NaN fails too.
        raise Mismatch(
            f"{what}: the error is {accuracy.error:.1e}; the limit is {limit:.0e}", accuracy
        )
    return accuracy


def expect_equal(
    what: str, actual: torch.Tensor, expected: object, *, rtol: float = 0, atol: float = 0
) -> None:
    """`expected` is anything that broadcasts to `actual`."""
    actual = actual.cpu()
    right = torch.as_tensor(expected).cpu().expand_as(actual)
    if rtol or atol:
        same = torch.isclose(actual.double(), right.double(), rtol, atol)
    else:
        same = actual == right
    if not same.all():
        first = tuple((~same).nonzero()[0].tolist())
        raise Mismatch(
            f"{what}: entry {list(first)} is {actual[first].item()}; "
            f"it must be {right[first].item()}"
        )
