"""The one thread that touches the device, and the bounded queue before it."""

import dataclasses
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

import grpc
import torch

from mqa_client.wire import service_pb2 as pb
from mqa_kernels import Device
from mqa_server.errors import Cancelled, Expired, Stopping, check_limit

T = TypeVar("T")


class Plan(Protocol):
    @property
    def uploaded(self) -> object: ...


@dataclasses.dataclass(frozen=True)
class Job:
    """A checked call, ready for the device."""

    run: Callable[..., Mapping[str, torch.Tensor] | None]
    """Takes the inputs, on the device. Returns tensors by the name of their field in the reply."""
    inputs: Sequence[object] = ()
    """Tensors, dataclasses of tensors, or None."""
    plans: Sequence[Plan] = ()
    handle: pb.CacheHandle | None = None
    """The cache that must still exist when the job's turn comes."""


class Stopwatch:
    """Times the stages of one call, each from the end of the one before."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._started = self._last = time.perf_counter()

    def lap(self, stage: str) -> None:
        now = time.perf_counter()
        self.seconds[stage], self._last = now - self._last, now

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started


class Caller(NamedTuple):
    context: grpc.RpcContext
    stopwatch: Stopwatch


class Worker:
    def __init__(self, device: Device, max_queue: int) -> None:
        self._device = device.torch_device
        self._max_queue = max_queue
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="mqa-device")
        self._lock = threading.Lock()
        self._stopped = False
        self.queue_depth = 0

    def call(self, function: Callable[[], T], caller: Caller) -> T:
        """Waits for `function` to have its turn on the device's thread."""

        def turn() -> T:
            with self._lock:
                self.queue_depth -= 1
            if not caller.context.is_active():
                # A caller hangs up when its own clock says so, which may be just before ours does.
                reason = Expired if caller.context.time_remaining() < 0.1 else Cancelled
                raise reason("the caller left while the call waited")
            return function()

        with self._lock:
            if self._stopped:
                raise Stopping("the server is stopping")
            check_limit(
                "the number of waiting calls", self.queue_depth + 1, "max_queue", self._max_queue
            )
            self.queue_depth += 1
            future = self._executor.submit(turn)
        try:
            return future.result()
        finally:
            del future  # Or an error's traceback makes a cycle, which keeps a deleted cache alive.

    def run(self, job: Job, stopwatch: Stopwatch) -> dict[str, torch.Tensor]:
        """Runs a job, on the device's thread. Returns its results on the host."""
        inputs = [self._send(value) for value in job.inputs]
        for plan in job.plans:
            _ = plan.uploaded
        stopwatch.lap("copy_in")
        results = job.run(*inputs) or {}
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        stopwatch.lap("kernel")
        return {name: tensor.cpu() for name, tensor in results.items()}

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        self._executor.shutdown()

    def _send(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return value.to(self._device)
        fields = vars(value) if dataclasses.is_dataclass(value) else {}
        moved = {
            name: field.to(self._device)
            for name, field in fields.items()
            if isinstance(field, torch.Tensor) and field.device != self._device
        }
        return dataclasses.replace(value, **moved) if moved else value
