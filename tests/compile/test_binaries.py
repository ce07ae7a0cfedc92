"""Every binary uses its chip well, and fits it. `make test-compile` runs these."""

import re

import pytest

from tests.compile.cases import ARCHS, cases_for
from tests.compile.chips import CHIPS
from tests.compile.driver import compile_launch


def faults(chip, launch, binary):
    if binary.spills or binary.stack:
        yield f"spills {binary.spills} registers and has {binary.stack} bytes of stack"
    if binary.shared > chip.shared_limit:
        yield f"takes {binary.shared} bytes of shared memory; the chip has {chip.shared_limit}"
    if not launch.reads_cache:
        return
    native = chip.matrix[launch.operand]
    if not binary.matrix or not all(re.fullmatch(native, name) for name in binary.matrix):
        yield f"multiplies with {binary.matrix}, not {native}"
    if (binary.load_bytes or 0) < launch.load_bytes:
        yield f"loads the cache {binary.load_bytes} bytes at a time, not {launch.load_bytes}"
    wants_buffers = chip.device.is_amd and launch.backend == "gluon" and launch.tile_within_block
    if wants_buffers and binary.pointer_loads:
        yield f"has {binary.pointer_loads} loads of the cache that are not buffer loads"


@pytest.mark.parametrize(
    ("arch", "name"), [(arch, name) for arch in ARCHS for name in cases_for(arch)]
)
def test_a_binary_is_native_and_fits(arch, name):
    chip, launch = CHIPS[arch], cases_for(arch)[name]
    found = list(faults(chip, launch, compile_launch(chip, launch)))
    assert not found, "; ".join(found)
