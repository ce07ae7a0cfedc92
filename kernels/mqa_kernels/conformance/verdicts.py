"""Running a check, and telling a back end's faults from the device's."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch

from mqa_kernels.conformance.compare import Accuracy, Mismatch
from mqa_kernels.device import Backend, Device

Check: TypeAlias = Callable[[Backend], Accuracy]
"""Runs a back end. Returns its worst error, or raises `Mismatch`."""

_MAX_REASON = 600
# Only torch's GPU allocator has a type for this. Drivers, BLAS and the host's allocator have words.
_OUT_OF_MEMORY = ("out of memory", "alloc_failed", "allocate memory")


class Verdict(NamedTuple):
    accuracy: Accuracy | None = None
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None


class DeviceLost(RuntimeError):
    """The device takes no more work, as after an illegal access. The process must restart."""


def judge(check: Check, backend: Backend, device: Device) -> Verdict:
    """A back end fails by a wrong answer, and by any error in compiling or launching.

    Raises:
        MemoryError: memory ran out, which says nothing about the back end.
        DeviceLost: every other back end would now fail too.
    """
    try:
        return Verdict(check(backend))
    except Exception as error:
        return verdict_on(error, repr(backend), device)


def verdict_on(error: Exception, subject: str, device: Device) -> Verdict:
    """What an error in checking `subject` says about it. Raises as `judge` does."""
    if isinstance(error, Mismatch):
        return Verdict(error.accuracy, str(error))
    reason = _reason(error)
    if is_out_of_memory(error):
        raise MemoryError(f"memory ran out while checking {subject}: {reason}") from None
    if not _is_alive(device):
        raise DeviceLost(f"the device failed while checking {subject}: {reason}") from error
    return Verdict(failure=reason)


def _reason(error: Exception) -> str:
    text, half = " ".join(f"{type(error).__name__}: {error}".split()), _MAX_REASON // 2
    # A compiler quotes the source first, and says what is wrong last.
    return text if len(text) <= _MAX_REASON else f"{text[:half]} … {text[-half:]}"


def is_out_of_memory(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or any(words in str(error).lower() for words in _OUT_OF_MEMORY)
        or is_out_of_memory(error.__cause__ or error.__context__)
    )


def _is_alive(device: Device) -> bool:
    try:
        if device.arch != "cpu":
            torch.cuda.synchronize(device.torch_device)
    except RuntimeError:
        return False
    return True
