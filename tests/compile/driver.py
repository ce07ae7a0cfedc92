"""A stand-in for the GPU, under which the public API compiles its kernels and runs none."""

from contextlib import contextmanager
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from mqa_kernels import Device
from mqa_kernels.launch import launch
from tests.compile.binary import Binary, inspect
from tests.compile.chips import Chip
from tests.compile.launches import Launch


class CompileOnlyDriver:
    def __init__(self, chip):
        self.target = GPUTarget(*chip.target)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch  # Triton keeps its binaries by device.

    def get_current_stream(self, device):
        return 0


@contextmanager
def compiling_for(chip):
    """Makes CPU tensors pass for the chip's, and yields a list that gains each launch's binary.

    The driver stays afterwards: without a GPU, Triton has no other to go back to.
    """
    launched = []
    run = triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        launched.append(run(kernel, *args, warmup=True, **options))
        return launched[-1]

    triton.runtime.driver.set_active(CompileOnlyDriver(chip))
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(Device, "of", return_value=chip.device),
        # The library launches an empty grid only once for each variant.
        mock.patch("mqa_kernels.launch._compiled_idle", set()),
    ):
        yield launched


def compile_kernel(chip: Chip, recorded: Launch) -> triton.compiler.CompiledKernel:
    with compiling_for(chip) as launched:
        launch(recorded.kernel, 1, chip.device, recorded.settings, *recorded.args)
    return launched[0]


def compile_launch(chip: Chip, recorded: Launch) -> Binary:
    return inspect(compile_kernel(chip, recorded))
