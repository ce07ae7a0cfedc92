"""The self-test's sweep of variants and its known faults, offsets past 4 GiB among them."""

import json

import pytest

from mqa_kernels import Device
from tests.amd import selftest

DEVICE = Device.of("cpu")


@pytest.mark.parametrize("case", [*selftest.untimed_cases(DEVICE, ["triton", "gluon"])], ids=str)
def test_a_case_passes(case):
    """A check raises `Mismatch` if its error is over the limit."""
    error, limit = case.check().accuracy
    assert error <= limit


def test_the_command_runs_its_cases_in_a_child_process_and_reports_them(chip, tmp_path):
    path = tmp_path / "report.json"
    assert selftest.run(f"--output={path}", named="logits: cache offset wraps") == 0
    report = json.loads(path.read_text())
    assert report["device"]["arch"] == chip.arch
    assert [case["backend"] for case in report["cases"]] == ["triton", "gluon", "torch"]
