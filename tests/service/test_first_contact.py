"""What a server meets on a real node: an unseen GPU, crashes, bad graphs, careless callers."""

import logging
import queue
import signal
import sys
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from benchmarks.processes import ServerProcess
from mqa_client import Client, Unavailable
from mqa_client.wire import SERVICE
from mqa_kernels import Device, InvalidArgument, Rows, Slots
from mqa_kernels.conformance import replay
from mqa_kernels.conformance.results import run_check
from mqa_server import Config
from mqa_server.cli import app
from mqa_server.operations.steps import count_unread
from mqa_server.version import VERSION
from tests.service.faulty import Order
from tests.service.support import index_call, keys_with_logits, metric, page, probe


@pytest.fixture
def unseen_gpu(monkeypatch, tmp_path):
    (tmp_path / "kfd").touch()
    monkeypatch.setattr("mqa_server.config.settings.GPU_DEVICE_FILES", [tmp_path / "kfd"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def test_an_unseen_gpu_is_a_warning_for_auto_and_an_error_for_gpu(serve, unseen_gpu, caplog):
    with serve("cpu"):
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    with serve("auto", backend="auto"):
        assert "USING THE CPU, although this node has a GPU" in caplog.text
    with pytest.raises(InvalidArgument, match=r"device is 'gpu', but .*kfd exists, and torch"):
        serve("gpu")


def faulty_server(state_dir, **env):
    flags = ("--device=cpu", f"--state-dir={state_dir}")
    return ServerProcess(*flags, env={"GATE": "/"} | env, module="tests.service.faulty")


@pytest.mark.interpreter
def test_a_check_that_kills_the_server_is_named_and_not_run_again(tmp_path):
    call = index_call(keys=keys_with_logits(1, 2, 3), slots=range(3))
    with faulty_server(tmp_path, ABORT_IN="torch") as first, Client(first.address) as client:
        with pytest.raises(Unavailable):
            client.create_index_cache("index", layers=1, num_blocks=2).logits(**call)
        assert first.wait(30) == -signal.SIGABRT
        check = first.events("running a self-check")[-1]["check"]
    assert check == "torch on indexer: fp8_e4m3fn plain 64×128, heads=8, q=float32"

    with faulty_server(tmp_path, ABORT_IN="torch") as second, Client(second.address) as client:
        result = client.create_index_cache("index", layers=1, num_blocks=2).logits(**call)
        assert (result.backend, result.logits.tolist()) == ("triton", [[1, 2, 3]])
        assert second.wait_for("an earlier process died")["running"] == check
        (exclusion,) = client.info().exclusions
        second.terminate()
        assert second.wait(30) == 0
    (record,) = tmp_path.iterdir()
    assert f"died in this check; delete {record}" in exclusion.reason


def test_the_call_that_killed_a_server_is_named_by_the_next_and_excludes_nothing(
    serve, tmp_path, caplog
):
    with faulty_server(tmp_path) as first, Client(first.address, retries=0) as client:
        cache = client.create_index_cache("index", layers=1, num_blocks=2)
        cache.logits(**index_call())
        with serve(state_dir=tmp_path):  # A living neighbour's record is left alone.
            assert len([*tmp_path.iterdir()]) == 2
        with pytest.raises(Unavailable):
            cache.logits(**index_call(weights=np.full((1, 8), float(Order.ABORT))))
        assert first.wait(30) == -signal.SIGABRT
    (tmp_path / "running-cut-short.json").write_text("{")
    with serve(state_dir=tmp_path) as second, Client(second.address) as client:
        cache = client.create_index_cache("index", layers=1, num_blocks=2)
        assert cache.logits(**index_call()).backend == "torch"
    (died,) = [record for record in caplog.records if record.message == "an earlier process died"]
    assert died.running.startswith("logits with torch on indexer: fp8_e4m3fn plain")


def layers_of_a_step(client):
    """Enough calls of one shape for a graph to be captured, checked and served from."""
    cache = client.create_index_cache("index", layers=6, num_blocks=2)
    for layer in range(6):
        call = index_call(layer=layer, keys=keys_with_logits(1, 2, 2**layer), slots=range(3))
        assert cache.logits(**call).logits.tolist() == [[1, 2, 2**layer]]


def graph_state(server, client):
    names = ("mqa_graph_replay_enabled", "mqa_graph_check_failures_total")
    return client.info().graph_replay, *(metric(server, name) for name in names)


def test_a_cpu_has_no_graphs(serve):
    with serve() as server, Client(server.address) as client:
        assert graph_state(server, client) == ("off", 0, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("graphs", "state", "replays"), [(True, "on", 5), (False, "off", 0)])
def test_graphs_pass_their_checks_and_can_be_turned_off(serve, graphs, state, replays):
    with serve("cuda", graphs=graphs) as server, Client(server.address) as client:
        layers_of_a_step(client)
        assert graph_state(server, client) == (state, graphs, 0)
        assert metric(server, "mqa_graph_replays_total") == replays
        assert client.info().triton_version.startswith("3.")


def go_stale(monkeypatch):
    """Every graph replays once, and then leaves its first results in place."""
    real = torch.cuda.CUDAGraph.replay

    def replay_once(graph):
        if not vars(graph).get("replayed"):
            real(graph)
        graph.replayed = True

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay_once)


@pytest.mark.gpu
@pytest.mark.parametrize("at_start", [True, False])
def test_a_graph_that_ignores_its_inputs_never_serves(serve, monkeypatch, at_start):
    if at_start:
        go_stale(monkeypatch)
    with serve("cuda") as server, Client(server.address) as client:
        assert client.info().graph_replay == ("failed" if at_start else "on")
        if not at_start:
            go_stale(monkeypatch)
        layers_of_a_step(client)
        assert graph_state(server, client) == ("failed", 0, 1)
        assert "replay" in client.info().graph_replay_failure


@pytest.mark.parametrize("stale", [False, True])
def test_the_check_of_replay_tells_a_stale_graph_from_a_good_one(monkeypatch, stale):
    """On the host, with a stand-in for graphs that adds to the input what the captured work did."""
    zeros, buffers = torch.zeros, []

    @contextmanager
    def capturing(_):
        graph = SimpleNamespace()
        yield graph
        given, result = buffers[0]
        offset, first = result - given, given.clone()
        graph.replay = lambda: result.copy_((first if stale else given) + offset)

    def unpinned(*args, pin_memory, **options):
        buffers.append(zeros(*args, **options))
        return buffers[0]

    monkeypatch.setattr(replay, "capturing", capturing)
    monkeypatch.setattr(torch, "zeros", unpinned)
    for name in ("Stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    device = Device.of("cpu")
    result = run_check(lambda _: replay.check_graph_replay(device), "torch", device)
    assert bool(result.failure) == stale


@pytest.mark.parametrize(
    ("slots", "unread"),
    [([0, 1, 2], 0), ([0, -1, 2], 0), ([0, 1, 130], 1), ([1, 2, 3], 1), ([64, 65, 66], 3)],
    ids=["right", "padding", "in no table", "past the length", "in an unused entry"],
)
def test_an_append_that_no_row_reads_is_counted_and_logged(serve, caplog, slots, unread):
    with serve() as server, Client(server.address) as client:
        cache = client.create_index_cache("index", layers=2, num_blocks=3)
        call = index_call(keys=keys_with_logits(1, 2, 4), block_tables=None, context_lens=None)
        with cache.step(block_tables=[[0, 1]], context_lens=[3], slots=slots) as step:
            for layer in range(2):
                step.logits(**call | {"layer": layer})
        assert metric(server, "mqa_unread_appends_total") == 2 * unread
        assert caplog.text.count("appended to slots that it does not read") == bool(unread)
        last = index_call(block_tables=[[slots[2] // 64]], lens=[slots[2] % 64 + 1])
        assert cache.logits(**last).logits[0, -1] == 4


@given(st.data())
def test_unread_slots_are_those_outside_every_sequence(data):
    lens = data.draw(st.lists(st.integers(0, 12), min_size=1, max_size=4))
    table = st.lists(st.integers(0, 5), min_size=3, max_size=3)
    rows = Rows.decode([data.draw(table) for _ in lens], lens, 2 * len(lens))
    slots = data.draw(st.lists(st.integers(0, 23), unique=True))
    read = {slot for row in range(len(rows)) for slot in rows.slots(row, 4)}
    assert count_unread(Slots([-1, *slots], 24, Device.of("cpu")), rows, 4) == len({*slots} - read)


def test_open_health_and_reflection_streams_do_not_hold_a_drain():
    with (
        ServerProcess("--device=cpu", "--drain-seconds=86400") as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        request = health_pb2.HealthCheckRequest(service=SERVICE)
        watch = health_pb2_grpc.HealthStub(channel).Watch(request, timeout=300)
        questions = queue.SimpleQueue()
        questions.put(reflection_pb2.ServerReflectionRequest(list_services=""))
        reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        answers = reflect(iter(questions.get, None), timeout=300)
        assert next(answers).list_services_response.service
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        server.terminate()
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert server.wait(60) == 0
        questions.put(None)


def test_the_default_limits_hold_a_prefill_of_the_default_rows(serve):
    rows = Config.max_rows
    with serve() as server, Client(server.address) as client:
        cache = client.create_kv_cache("kv", layers=1, num_blocks=1, kv_heads=8, head_dim=128)
        new = torch.zeros(rows, 8, 128, dtype=torch.bfloat16)
        result = cache.attend(
            layer=0,
            q=torch.zeros(rows, 64, 128, dtype=torch.bfloat16),
            keys=new,
            values=new,
            slots=[-1] * rows,
            block_tables=[[0]],
            context_lens=[0],
            return_lse=True,
        )
    assert (result.output.shape, result.lse.shape) == ((rows, 64, 128), (rows, 64))


@pytest.mark.parametrize(
    ("text", "size"),
    [("8GiB", 8 << 30), ("8Gi", 8 << 30), ("1.5 gb", 15 * 10**8), ("4096B", 4096), ("77", 77)],
)
def test_sizes_take_units(monkeypatch, text, size):
    def refuse(settings):
        raise InvalidArgument(f"{settings.max_cache_bytes} and {settings.max_queue_bytes}")

    monkeypatch.setattr(sys.modules["mqa_server.cli.serve"], "Server", refuse)
    flags, variables = ["serve", "--max-cache-bytes", text], {"MQA_MAX_QUEUE_BYTES": text}
    assert f": {size} and {size}\n" in CliRunner().invoke(app, flags, env=variables).output


@pytest.mark.parametrize("text", ["8 gigs", "1.5", "GiB", "-1GiB"])
def test_a_size_that_cannot_be_read_is_refused(text):
    result = CliRunner().invoke(app, ["serve", "--max-cache-bytes", text])
    assert (result.exit_code, "is no size" in result.output) == (2, True)


def test_the_version_is_printed():
    assert CliRunner().invoke(app, ["--version"]).output == f"mqa-server {VERSION}\n"


def test_the_lane_folder_is_created_and_an_unknown_page_is_not_found(serve):
    with TemporaryDirectory() as folder, serve(lane_dir=f"{folder}/new/lanes") as server:
        with Client(server.address, lane=True) as client:
            cache = client.create_index_cache("index", layers=1, num_blocks=2)
            assert cache.logits(**index_call()).logits.tolist() == [[0, 0, 0]]
        assert (probe(server, "healthz")[0], page(server.metrics_url)[0]) == (404, 200)
