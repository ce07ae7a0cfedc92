"""Stands in for ROCm's driver. Triton compiles and launches as it would for the card."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.runtime.cache import get_cache_manager

from tests.amd.emulator.program import Program
from tests.compile.chips import CHIPS, Chip
from tests.compile.driver import CompileOnlyDriver

_COMPUTE_UNITS = 8
"""Plans fill the compute units. With few, even a short row takes many turns of a kernel's loop."""
_MAX_THREADS = 1024


@cache
def emulate(arch: str) -> None:
    """From now on, CPU tensors pass for this chip's, and kernels on them are executed."""
    chip = CHIPS[arch]
    device = replace(chip.device, name=f"an emulated {arch}", compute_units=_COMPUTE_UNITS)
    triton.runtime.driver.set_active(_Driver(chip))
    for name, stand_in in {
        "mqa_kernels.device._describe": lambda _: device,
        # Otherwise the host would plan for CPU tensors, and the planning kernels would not run.
        "mqa_kernels.planning.batch.is_interpreted": lambda: True,
        "torch.cuda.set_device": lambda _: None,
        "torch.cuda.synchronize": lambda _=None: None,  # A launch has ended when it returns.
    }.items():
        mock.patch(name, stand_in).start()


class _Driver(CompileOnlyDriver):
    def __init__(self, chip: Chip) -> None:
        super().__init__(chip)
        self.launcher_cls = _Launcher
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": chip.shared_limit},
            # The launcher loads the IR, so the binary has no module, function or registers.
            load_binary=lambda *binary: (None, None, 0, 0, _MAX_THREADS),
        )


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._source, self._metadata = source, metadata

    @cached_property
    def _program(self) -> Program:
        metadata = self._metadata
        ir = Path(get_cache_manager(metadata.hash).get_file(f"{self._source.name}.llir"))
        chip = CHIPS[metadata.target.arch]
        return Program(ir.read_text(), chip, metadata.num_warps, metadata.shared)

    def __call__(self, x: int, y: int, z: int, *rest: object) -> None:
        if x * y * z == 0:
            return
        signature = self._source.signature
        values = rest[-len(signature) :]  # A stream, a function, metadata and hooks come first.
        arguments = {}
        for (name, kind), value in zip(signature.items(), values, strict=True):
            arguments.update(_run_time_arguments(name, kind, value))
        # Triton appends two pointers to scratch memory. A kernel that used either would fault.
        self._program.run((x, y, z), arguments | {"scratch": None, "profile": None})


def _run_time_arguments(name: str, kind: Any, value: Any) -> Iterator[tuple[str, object]]:
    """Tuples are flattened, and constants left out."""
    if isinstance(kind, tuple):
        for field, *member in zip(getattr(kind, "_fields", range(len(kind))), kind, value):  # noqa: B905
            yield from _run_time_arguments(f"{name}.{field}", *member)
    elif kind != "constexpr":
        yield name, value
