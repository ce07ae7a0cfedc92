"""Runs a few lines of LLVM IR, for what Triton cannot be made to emit."""

import re

from tests.amd.emulator.program import Program


def assemble(chip, body, waves=1, lds_bytes=0, **tensors):
    """`body` has `%thread`, and a pointer named after each tensor. A call may span lines."""
    joined = re.sub(r"(?<=[(,])\n +", " ", body)
    lines = ["%thread = call i32 @llvm.amdgcn.workitem.id.x()", *joined.splitlines(), "ret void"]
    indented = [
        line if line.endswith(":") else f"  {line}" for line in map(str.strip, lines) if line
    ]
    parameters = ", ".join(f"ptr addrspace(1) %{name}" for name in tensors)
    ir = "\n".join([f"define amdgpu_kernel void @test({parameters}) {{", *indented, "}"])
    Program(ir, chip, waves, lds_bytes).run((1, 1, 1), tensors)
