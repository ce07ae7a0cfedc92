"""How a kernel is launched, and a count of the kernels compiled so far."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from mqa_kernels.device import Device
from mqa_kernels.recording import note_launch

_compiled: set[str] = set()
_compiled_idle: set[Hashable] = set()


@dataclass(frozen=True, kw_only=True)
class LaunchSettings:
    num_warps: int = 4
    num_stages: int = 1
    compiler_options: tuple[tuple[str, int], ...] = ()
    """Options that only one vendor's compiler takes."""


def compile_count() -> int:
    """How many kernel variants this process has compiled, or loaded from Triton's disk cache."""
    return len(_compiled)


def launch(kernel: Any, grid: int, device: Device, settings: LaunchSettings, *args: object) -> None:
    """Runs `grid` programs. An empty grid runs nothing, but still compiles the kernel.

    Callers launch every kernel that some batch could need, so that only a first call compiles.
    Every kernel must begin with `wait_for_inputs`.
    """
    if grid == 0:
        variant = (kernel, device, settings, _signature(args))
        if variant in _compiled_idle:
            return
    options = dict(settings.compiler_options)
    if device.arch.startswith("sm_") and int(device.arch[3:]) >= 90:
        options["launch_pdl"] = True
    with torch.cuda.device(device.torch_device.index if device.torch_device.type == "cuda" else -1):
        binary = kernel[(grid,)](
            *args,
            num_warps=settings.num_warps,
            num_stages=settings.num_stages,
            enable_fp_fusion=True,  # Triton 3.10 turns it off by default.
            **options,
        )
    if binary is not None:  # The interpreter compiles nothing.
        _compiled.add(binary.hash)
    if grid == 0:
        _compiled_idle.add(variant)
    else:
        note_launch(binary, grid, args)


def _signature(argument: object) -> Hashable:
    """What a compile depends on. Numbers are run-time values; constants come in dataclasses."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype
    if isinstance(argument, tuple):
        return tuple(map(_signature, argument))
    return type(argument) if isinstance(argument, int | float) else argument
