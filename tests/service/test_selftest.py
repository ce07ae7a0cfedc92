import json
from itertools import islice

import pytest
import torch
from typer.testing import CliRunner

from mqa_kernels import Device
from mqa_kernels.conformance import selftest, sweep, verdicts
from mqa_server.cli import app
from tests.service.sabotage import Saboteur, one_percent_high, raising


@pytest.fixture
def run(tmp_path):
    def run(*flags):
        path = tmp_path / "report.json"
        result = CliRunner().invoke(app, ["selftest", f"--output={path}", *flags])
        return result, json.loads(path.read_text())

    return run


@pytest.fixture
def saboteur(monkeypatch):
    """Also cuts the self-test down to one case of each group."""
    for name in ("known_faults", "checked_variants", "timed_variants"):
        cases = getattr(selftest, name)
        monkeypatch.setattr(selftest, name, lambda device, cases=cases: islice(cases(device), 1))
    return Saboteur(monkeypatch, stand_ins=True)


def statuses(report, backend):
    return [case["status"] for case in report["cases"] if case["backend"] == backend]


def test_a_cpu_passes_and_the_report_has_every_case(run):
    result, report = run("--device=cpu", "--backend=torch")
    assert result.exit_code == 0, result.output
    cases = report["cases"]
    assert f"PASSED: {len(cases)} of {len(cases)}" in result.output
    assert (report["version"], report["passed"], report["backends"]) == (1, True, ["torch"])
    assert (report["device"]["arch"], report["versions"]["torch"]) == ("cpu", torch.__version__)
    assert len({case["name"] for case in cases}) == len(cases)
    assert {case["group"] for case in cases} == {"fault", "sweep", "timed"}
    assert all(case["error"] <= case["limit"] for case in cases)
    for speed in (case["speed"] for case in cases if case["group"] == "timed"):
        rate = speed["bytes"] / speed["microseconds"] * 1e6
        share = rate / report["device"]["read_bytes_per_second"]
        assert speed["bandwidth_share"] == pytest.approx(share)


def test_a_wrong_kernel_fails_and_is_not_timed(run, saboteur):
    saboteur.spoil("torch", "logits", one_percent_high)
    result, report = run("--device=cpu")
    assert (result.exit_code, report["passed"]) == (1, False)
    assert statuses(report, "torch") == ["failed"] * 4
    assert statuses(report, "gluon") == statuses(report, "triton") == ["passed"] * 2
    assert not any(case["speed"] for case in report["cases"])
    assert "torch: logits: cache offset wraps: the logit from block 254201" in result.output


def test_nan_still_makes_valid_json(run, saboteur):
    saboteur.spoil("gluon", "logits", lambda *a: a[-1].copy_(a[-1].where(a[-1].isinf(), torch.nan)))
    case = run("--device=cpu", "--backend=gluon")[1]["cases"][-1]
    assert (case["status"], case["error"], case["limit"]) == ("failed", None, 1e-5)


def test_a_case_without_memory_neither_passes_nor_fails(run, saboteur):
    saboteur.spoil("torch", "logits", raising(torch.OutOfMemoryError("full")))
    result, report = run("--device=cpu", "--backend=torch")
    assert (result.exit_code, statuses(report, "torch")) == (1, ["no_memory"] * 3)


def test_a_lost_device_still_leaves_a_report(run, saboteur, monkeypatch):
    saboteur.spoil("gluon", "logits", raising(RuntimeError("an illegal memory access")))
    monkeypatch.setattr(verdicts, "_is_alive", lambda _: False)
    result, report = run("--device=cpu")
    assert (result.exit_code, statuses(report, "triton")) == (1, ["passed"])
    assert "cache offset wraps: the device failed while checking 'gluon'" in report["stopped_by"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--backend=gluon", "backend on cpu is 'gluon'"),
        ("--device=cuda:99", "device is 'cuda:99'"),
        ("--output=missing/report.json", "directory that can be written"),
    ],
)
def test_a_bad_flag_is_explained_before_any_work(flag, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["selftest", "--device=cpu", flag])
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert message in result.output


def test_an_mi300x_is_timed_in_its_own_flavour_and_checked_in_large_pools():
    device = Device(torch.device("cpu"), "MI300X", "gfx942", 304)
    assert sweep.timed_variants(device)[0].layout.format == "fp8_e4m3fnuz"
    large = {v.family for v in sweep.checked_variants(device) if v.placement == "large_pool"}
    assert large == {"indexer", "attention", "write"}


@pytest.mark.gpu
def test_a_gpu_passes_on_every_back_end(run):
    result, report = run("--device=cuda:0")
    assert result.exit_code == 0, result.output
    timed = {case["backend"] for case in report["cases"] if case["speed"]}
    assert timed == set(report["backends"]) - {"torch"}
