"""The check of graph replay. Some ROCm releases replay a graph with stale arguments."""

from collections.abc import Callable
from functools import partial

import torch

from mqa_kernels import Device
from mqa_kernels.conformance.compare import EXACT, Accuracy, expect_equal
from mqa_kernels.graphs import capturing

_SIZE = 4096
_LAUNCHES = 16
_ROUNDS = 8


def check_graph_replay(device: Device) -> Accuracy:
    """Replays two graphs alternately, with new inputs each time. `device` must be the current GPU.

    Like the server's, they copy from pinned memory, launch kernels and copy back. Other launches
    run between the replays, so that they can overwrite arguments that a graph failed to keep.
    """
    given, result = torch.zeros((2, _SIZE), dtype=torch.int32, pin_memory=True)
    stream = torch.cuda.Stream(device.torch_device)

    def run(step: int) -> None:
        numbers = given.to(device.torch_device, non_blocking=True)
        for launch in range(_LAUNCHES):
            numbers = numbers.flip(0) + step * launch
        result.copy_(numbers, non_blocking=True)

    runs: dict[int, Callable[[], None]] = {3: partial(run, 3)}
    runs[3]()  # Loading a kernel cannot be captured.
    for step in (5, 7):
        with capturing(stream) as graph:
            run(step)
        runs[step] = graph.replay
    for number, (step, launch) in enumerate([*runs.items()] * _ROUNDS):
        torch.cuda.synchronize()
        given.copy_(torch.arange(_SIZE) * (number + 1))
        launch()
        torch.cuda.synchronize()
        right = given + step * sum(range(_LAUNCHES))
        expect_equal("a graph's replay with new inputs", result, right)
    return EXACT
