"""Every binary uses its chip well, and fits it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

from tests.compile.binary import Binary  # noqa: E402
from tests.compile.cases import ARCHS, CASES, cases_for  # noqa: E402
from tests.compile.chips import CHIPS  # noqa: E402

ROOT = Path(__file__).parents[2]
TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


def compile_for(arch):
    """In a process of its own, as this one may have Triton's interpreter switched on."""
    paths = filter(None, [str(ROOT / "kernels"), os.environ.get("PYTHONPATH")])
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.compile.report", arch, "--json"],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)},
    )
    return json.loads(printed)


def faults(chip, call, launch, binary):
    if binary.spills or binary.stack:
        yield f"spills {binary.spills} registers and has {binary.stack} bytes of stack"
    if binary.shared > chip.shared_limit:
        yield f"takes {binary.shared} bytes of shared memory; the chip has {chip.shared_limit}"
    if launch in ("narrow", "wide"):  # The kernels that read a cache and multiply.
        native = chip.matrix[call.operand]
        if not binary.matrix or not all(re.fullmatch(native, name) for name in binary.matrix):
            yield f"multiplies with {binary.matrix}, not {native}"
        if binary.load_bytes != call.load_bytes:
            yield f"loads the cache {binary.load_bytes} bytes at a time, not {call.load_bytes}"


# One test to a chip, so that nothing compiles twice however xdist shares the tests out.
@pytest.mark.parametrize("arch", ARCHS)
def test_binaries_are_native_and_fit(arch):
    if arch == "gfx1250" and TRITON_VERSION < (3, 9):
        pytest.skip(f"gfx1250 needs Triton 3.9 for WMMA; this is {triton.__version__}")
    report = compile_for(arch)
    assert list(report) == cases_for(arch)
    found = [
        f"{name} ({launch}) {fault}"
        for name, binaries in report.items()
        for launch, fields in binaries.items()
        for fault in faults(CHIPS[arch], CASES[name].call, launch, Binary(**fields))
    ]
    assert not found, "\n".join(found)
