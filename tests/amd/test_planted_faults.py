"""Faults planted in branches that only AMD's chips take. An existing test must catch each."""

import re
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.conftest import EMULATED
from tests.support import ROOT

_FP4_GOLDEN = "tests/kernels/test_fp4.py::test_golden[{}-fp4_decode]"
_FP8_GOLDEN = "tests/kernels/test_logits.py::test_golden[{}-fp8_paged_{}]"
_SCALED = ("gfx950", "gfx1250")


class Plant(NamedTuple):
    archs: tuple[str, ...]
    file: str
    right: str
    wrong: str
    caught_by: str
    complaint: str = "Tensor-likes are not close"


def _flavours_confused(archs: tuple[str, ...], golden: str) -> Plant:
    return Plant(
        archs,
        "indexer/triton_backend.py",
        'path, operand = "fp8_half", torch.uint8',
        'path, operand = "fp8", device.native_fp8.dtype',
        _FP8_GOLDEN.format("triton", golden),
    )


PLANTS = {
    "fn is read as fnuz": _flavours_confused(("gfx942",), "block64"),
    "fnuz is read as fn": _flavours_confused(_SCALED, "fnuz"),
    "a query is not in the order of the MFMA's keys": Plant(
        ("gfx942",),
        "indexer/device_code/gluon_logits.py",
        "operand_order(load_codes(q, rows, head, column, CONFIG).T, LAYOUTS.order)",
        "load_codes(q, rows, head, column, CONFIG).T",
        _FP8_GOLDEN.format("gluon", "fnuz"),
    ),
    "the FP4 codes of a byte are swapped": Plant(
        _SCALED,
        "indexer/device_code/gluon_logits.py",
        "multiply_scaled(keys, key_scales,",
        "multiply_scaled(keys << 4 | keys >> 4, key_scales,",
        _FP4_GOLDEN.format("gluon"),
    ),
    "an FP4 scale is its neighbour's": Plant(
        _SCALED,
        "indexer/device_code/operands.py",
        "exponents = tl.load(scales + offsets)",
        "exponents = tl.load(scales + (offsets ^ 1))",
        _FP4_GOLDEN.format("triton"),
    ),
    "a buffer's base does not move": Plant(
        ("gfx942", *_SCALED),
        "device_code/gluon_words.py",
        "ARCH.load(start, offsets)",
        "ARCH.load(pool.to(start.dtype), offsets + block * (STRIDE // 4))",
        "tests/amd/test_selftest.py::test_a_case_passes[gluon: logits: cache offset wraps]",
        "KernelFault: .* outside a buffer's range",
    ),
}


@pytest.mark.parametrize("name", [name for name in PLANTS if EMULATED in PLANTS[name].archs])
def test_a_planted_fault_is_caught(name, tmp_path):
    plant = PLANTS[name]
    library = shutil.copytree(ROOT / "kernels/mqa_kernels", tmp_path / "mqa_kernels")
    source = (library / plant.file).read_text()
    assert source.count(plant.right) == 1
    (library / plant.file).write_text(source.replace(plant.right, plant.wrong))

    paths = f"pythonpath={tmp_path} . client"
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-o", paths]
    run = subprocess.run(
        [*command, plant.caught_by], cwd=ROOT, capture_output=True, text=True, timeout=600
    )
    assert run.returncode == pytest.ExitCode.TESTS_FAILED, run.stdout + run.stderr
    assert re.search(f"^E .*{plant.complaint}", run.stdout, re.MULTILINE), run.stdout
