import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
import torch
from typer.testing import CliRunner

from mqa_client import Client
from mqa_kernels import Device
from mqa_kernels.conformance import families, selftest
from mqa_kernels.conformance.compare import Mismatch
from mqa_server.cli import app
from mqa_server.selftest.report import Report, Result
from tests.service.sabotage import Saboteur, raising
from tests.service.selftest_cases import FAULTS, shorten, spoiled_cases
from tests.service.support import index_call, keys_with_logits

COMMAND = sys.modules["mqa_server.cli.selftest"]
FIRST = "logits: cache offset wraps"


@pytest.fixture
def run(tmp_path):
    def run(*flags):
        path = tmp_path / "report.json"
        result = CliRunner().invoke(app, ["selftest", f"--output={path}", *flags])
        return result, json.loads(path.read_text())

    return run


@pytest.fixture
def spoil(monkeypatch):
    shorten(monkeypatch)
    return lambda faults: monkeypatch.setattr(
        COMMAND, "cases", partial(spoiled_cases, faults, os.getpid())
    )


def statuses(report, backend):
    return [case["status"] for case in report["cases"] if case["backend"] == backend]


@pytest.mark.xdist_group("selftest")
def test_a_cpu_passes_and_the_report_has_every_case(cpu_selftest):
    result, report = cpu_selftest
    assert result.exit_code == 0, result.output
    cases = report["cases"]
    assert [check["name"] for check in report["device_checks"]] == ["read bandwidth"]
    assert f"PASSED: {len(cases) + 1} of {len(cases) + 1}" in result.output
    assert "Triton: not in use.\nGraph replay: not checked." in result.output
    assert (report["version"], report["passed"], report["backends"]) == (1, True, ["torch"])
    assert (report["device"]["arch"], report["versions"]["torch"]) == ("cpu", torch.__version__)
    assert (report["finished"], report["running"]) == (True, None)
    assert len({case["name"] for case in cases}) == len(cases)
    assert {case["group"] for case in cases} == {"fault", "sweep", "timed"}
    assert {case["backend"] for case in cases} == {"torch"}
    families = {(case["group"], case["name"].split(":")[0]) for case in cases}
    assert {(g, name) for g in ("fault", "sweep") for name in ("latent", "sparse")} <= families
    assert {("timed", "decode, latent"), ("timed", "prefill, latent")} <= families
    assert not [case["name"] for case in cases if "Layout(" in case["name"]]
    assert all(case["error"] <= case["limit"] for case in cases)
    for speed in (case["speed"] for case in cases if case["group"] == "timed"):
        rate = speed["bytes"] / speed["microseconds"] * 1e6
        share = rate / report["device"]["read_bytes_per_second"]
        assert speed["bandwidth_share"] == pytest.approx(share)


def test_a_wrong_kernel_fails_and_is_not_timed(run, spoil):
    spoil({"torch": "wrong"})
    result, report = run("--device=cpu")
    assert (result.exit_code, report["passed"]) == (1, False)
    assert statuses(report, "torch") == ["failed"] * 4
    assert statuses(report, "gluon") == statuses(report, "triton") == ["passed"] * 2
    assert not any(case["speed"] for case in report["cases"])
    assert "torch: logits: cache offset wraps: the logit from block 254201" in result.output
    assert result.output.count("a child starts") == 1


def test_nan_no_memory_and_a_missing_gluon_each_cost_one_back_end(run, spoil):
    spoil({"triton": "nan", "gluon": "no gluon", "torch": "full"})
    result, report = run("--device=cpu")
    last = {case["backend"]: case for case in report["cases"]}
    assert [last["triton"][key] for key in ("status", "error", "limit")] == ["failed", None, 1e-5]
    assert last["gluon"]["failure"] == "ImportError: cannot import name 'cdna3'"
    assert (result.exit_code, statuses(report, "torch")) == (1, ["no_memory"] * 4)


