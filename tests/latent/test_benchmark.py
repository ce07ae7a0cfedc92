import re

import pytest

from benchmarks import latent


def test_a_dry_run_checks_and_times_the_chosen_workloads(capsys):
    names = ["M3", "M4", "S1", "S5", "V1", "D2"]
    latent.main([*names, "--dry-run"])
    assert re.findall(r"^\| (\w\d) \|", capsys.readouterr().out, re.MULTILINE) == names


@pytest.mark.interpreter
def test_a_back_end_can_be_run_alone(capsys):
    latent.main(["S1", "--dry-run", "--backend=triton"])
    assert "| Work | triton | mqa_kernels.flash_mla |" in capsys.readouterr().out


def test_an_unknown_workload_is_refused(capsys):
    with pytest.raises(SystemExit):
        latent.main(["M9"])
    assert "there is no workload M9; choose from M1 " in capsys.readouterr().err
