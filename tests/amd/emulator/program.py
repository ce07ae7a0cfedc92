"""One kernel, loaded and ready to launch."""

import ctypes
import re
import struct
from collections.abc import Mapping
from pathlib import Path

import torch

from tests.amd.emulator import toolchain
from tests.amd.emulator.lowering import lower
from tests.compile.chips import Chip

_ADDRESS_BITS = 48


class KernelFault(Exception):
    """The kernel did what would crash a card, or give a wrong answer only now and then."""


class _Launch(ctypes.Structure):
    """Mirrored in runtime/workgroup.h."""

    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("arguments", ctypes.c_char_p),
        ("tensors", ctypes.c_char_p),
        ("tensor_count", ctypes.c_uint32),
        ("grid", ctypes.c_uint32 * 3),
        ("waves", ctypes.c_uint32),
        ("lanes", ctypes.c_uint32),
        ("lds_bytes", ctypes.c_uint32),
        ("chip", ctypes.c_uint32),
        ("fault_line", ctypes.c_uint32),
        ("fault", ctypes.c_char * 256),
    )


class Program:
    def __init__(self, ir: str, chip: Chip, waves: int = 1, lds_bytes: int = 0) -> None:
        lowered = lower(ir, lambda symbol: hasattr(toolchain.runtime(), symbol))
        self._ir, self._parameters = ir, lowered.parameters
        self._library = toolchain.load_kernel(lowered.ir)
        self._settings = {
            "kernel": ctypes.cast(self._library.enter, ctypes.c_void_p),
            "waves": waves,
            "lanes": chip.device.lanes,
            "lds_bytes": lds_bytes,
            "chip": int(chip.arch.removeprefix("gfx")),
        }

    def run(self, grid: tuple[int, int, int], arguments: Mapping[str, object]) -> None:
        """A pointer is given as a tensor or None. The names are for the message of a fault."""
        slots, extents, names = [], [], []
        for kind, (name, value) in zip(self._parameters, arguments.items(), strict=True):
            if isinstance(value, torch.Tensor):
                extents.append(struct.pack("QQ", *_extent(value)))
                names.append(name)
                value = len(names) << _ADDRESS_BITS | value.data_ptr()
            slots.append(_slot(kind, value))
        launch = _Launch(
            arguments=b"".join(slots),
            tensors=b"".join(extents),
            tensor_count=len(extents),
            grid=grid,
            **self._settings,
        )
        run = toolchain.runtime().run
        run.restype = ctypes.c_bool
        if not run(ctypes.byref(launch)):
            message = re.sub(r"#(\d+)", lambda n: repr(names[int(n[1])]), launch.fault.decode())
            raise KernelFault(f"{self._source_of(launch.fault_line)}: {message}")

    def _source_of(self, ir_line: int) -> str:
        """The Python line that an instruction came from, and its callers."""

        def field(node: str, name: str) -> str | None:
            found = re.search(rf'^!{node} = .*\b{name}: [!"]?([^,")]+)', self._ir, re.MULTILINE)
            return found and found[1]

        debug = re.search(r"!dbg !(\d+)", self._ir.splitlines()[ir_line - 1])
        places, location = [], debug and debug[1]
        while location:
            file = field(field(field(location, "scope"), "file"), "filename")
            places.append(f"{Path(file).name}:{field(location, 'line')}")
            location = field(location, "inlinedAt")
        return " from ".join(places) or f"line {ir_line} of the IR"


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """From a view's first element to its last, not its whole storage."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    span = (last + 1) * tensor.itemsize if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + span


def _slot(kind: str, value: object) -> bytes:
    if kind == "float":
        return bytes(ctypes.c_float(value)).ljust(8, b"\0")
    if kind != "ptr" and not re.fullmatch(r"i\d+", kind):
        raise TypeError(f"the emulator takes no argument of type {kind}")
    return bytes(ctypes.c_uint64(value or 0))