def test_a_server_serves_without_a_gluon_that_does_not_import(serve, monkeypatch):
    Saboteur(monkeypatch, stand_ins=True).spoil("gluon", "logits", FAULTS["no gluon"])
    monkeypatch.setattr(Device, "backends", ("gluon", "triton", "torch"))
    with serve() as server, Client(server.address) as client:
        index = client.create_index_cache("index", layers=1, num_blocks=2)
        index.write(layer=0, keys=keys_with_logits(1, 2, 3), slots=range(3))
        result = index.logits(**index_call())
        assert (result.backend, result.logits.tolist()) == ("triton", [[1, 2, 3]])
        [exclusion] = client.info().exclusions
        assert (exclusion.backend, "ImportError" in exclusion.reason) == ("gluon", True)


@pytest.mark.parametrize(
    ("fault", "crash", "words"),
    [
        ("abort", ("signal", "SIGABRT", None), "killed by SIGABRT"),
        ("exit", ("exit", None, 3), "exited with status 3"),
        ("lose device", ("device_lost", None, None), "an illegal memory access"),
    ],
)
def test_a_crash_is_one_failed_case_and_the_run_goes_on(run, spoil, fault, crash, words):
    spoil({"triton": fault})
    result, report = run("--device=cpu", "--backend=triton", "--backend=gluon")
    assert (result.exit_code, report["finished"], report["stopped_by"]) == (1, True, None)
    assert statuses(report, "triton") == ["failed"] * 2
    assert statuses(report, "gluon") == ["passed"] * 2
    case = report["cases"][0]
    assert (case["name"], case["backend"], words in case["failure"]) == (FIRST, "triton", True)
    assert tuple(case["crash"][key] for key in ("kind", "signal", "exit_code")) == crash
    assert result.output.count("a child starts") == 3


def test_an_abort_in_a_timed_case_gives_its_back_end_and_its_last_words(run, spoil):
    spoil({"torch": "abort when large"})
    report = run("--device=cpu", "--backend=torch")[1]
    [case] = [case for case in report["cases"] if case["status"] != "passed"]
    assert (case["group"], case["name"][:7], case["backend"]) == ("timed", "prefill", "torch")
    said = "Memory access fault; core (0, 0); HSA_DISABLE_COREDUMP_ON_EXCEPTION=1"
    assert case["failure"].endswith(said)
    assert said in case["crash"]["stderr"]
    assert "in mqa_logits" in case["crash"]["stderr"]


def test_a_hang_is_a_failed_case_that_shows_where(run, spoil):
    spoil({"gluon": "hang"})
    report = run("--device=cpu", "--backend=gluon", "--case-seconds=5")[1]
    case = report["cases"][0]
    assert (report["finished"], case["status"], case["crash"]["kind"]) == (True, "failed", "hang")
    assert "in hang" in case["crash"]["stderr"]


def test_a_child_that_cannot_start_stops_the_run(run, spoil):
    spoil(None)
    result, report = run("--device=cpu")
    assert (result.exit_code, report["finished"], report["cases"]) == (1, False, [])
    assert "exited with status 1: no driver" in report["stopped_by"]


HANGING = """
import os, sys
from functools import partial
import pytest
from mqa_server.cli import app
from tests.service.selftest_cases import shorten, spoiled_cases
shorten(pytest.MonkeyPatch())
command = sys.modules["mqa_server.cli.selftest"]
command.cases = partial(spoiled_cases, {"gluon": "hang"}, os.getpid())
app()
"""


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux kills a child with its parent")
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_names_its_case_and_leaves_no_child(tmp_path, stop):
    path, pid, log = (tmp_path / name for name in ("report.json", "pid", "stderr"))
    command = [sys.executable, "-c", HANGING, "selftest", "--device=cpu", f"--output={path}"]
    env = os.environ | {"HUNG_PID_FILE": str(pid), "PYTHONPATH": os.pathsep.join(sys.path)}
    with log.open("w") as stderr, subprocess.Popen(command, env=env, stderr=stderr) as parent:
        try:
            wait_until(lambda: pid.exists() and pid.read_text())
        finally:
            parent.send_signal(stop)
    wait_until(lambda: has_ended(int(pid.read_text())))
    report = json.loads(path.read_text())
    assert (report["passed"], report["finished"]) == (False, False)
    assert report["running"] == {"group": "fault", "name": FIRST, "backend": "gluon"}
    assert statuses(report, "triton") == ["passed"]
    assert log.read_text().endswith(f"] gluon: {FIRST}\n")


