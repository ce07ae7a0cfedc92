"""Repeating a call's launches without the Python that led to them.

Checking arguments, making views and finding a binary take longer than most of our kernels. All of
that depends only on shapes, strides and options, so a call that repeats them can reuse the result:
a list of launches, in which each pointer is an offset from an argument or from scratch memory.
"""

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like)
_SCRATCH_ALIGNMENT = 256
_SCRATCH = -1
"""Its address comes after those of the arguments."""
_allocate: Any = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", None)
_free: Any = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", None)
"""A CPU build of torch has neither."""

_recorder: ContextVar["_Recorder | None"] = ContextVar("recorder", default=None)
_one_at_a_time = threading.Lock()
"""A dispatch mode saves and restores global flags. Two that overlap turn `torch.compile` off."""


class _Arguments(NamedTuple):
    values: list[Any]
    pointers: list[tuple[int, int, int]]
    """Each one's place in `values`, the address that it is relative to, and its offset."""
    tuples: list[tuple[int, "_Arguments"]]

    def at(self, addresses: Sequence[int]) -> tuple[Any, ...]:
        values = self.values.copy()
        for place, base, offset in self.pointers:
            values[place] = addresses[base] + offset
        for place, inner in self.tuples:
            values[place] = inner.at(addresses)
        return tuple(values)


class Recording(NamedTuple):
    launches: list[tuple[Any, int, _Arguments]]
    scratch_bytes: int

    def replay(self, addresses: list[int], stream: int) -> None:
        """`addresses` are those of the call's tensors."""
        # A tensor would take three times as long to allocate, which is a tenth of a short call.
        scratch = self.scratch_bytes and _allocate(self.scratch_bytes, stream)
        addresses.append(scratch)
        try:
            for binary, grid, arguments in self.launches:
                binary.run(
                    grid, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None,
                    *arguments.at(addresses),
                )  # fmt: skip
        finally:
            if scratch:
                _free(scratch)  # Only later work on this stream can get it.


def record(call: Callable[[], None], tensors: Sequence[torch.Tensor]) -> Recording | None:
    """Makes the call. Returns None if it did more than make views, allocate and launch.

    `tensors` are the call's arguments, each a distinct object.
    """
    recorder = _Recorder(tensors)
    token = _recorder.set(recorder)
    try:
        with _one_at_a_time, recorder:
            call()
    finally:
        _recorder.reset(token)
    recording = Recording(recorder.launches, recorder.scratch_bytes)
    return recording if recorder.is_complete else None


def stop_recording() -> None:
    """For a call that frees memory as it goes. A replay would take all of it at once."""
    if recorder := _recorder.get():
        recorder.stop()


def is_recording() -> bool:
    return _recorder.get() is not None


def note_launch(binary: Any, grid: int, args: Sequence[object]) -> None:
    if recorder := _recorder.get():
        recorder.launches.append((binary, grid, recorder.arguments(args)))


class _Recorder(TorchDispatchMode):
    """Follows each view back to its argument. Addresses would not tell: arguments may overlap."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches: list[tuple[Any, int, _Arguments]] = []
        self.scratch_bytes = 0
        self.is_complete = True
        # Tensors hash by identity. Each has its base, and what that base's address is this time.
        self._bases = {tensor: (n, tensor.data_ptr()) for n, tensor in enumerate(tensors)}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if not self.is_complete:
            return result
        if op.overloadpacket in _ALLOCATIONS:
            self._bases[result] = (_SCRATCH, result.data_ptr() - self.scratch_bytes)
            self.scratch_bytes += result.nbytes + -result.nbytes % _SCRATCH_ALIGNMENT
        elif op.is_view and all(_is_view(view, args[0]) for view in tree_leaves(result)):
            if base := self._bases.get(args[0]):
                self._bases.update(dict.fromkeys(tree_leaves(result), base))
        else:
            self.stop()
        return result

    def stop(self) -> None:
        self.is_complete = False
        self._bases.clear()

    def arguments(self, args: Sequence[object]) -> _Arguments:
        found = _Arguments([0] * len(args), [], [])
        for place, value in enumerate(args):
            if isinstance(value, tuple):
                found.tuples.append((place, self.arguments(value)))
            elif not isinstance(value, torch.Tensor):
                found.values[place] = value
                self.is_complete &= not hasattr(value, "block_shape")  # A tensor descriptor.
            elif value not in self._bases:
                self.is_complete = False
            elif value.numel():
                base, address = self._bases[value]
                found.pointers.append((place, base, value.data_ptr() - address))
        return found


def _is_view(view: torch.Tensor, of: torch.Tensor) -> bool:
    """`reshape` and `to` count as views, but may copy."""
    return view.untyped_storage().data_ptr() == of.untyped_storage().data_ptr()
