"""Holding a result against the right one, with the tolerances of the kernels' own tests."""

from typing import NamedTuple

import torch

from mqa_kernels.device import Device
from mqa_kernels.formats.index_layout import IndexLayout

ATTENTION_TOLERANCE = 5e-3


class Accuracy(NamedTuple):
    error: float
    limit: float


EXACT = Accuracy(0.0, 0.0)


class Mismatch(Exception):
    """A result is wrong."""

    def __init__(self, message: str, accuracy: Accuracy | None = None) -> None:
        super().__init__(message)
        self.accuracy = accuracy


def logits_tolerance(device: Device, layout: IndexLayout) -> float:
    # Hopper's FP8 units accumulate with about 13 bits.
    return 1e-5 if device.arch == "cpu" or layout.fp4 else 1e-3


def expect_logits(
    what: str, actual: torch.Tensor, expected: torch.Tensor, limit: float
) -> Accuracy:
    """The same -inf mask, and every logit within `limit` of the largest."""
    actual, inside = actual.cpu().double(), expected.isfinite()
    expect_equal(f"{what}, outside the rows", actual.where(~inside, 0), expected.where(~inside, 0))
    errors = (actual - expected)[inside].abs() / expected[inside].abs().max()
    return expect_within(what, errors, limit)


def expect_attention(what: str, actual: torch.Tensor, expected: torch.Tensor) -> Accuracy:
    """Judges each row by its own norm, so that one wrong row cannot hide among right ones."""
    errors = (actual.cpu().double() - expected).flatten(1).norm(dim=1)
    relative = (errors / expected.flatten(1).norm(dim=1)).where(errors != 0, 0)
    return expect_within(what, relative, ATTENTION_TOLERANCE)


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