@pytest.mark.parametrize("device", ["auto", "gpu", "cpu"])
def test_a_gpu_that_is_not_seen_fails_unless_the_cpu_was_asked_for(run, spoil, monkeypatch, device):
    spoil({})
    monkeypatch.setattr(COMMAND, "unseen_gpu", lambda: "/dev/kfd exists")
    result, report = run(f"--device={device}", "--backend=triton")
    assert (result.exit_code == 0) == report["passed"] == (device == "cpu")
    assert ("/dev/kfd exists" in (report["stopped_by"] or "")) == (device != "cpu")


def test_a_gpus_first_case_is_graph_replay(monkeypatch):
    monkeypatch.setattr(selftest, "check_graph_replay", raising(Mismatch("a stale input")))
    case = next(selftest.cases(Device(torch.device("cpu"), "MI300X", "gfx942", 304), ["triton"]))
    outcome = case.run(Device.of("cpu"))
    assert (case.name, case.backend) == ("graph replay", None)
    assert (outcome.status, outcome.failure) == ("failed", "a stale input")


def test_the_report_has_the_full_version_of_a_fork_of_triton(tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.7.1")
    package = tmp_path / "triton_rocm-3.7.1+rocm7.2.git1234.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: triton-rocm\nVersion: 3.7.1+rocm7.2.git1234\n")
    (package / "top_level.txt").write_text("triton\n")
    monkeypatch.syspath_prepend(tmp_path)
    versions = Report(Device.of("cpu"), ["triton"]).document()["versions"]
    assert versions["triton"] == "3.7.1+rocm7.2.git1234"
    assert "triton-rocm 3.7.1+rocm7.2.git1234" in versions["triton_packages"]


def test_a_report_goes_through_a_link_and_does_not_replace_a_pipe(tmp_path):
    link, target, pipe = (tmp_path / name for name in ("link", "target", "pipe"))
    link.symlink_to(target)
    os.mkfifo(pipe)
    for path in (link, pipe):
        Report(Device.of("cpu"), []).save(path)
    assert (link.is_symlink(), pipe.is_fifo()) == (True, True)
    assert json.loads(target.read_text())["finished"] is False


def test_a_report_that_cannot_be_replaced_is_written_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(type(tmp_path), "replace", raising(OSError("Device or resource busy")))
    Report(Device.of("cpu"), []).save(tmp_path / "mounted.json")
    [path] = tmp_path.iterdir()
    assert (path.name, json.loads(path.read_text())["version"]) == ("mounted.json", 1)


def test_a_failed_graph_replay_is_shown_and_fails_the_run(capsys):
    report = Report(Device.of("cpu"), ["triton"], finished=True)
    outcome = selftest.Outcome(failure="a stale input", status="failed")
    report.results.append(
        Result(selftest.Case("device", "graph replay", None, None), outcome, None)
    )
    COMMAND._print(report)
    printed, document = capsys.readouterr().out, report.document()
    assert "Graph replay: failed." in printed
    assert f"Triton: {pytest.importorskip('triton').__version__}" in printed
    assert (document["passed"], document["cases"]) == (False, [])
    assert document["device_checks"][0]["failure"] == "a stale input"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--backend=gluon", "backend on cpu is 'gluon'"),
        ("--device=cuda:99", "device is 'cuda:99'"),
        ("--case-seconds=0", "case_seconds is 0"),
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
    assert families.timed_variants(device)[0].layout.format == "fp8_e4m3fnuz"
    large = {v.label for v in families.checked_variants(device) if v.placement == "large_pool"}
    assert large == {"indexer", "attention", "latent", "write"}


@pytest.mark.gpu
def test_a_gpu_passes_on_every_back_end(run):
    result, report = run("--device=cuda:0")
    assert result.exit_code == 0, result.output
    timed = {case["backend"] for case in report["cases"] if case["speed"]}
    assert timed == set(report["backends"]) - {"torch"}
    assert "Graph replay: passed." in result.output
