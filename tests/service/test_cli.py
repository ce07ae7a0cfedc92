import json
import re

import pytest
from typer.testing import CliRunner

from benchmarks.processes import ServerProcess
from mqa_client import Client, InvalidArgument
from mqa_kernels.indexer import torch_backend
from mqa_kernels.latent import torch_backend as latent_backend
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
    assert result.output.count(" ok ") == len(re.findall(backends, result.output)) == 9
    assert "DeepSeek V3.2 layer" in result.output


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


def test_demo_fails_if_the_layer_drops_a_selected_key(monkeypatch):
    right = latent_backend.sparse

    def wrong(results, q, lists, *rest):
        if (indices := lists[0].indices).shape[1] == 512:
            indices[:, -1] = -1
        right(results, q, lists, *rest)

    monkeypatch.setattr(latent_backend, "sparse", wrong)
    result = CliRunner().invoke(app, ["demo", "--device=cpu"])
    assert result.exit_code == 1
    [line] = [line for line in result.output.splitlines() if "WRONG" in line]
    assert "DeepSeek V3.2 layer" in line


def test_info_describes_latent_and_compressor_caches(server, client):
    client.create_latent_cache("v32", layers=2, num_blocks=3, format="fp8_656")
    client.create_compressor_cache("state", layers=1, num_blocks=2, ratio=4)
    info = json.loads(CliRunner().invoke(app, ["info", "--address", server.address]).output)
    assert {x["name"]: (x["kind"], x["spec"], x["block_bytes"]) for x in info["caches"]} == {
        "v32": ("latent", {"format": "fp8_656", "block_size": 64}, 64 * 656),
        "state": ("compressor", {"ratio": 4, "head_dim": 512, "speculative_tokens": 0}, 1 << 16),
    }
