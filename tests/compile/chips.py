"""The GPUs that the kernels are compiled for."""

from dataclasses import dataclass

import torch

from mqa_kernels import Device

KIB = 1024


@dataclass(frozen=True)
class Chip:
    arch: str
    target: tuple[str, str | int, int]
    """Triton's back end, its name for the architecture, and the threads in a warp."""
    shared_limit: int
    """Bytes of shared memory (LDS, on AMD) that one program may take."""
    matrix: dict[str, str]
    """For each type of operand, a pattern for the native instructions that multiply it."""

    @property
    def device(self) -> Device:
        """The chip, with its tensors in the host's memory."""
        return Device(torch.device("cpu"), self.arch, self.arch, compute_units=256)


def _on_tensor_cores(operand: str) -> str:
    return rf"(wgmma|mma)\..*\.f32\.{operand}\.{operand}(\.f32)?"


_MFMA = {"f16": r"v_mfma_f32_\w+_f16", "bf16": r"v_mfma_f32_\w+_bf16"}
_MMA = {"f16": _on_tensor_cores("f16"), "bf16": _on_tensor_cores("bf16")}

GFX942 = Chip(
    "gfx942",
    ("hip", "gfx942", 64),
    64 * KIB,
    _MFMA | {"fp8": r"v_mfma_f32_\w+_fp8_fp8", "fp4": _MFMA["bf16"]},
)
GFX950 = Chip(
    "gfx950",
    ("hip", "gfx950", 64),
    160 * KIB,
    _MFMA | {"fp8": r"v_mfma_\w+_f8f6f4", "fp4": r"v_mfma_scale_\w+_f8f6f4"},
)
GFX1250 = Chip(
    "gfx1250",
    ("hip", "gfx1250", 32),
    320 * KIB,
    {
        "f16": r"v_wmma_f32_\w+_f16",
        "bf16": r"v_wmma_f32_\w+_bf16",
        "fp8": r"v_wmma_\w+_(fp8_fp8|f8f6f4)",
        "fp4": r"v_wmma_scale_\w+_(f8f6f4|f4)",
    },
)
SM_90 = Chip(
    "sm_90",
    ("cuda", 90, 32),
    227 * KIB,
    _MMA | {"fp8": _on_tensor_cores("e4m3"), "fp4": rf"wgmma\..*\.s32\.s8\.s8|{_MMA['bf16']}"},
)
SM_80 = Chip("sm_80", ("cuda", 80, 32), 163 * KIB, _MMA | {"fp8": _MMA["f16"], "fp4": _MMA["bf16"]})

CHIPS = {chip.arch: chip for chip in (GFX942, GFX950, GFX1250, SM_90, SM_80)}
