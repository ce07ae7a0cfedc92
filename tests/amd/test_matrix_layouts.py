"""The matrix instructions alone, against the formulas of AMD's manuals.

A product does not change if both operands list K in the same wrong order, so those orders rest on
the mixed formats of `test_plain_kernels.py`.
"""

import pytest
import torch

from tests.amd.assembled import assemble
from tests.conftest import EMULATED

pytestmark = [
    pytest.mark.sample,
    pytest.mark.skipif(EMULATED == "gfx1250", reason="it has WMMA, not MFMA"),
]

BF16, F16 = torch.bfloat16, torch.float16


def execute(chip, intrinsic, a, b, c):
    """Each argument is `[lanes, items]`: a lane's registers are a row."""
    d, lines = torch.empty_like(c), []
    kinds = {
        name: f"<{x[0].nbytes // 4} x i32>" for name, x in zip("abcd", (a, b, c, d), strict=True)
    }
    for name, kind in kinds.items():
        lines.append(f"%{name}_at = getelementptr {kind}, ptr addrspace(1) %{name}, i32 %thread")
        lines.append(f"%{name}_in = load {kind}, ptr addrspace(1) %{name}_at, align 4")
    operands = ", ".join(f"{kinds[name]} %{name}_in" for name in "abc")
    lines.append(f"%out = call {kinds['d']} @{intrinsic}({operands}, i32 0, i32 0, i32 0)")
    lines.append(f"store {kinds['d']} %out, ptr addrspace(1) %d_at, align 4")
    assemble(chip, "\n".join(lines), a=a, b=b, c=c, d=d)
    return d


def operand_registers(matrix):
    """Of A, or of B transposed: [i, k] is item k % K_L of lane i + M × (k / K_L)."""
    size, depth = matrix.shape
    per_lane = depth // (64 // size)
    i, k = torch.meshgrid(torch.arange(size), torch.arange(depth), indexing="ij")
    registers = torch.empty(64, per_lane)
    registers[i + size * (k // per_lane), k % per_lane] = matrix
    return registers


def result_registers(matrix):
    """Rows go to a lane in groups of four, and the groups go round the lanes of a column."""
    size, turns = len(matrix), 64 // len(matrix)
    i, j = torch.meshgrid(torch.arange(size), torch.arange(size), indexing="ij")
    registers = torch.empty(64, size * size // 64)
    registers[j + size * (i // 4 % turns), i % 4 + 4 * (i // (4 * turns))] = matrix
    return registers


@pytest.mark.parametrize(
    ("name", "size", "depth", "dtype"),
    [
        ("16x16x16f16", 16, 16, F16),
        ("32x32x8bf16.1k", 32, 8, BF16),
        ("16x16x32.fp8.fp8", 16, 32, None),
        ("32x32x16.fp8.fp8", 32, 16, None),
        *[("16x16x32.bf16", 16, 32, BF16), ("32x32x16.f16", 32, 16, F16)] * (EMULATED == "gfx950"),
    ],
)
def test_an_mfma_has_the_manuals_layout(chip, name, size, depth, dtype):
    (a, b), c = (
        torch.randint(-7, 8, (2, size, depth)).float(),
        torch.rand(size, size).mul(99).round(),
    )
    operands = [operand_registers(x).to(dtype or chip.device.native_fp8.dtype) for x in (a, b)]
    d = execute(chip, f"llvm.amdgcn.mfma.f32.{name}", *operands, result_registers(c))
    assert torch.equal(d, result_registers(a @ b.T + c))


def test_one_fp8_opcode_reads_fnuz_on_gfx942_and_fn_on_gfx950(chip):
    codes = torch.full((64, 8), 0x38, dtype=torch.uint8)  # 1 in fn, and 0.5 in fnuz.
    d = execute(chip, "llvm.amdgcn.mfma.f32.16x16x32.fp8.fp8", codes, codes, torch.zeros(64, 4))
    assert d.unique().tolist() == [{"gfx942": 8, "gfx950": 32}[chip.arch]]
