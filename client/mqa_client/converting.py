"""A bound call with torch tensors or `out`. Plain NumPy calls pay for none of this.

A GPU copies straight to and from the link's memory, on the caller's current stream.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from time import perf_counter
from typing import Any
from weakref import finalize

import numpy as np

from mqa_client.bound import Bound
from mqa_client.calling import Offer
from mqa_client.outputs import fill, on_device
from mqa_client.wire.tensors import Array, as_array, is_torch, to_torch

_PORTABLE = 1
"""cudaHostRegisterPortable: pinned for every GPU."""


class ConvertingBound(Bound):
    def __init__(self, offer: Offer, result: Any, arguments: dict[str, Any]) -> None:
        """Later calls have the kinds and devices of this one's arguments and results."""
        super().__init__(offer, result)
        self._writers, self._readers, self._fillers = [], [], []
        self._torch_inputs = [(n, view) for n, view in self._inputs if is_torch(arguments[n])]
        self._inputs = [(n, view) for n, view in self._inputs if not is_torch(arguments[n])]
        for name, view in self._torch_inputs:
            write = _gpu_writer(view) if _is_on_gpu(arguments[name]) else _cpu_writer(name, view)
            self._writers.append((name, write))
        given = [arguments[name] for name, _ in self._torch_inputs]
        self._input_gpus = {x.device for x in given if _is_on_gpu(x)}

        results = [(name, view, getattr(result, name)) for name, view in self._results]
        self._result_gpus = {x.device for _, _, x in results if _is_on_gpu(x)}
        self._results = []
        for name, view, like in results:
            if like is arguments.get("out"):
                self._fillers.append((name, _filler(view, like)))
            else:
                self._readers.append((name, _reader(view, like)))
        self._gpu = next(iter(self._input_gpus | self._result_gpus), None)

    def write(self, arguments: dict[str, Any], fence: int, timeout: float | None) -> None:
        if self._gpu is not None and self.link.unpin is None:
            _pin(self.link, self._gpu)
        for name, write in self._writers:
            write(arguments[name])
        Bound.write(self, arguments, fence, timeout)
        if self._input_gpus:
            _wait_for(self._input_gpus)
            self._written = perf_counter()

    def read(self, arguments: dict[str, Any]) -> Any:
        result = Bound.read(self, arguments)
        fields = result.__dict__
        try:
            for name, read in self._readers:
                fields[name] = read()
            for name, fill_out in self._fillers:
                fill_out(out := arguments["out"])
                fields[name] = out
        finally:
            if self._result_gpus:  # The link's next call overwrites what they copy from.
                _wait_for(self._result_gpus)
        return result

    def take_back(self, arguments: dict[str, Any]) -> None:
        super().take_back(arguments)
        for name, view in self._torch_inputs:
            arguments[name] = on_device(view.copy(), arguments[name].device)


def _is_on_gpu(value: Any) -> bool:
    return is_torch(value) and value.is_cuda


def _wait_for(gpus: set[Any]) -> None:
    for gpu in gpus:
        sys.modules["torch"].cuda.current_stream(gpu).synchronize()


def _cpu_writer(name: str, view: Array) -> Callable[[Any], None]:
    """Torch's own copy would wake its thread pool, and a NumPy view is slow to make."""
    like, address, size = to_torch(view), view.ctypes.data, view.nbytes
    plain, dtype = type(like), like.dtype

    def write(tensor: Any) -> None:
        is_alike = type(tensor) is plain and tensor.dtype is dtype and tensor.is_cpu
        if is_alike and tensor.is_contiguous():
            ctypes.memmove(address, tensor.data_ptr(), size)
        else:
            view[...] = as_array(name, tensor)

    return write


def _gpu_writer(view: Array) -> Callable[[Any], None]:
    with sys.modules["torch"].inference_mode(False):  # Or it could be written only in that mode.
        target = to_torch(view)

    def write(tensor: Any) -> None:
        target.copy_(tensor.detach().to(target.dtype).contiguous(), non_blocking=True)

    return write


def _reader(view: Array, like: Any) -> Callable[[], Any]:
    if not is_torch(like):
        return view.copy
    device = like.device
    if not _is_on_gpu(like):
        move = to_torch if like.is_cpu else partial(on_device, device=device)
        return lambda: move(view.copy())
    upload = methodcaller("to", device, non_blocking=True, copy=True)
    if (source := to_torch(view)).is_contiguous():
        return partial(upload, source)
    # Torch would gather padded rows in pageable memory, so the padding goes to the GPU too.
    shape, strides = source.shape, source.stride()
    length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    span = source.as_strided([length], [1])
    return lambda: upload(span).as_strided(shape, strides).contiguous()


def _filler(view: Array, like: Any) -> Callable[[Any], object]:
    if not _is_on_gpu(like):
        return lambda out: fill(out, view)
    source = to_torch(view)
    return lambda out: out.copy_(source, non_blocking=True)


def _pin(link: Any, gpu: Any) -> None:
    """Until the link is closed or freed."""
    cuda, memory = sys.modules["torch"].cuda, np.frombuffer(link.bound_memory, np.uint8)
    with cuda.device(gpu):  # Or it would make a context on the first GPU.
        cuda.check_error(cuda.cudart().cudaHostRegister(memory.ctypes.data, len(memory), _PORTABLE))
    link.unpin = finalize(link, _unpin, cuda, gpu, memory, os.getpid())
    link.unpin.atexit = False


def _unpin(cuda: Any, gpu: Any, memory: Array, pid: int) -> None:
    """`memory` keeps the pages mapped until now."""
    if pid == os.getpid():
        with cuda.device(gpu):
            cuda.cudart().cudaHostUnregister(memory.ctypes.data)
