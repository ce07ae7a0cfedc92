"""Builds of Triton other than the releases that the kernels were written for."""

import os
import subprocess
import sys

import pytest

from mqa_kernels.device import triton_version

triton = pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("version", "parsed"),
    [
        ("3.6.0", (3, 6)),
        ("3.6.0+rocm7.2.0.gitba5c1517", (3, 6)),
        ("3.7+rocm7.1", (3, 7)),
        ("3.10rc1", (3, 10)),
    ],
)
def test_a_version_may_have_a_suffix(monkeypatch, version, parsed):
    monkeypatch.setattr(triton, "__version__", version)
    assert triton_version() == parsed


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param(
            "other_architectures_are_missing",
            marks=pytest.mark.skipif(triton_version() < (3, 9), reason="gfx1250 needs Triton 3.9"),
        ),
        "hopper_is_whole",
        "hopper_does_not_import",
        "hopper_does_not_compile",
        "latent_hopper_does_not_import",
        "attention_hopper_does_not_import",
    ],
)
def test_a_broken_gluon_costs_only_its_back_end(scenario):
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.broken_gluon", scenario],
        env=os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
