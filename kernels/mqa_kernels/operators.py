"""Our functions as PyTorch operators, which fill tensors that their caller has allocated."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec

import torch

from mqa_kernels.checks import Scalar, checks_wait
from mqa_kernels.recording import Recording, is_recording, record

P = ParamSpec("P")

MAX_RECORDINGS = 2048

_SEEN_ONCE = object()
_IS_ROCM = torch.version.hip is not None
_recordings: dict[Hashable, Any] = {}
"""A `Recording`, `_SEEN_ONCE`, or None for a call that cannot be replayed."""


def operator(*mutated: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Registers `torch.ops.mqa_kernels.<name>`, which `torch.compile` calls as a whole.

    An eager call does not go through PyTorch's dispatcher, which takes longer than a launch.
    """

    def decorate(function: Callable[P, None]) -> Callable[P, None]:
        @functools.wraps(function)
        def eager(*args: P.args, **kwargs: P.kwargs) -> None:
            _call(function, args, kwargs)

        name = f"mqa_kernels::{function.__name__.removeprefix('_')}"
        registered = torch.library.custom_op(name, eager, mutates_args=mutated)
        registered.register_fake(lambda *args, **kwargs: None)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            if torch.compiler.is_compiling():
                registered(*args, **kwargs)
            else:
                _call(function, args, kwargs)

        return call

    return decorate


def replayed(function: Callable[P, None]) -> Callable[P, None]:
    """Like `operator`, for a function that `torch.compile` never meets."""
    return lambda *args, **kwargs: _call(function, args, kwargs)


def split_scalar(scalar: Scalar) -> tuple[float, torch.Tensor | None]:
    """An operator's argument has one type, so a number or a tensor takes two."""
    return (1.0, scalar) if isinstance(scalar, torch.Tensor) else (scalar, None)


def join_scalar(number: float, tensor: torch.Tensor | None) -> Scalar:
    return number if tensor is None else tensor


def forget_recordings() -> None:
    _recordings.clear()


def _call(function: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The first call of a shape is plain, the second is recorded, and later ones are replayed."""
    facts: list[Any] = [function, checks_wait(), *kwargs]
    addresses, device = [], -1
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            addresses.append(address := value.data_ptr())
            # All that Triton compiles for: the type, the alignment, and on ROCm a size of 2 GiB.
            is_small = _IS_ROCM and value.untyped_storage().nbytes() < 2**31
            device = value.get_device()
            facts += value.shape, value.stride(), value.dtype, device, address % 16, is_small
        else:
            facts += type(value), value if value.__hash__ else repr(value)
    if device < 0 or device != torch._C._cuda_getDevice() or is_recording():
        return function(*args, **kwargs)

    found = _recordings.get(key := tuple(facts), False)
    if isinstance(found, Recording):
        found.replay(addresses, torch._C._cuda_getCurrentRawStream(device))
    elif found is _SEEN_ONCE:
        args, kwargs = tuple(map(_alias, args)), {name: _alias(x) for name, x in kwargs.items()}
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        _recordings[key] = record(lambda: function(*args, **kwargs), tensors)
    else:
        function(*args, **kwargs)
        if len(_recordings) >= MAX_RECORDINGS:
            forget_recordings()
        _recordings.setdefault(key, _SEEN_ONCE)
    return None


def _alias(value: object) -> object:
    return value.detach() if isinstance(value, torch.Tensor) else value
