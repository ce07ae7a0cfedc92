import json
import re

import pytest
from typer.testing import CliRunner

from benchmarks.processes import ServerProcess
from mqa_client import Client, InvalidArgument
from mqa_kernels.indexer import torch_backend
from mqa_server.cli import app
from tests.service.support import index_call


def test_serve_takes_flags_and_variables_and_stops_on_sigterm():
    variables = {
        "MQA_MAX_ROWS": "7",
        "MQA_MAX_QUEUE": "9",
        "ATOM_USE_UNIFIED_ATTN": "0",
        "TRITON_INTERPRET": "0",
    }
    with ServerProcess("--device=cpu", "--max-queue=3", env=variables) as server:
        with Client(server.address) as client:
            cache = client.create_index_cache("index", layers=1, num_blocks=2)
            with pytest.raises(InvalidArgument, match="backend on cpu is 'triton'"):
                cache.logits(**index_call(), backend="triton")
        info = json.loads(CliRunner().invoke(app, ["info", "--address", server.address]).output)
        server.terminate()
        assert server.wait(30) == 0
    assert (info["limits"]["max_rows"], info["limits"]["max_queue"]) == (7, 3)
    assert (info["decode_kernel"], info["caches"][0]["name"]) == ("paged_decode", "index")


@pytest.mark.parametrize(
    ("flag", "variables", "message"),
    [
        ("--device=cuda:99", {}, "device is 'cuda:99'"),
        ("--max-queue=0", {}, "max_queue is 0"),
        ("--hang-seconds=nan", {}, "hang_seconds is nan"),
        ("--drain-seconds=-1", {}, "drain_seconds is -1"),
        ("--lane-dir=/dev/null/lanes", {"MQA_DEVICE": "cpu"}, "lane_dir is /dev/null/lanes: Not"),
        ("--state-dir=/dev/null/state", {"MQA_DEVICE": "cpu"}, "state_dir is /dev/null/state: Not"),
        ("--cpu=1000", {}, "cpu is [1000]"),
        ("--backend=fast", {}, "backend is 'fast'"),
        ("--device=cpu", {"MQA_BACKEND": "gluon"}, "backend on cpu is 'gluon'"),
        ("--decode-kernel=fast", {}, "decode_kernel is 'fast'"),
        ("--device=cpu", {"ATOM_USE_UNIFIED_ATTN": "yes"}, "ATOM_USE_UNIFIED_ATTN is 'yes'"),
    ],
)
def test_serve_explains_a_bad_setting(flag, variables, message):
    result = CliRunner().invoke(app, ["serve", "--port=0", "--metrics-port=0", flag], env=variables)
    assert result.exit_code == 1
    assert message in result.output


def test_serve_does_not_share_a_port(serve):
    with serve() as first:
        flags = [f"--port={first.address.split(':')[1]}", "--metrics-port=0", "--device=cpu"]
        result = CliRunner().invoke(app, ["serve", *flags])
    assert result.exit_code == 1
    assert first.address in result.output


@pytest.mark.parametrize(
    ("device", "backends"),
    [("cpu", "torch"), pytest.param("auto", "triton|gluon", marks=pytest.mark.gpu)],
)
def test_demo(device, backends):
    result = CliRunner().invoke(app, ["demo", f"--device={device}"])
    assert result.exit_code == 0
    assert result.output.count(" ok ") == len(re.findall(backends, result.output)) == 7


@pytest.mark.parametrize(("width", "message"), [(0, "failed its check"), (4096, "WRONG")])
def test_demo_fails_on_a_wrong_answer(monkeypatch, width, message):
    """The server's own check finds a kernel that is always wrong, but not one wrong at length."""
    right = torch_backend.logits

    def wrong(*arguments):
        right(*arguments)
        if (out := arguments[-1]).shape[1] >= width:
            out.mul_(1.01)

    monkeypatch.setattr(torch_backend, "logits", wrong)
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # No other back end to turn to.
    result = CliRunner().invoke(app, ["demo", "--device=cpu"])
    assert result.exit_code == 1
    assert message in result.output
