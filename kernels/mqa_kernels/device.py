"""What the plans need to know about a device, and which back ends can run on it."""

import os
import re
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Literal, TypeAlias

import numpy as np
import torch

from mqa_kernels.checks import Indices, check_choice
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.floats import E4M3FN, E4M3FNUZ, SmallFloat

Backend: TypeAlias = Literal["triton", "gluon", "gluon_hopper", "torch"]

GLUON_ARCHS = ("gfx942", "gfx950", "gfx1250", "sm_90")


@dataclass(frozen=True)
class Device:
    """A description of a device. Plans take one, so any GPU can be planned for on a CPU."""

    torch_device: torch.device
    name: str
    arch: str
    """`gfx942`, `sm_90` and the like, or `cpu`."""
    compute_units: int

    @staticmethod
    def of(device: torch.device | str) -> "Device":
        device = torch.device(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        return _describe(device)

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def lanes(self) -> int:
        """Threads in a warp, or wave. AMD's gfx9 family has 64, and its later ones 32."""
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def native_fp8(self) -> SmallFloat | None:
        """The FP8 flavour that the matrix units read. Kernels decode any other themselves."""
        if self.arch == "gfx942":
            return E4M3FNUZ
        if self.arch.startswith("sm_"):
            return E4M3FN if int(self.arch.removeprefix("sm_")) >= 89 else None
        return E4M3FN if self.arch in ("gfx950", "gfx1250", "cpu") else None

    @property
    def has_scaled_dot(self) -> bool:
        """Whether the matrix units read MXFP4 and its scales. Kernels dequantise it otherwise."""
        return self.arch in ("gfx950", "gfx1250")

    @property
    def backends(self) -> tuple[Backend, ...]:
        """The back ends that run here, the default first."""
        if self.arch == "gfx1250" and triton_version() < (3, 9):
            return ("torch",)  # Triton's kernels would get no WMMA, and Gluon's would not link.
        if self.arch == "sm_90":
            return ("gluon_hopper", "triton", "gluon", "torch")
        if self.arch != "cpu":
            return ("triton", "gluon", "torch") if self.arch in GLUON_ARCHS else ("triton", "torch")
        return ("torch", "triton") if is_interpreted() else ("torch",)

    def backend(self, requested: Backend | None = None) -> Backend:
        if requested is None:
            return self.backends[0]
        check_choice(f"backend on {self.torch_device}", requested, self.backends)
        return requested

    def upload(self, *arrays: Indices) -> list[torch.Tensor]:
        """Sends arrays to the device as int32, in one copy."""
        # Triton compiles anew for a pointer that is not 16-byte aligned.
        starts = [0, *accumulate(-(-array.size // 4) * 4 for array in arrays)]
        packed = np.empty(starts.pop() + 4, np.int32)
        for start, array in zip(starts, arrays, strict=True):
            packed[start : start + array.size] = array.ravel()
        sent = torch.from_numpy(packed).to(self.torch_device)
        return [
            sent[start : start + array.size].view(array.shape)
            for start, array in zip(starts, arrays, strict=True)
        ]


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def triton_version() -> tuple[int, ...]:
    import triton  # Late, because only Linux has it. ROCm's build has another package name.

    # Forks and previews add suffixes: 3.6.0+rocm7.2.0.gitba5c1517, 3.9rc1.
    return tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))


@cache
def _describe(device: torch.device) -> Device:
    if device.type == "cpu":
        return Device(device, "cpu", "cpu", os.cpu_count() or 1)
    if device.type != "cuda":
        raise InvalidArgument(f"device is {device}; it must be cpu or cuda:N (cuda:N on ROCm too)")
    gpu = torch.cuda.get_device_properties(device)
    # ROCm appends feature flags to the name: gfx942:sramecc+:xnack-
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return Device(device, gpu.name, arch, gpu.multi_processor_count)
