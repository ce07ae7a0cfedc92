"""Running a check, and telling a back end's faults from the device's."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch

from mqa_kernels import Backend, Device
from mqa_kernels.conformance.compare import Accuracy, Mismatch

Check: TypeAlias = Callable[[Backend], Accuracy]
"""Runs a back end. Returns its worst error, or raises `Mismatch`."""

_MAX_REASON = 600
# Drivers, BLAS and the host's allocator have no exception type for this, only a message.
_OUT_OF_MEMORY = ("out of memory", "alloc_failed", "allocate memory")


class CheckResult(NamedTuple):
    accuracy: Accuracy | None = None
    failure: str | None = None
    """None if the check passed."""


class DeviceLost(RuntimeError):
    """The device takes no more work, as after an illegal access. The process must restart."""


def run_check(
    check: Callable[[Backend], Accuracy | None], backend: Backend, device: Device
) -> CheckResult:
    """A back end fails by a wrong answer, and by any error in compiling or launching.

    Raises:
        MemoryError: memory ran out, which says nothing about the back end.
        DeviceLost: every other back end would now fail too.
    """
    try:
        return CheckResult(check(backend))
    except Exception as error:
        return result_of_error(error, backend, device)


def result_of_error(error: Exception, subject: str, device: Device) -> CheckResult:
    """What an error in checking `subject` says about it. Raises as `run_check` does."""
    if isinstance(error, Mismatch):
        return CheckResult(error.accuracy, str(error))
    reason = _reason(error)
    if is_out_of_memory(error):
        raise MemoryError(f"memory ran out while checking {subject!r}: {reason}") from None
    if not _is_alive(device):
        raise DeviceLost(f"the device failed while checking {subject!r}: {reason}") from error
    return CheckResult(failure=reason)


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
