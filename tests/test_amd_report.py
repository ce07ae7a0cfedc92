"""`python -m benchmarks.amd`, on the CPU. Our functions of the same names stand in for AITER's."""

import json
import os
from unittest import mock

import pytest

from benchmarks.amd import __main__ as command
from benchmarks.amd.aiter_calls import MODULES
from benchmarks.amd.contests import entries
from benchmarks.amd.measure import measure
from mqa_kernels import Device, aiter

CPU = Device.of("cpu")


@pytest.mark.parametrize(
    "name", ["L3", "L3-fp4", "R1", "L3-select", "A4", "A7", "P2", "M3", "M4", "S2", "S5", "V1"]
)
def test_each_call_gives_the_references_answer(name):
    contest = entries(CPU, tiny=True)[name].prepare()
    results = {result["contender"]: result for result in measure(contest, "ours", CPU)}
    assert [*results] == ["torch", *(f"mqa_kernels.aiter: {call}" for call in contest.peers)]
    assert all(result.get("error", 1) < 5e-3 for result in results.values()), results


def arguments_given(workload, function):
    """To `function`, by the workload's last call of AITER."""
    spy = mock.Mock()
    *_, call = entries(CPU, tiny=True)[workload].prepare().peers.values()
    call(lambda name: spy if name == function else getattr(aiter, name))()
    return spy.call_args


def test_aiters_paged_decode_gets_a_block_size_that_it_supports():
    _, _, keys, *_ = arguments_given("A7", "pa_decode_gluon").args
    assert keys.shape[-2] in (16, 64, 1024)


def test_aiters_fp4_logits_are_not_timed_with_their_schedule():
    options = arguments_given("L3-fp4", "flydsl_pa_mqa_logits_fp4").kwargs
    assert len(options["cta_info"]) == options["total_ctas"]


def test_aiter_is_not_given_64_latent_heads_of_fp8():
    assert not entries(CPU, tiny=True)["S3"].prepare().peers


def test_a_wrong_answer_is_reported_and_not_timed():
    contest = entries(CPU, tiny=True)["A2"].prepare()
    right = contest.ours("torch")
    wrong = contest._replace(ours=lambda backend: lambda: right() * 1.01, peers={})
    *_, result = measure(wrong, "ours", CPU)
    assert "relative error of 1.0e-02" in result["failure"]
    assert "microseconds" not in result


def test_the_report_has_aiters_times_and_outlives_its_crash(tmp_path, monkeypatch):
    for name, source in {
        "unified_attention": "from mqa_kernels.aiter import unified_attention",
        "pa_decode_gluon": "import os; print('Memory access fault', flush=True); os._exit(134)",
    }.items():
        module = tmp_path / f"{MODULES[name].replace('.', '/')}.py"
        module.parent.mkdir(parents=True)
        module.write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    path = tmp_path / "report.json"
    assert command.main(["A2", "--dry-run", f"--output={path}"]) == 0
    report = json.loads(path.read_text())
    results = report["workloads"]["A2"]["results"]
    assert report["finished"]
    assert results["torch"]["microseconds"] > 0
    assert results["AITER: unified_attention"]["microseconds"] > 0
    assert results["AITER: pa_decode_gluon"] == {"failure": "did not finish"}
    assert results["the process (AITER)"] == {
        "failure": "exit status 134",
        "output": "Memory access fault\n",
    }


def test_an_unknown_workload_is_refused(capsys):
    with pytest.raises(SystemExit):
        command.main(["L9", "--dry-run"])
    assert "there is no workload L9; choose from L1 " in capsys.readouterr().err


def test_a_report_that_cannot_be_written_is_refused_before_any_work(tmp_path, capsys):
    with pytest.raises(SystemExit):
        command.main(["--dry-run", f"--output={tmp_path}/missing/report.json"])
    assert "missing/report.json: No such file or directory" in capsys.readouterr().err
