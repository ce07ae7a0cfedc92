import json
from itertools import count

import numpy as np
import pytest
from typer.testing import CliRunner

from mqa_client import Client, Unavailable
from mqa_server.cli import app, workload
from mqa_server.cli.bench import STAGES
from mqa_server.cli.shape import Shape
from mqa_server.cli.tune import ANSWERS
from mqa_server.cli.workload import PATHS, Workload, connect, temporary_workload
from tests.service.support import metric

SMALL = ["--heads=16", "--k=8", "--context=100", "--layers=2", "--warmup=1", "--calls=7"]


@pytest.fixture(scope="module")
def lane_server(serve, tmp_path_factory):
    with serve(lane_dir=tmp_path_factory.mktemp("lane"), lane_port=0) as server:
        yield server


def bench(server, *flags):
    result = CliRunner().invoke(app, ["bench", f"--address={server.address}", *SMALL, *flags])
    with Client(server.address) as client:
        assert client.list_caches() == []
    return result


@pytest.mark.parametrize("path", PATHS)
def test_bench_reports_every_call_as_json(lane_server, path):
    flags = [f"--path={path}", "--concurrency=3", "--batch=2", "--batch=1", "--append", "--json"]
    result = bench(lane_server, *flags)
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert (report["path"], report["concurrency"]) == (path, 3)
    assert [(one["shape"]["batch"], one["calls"]) for one in report["results"]] == [(1, 7), (2, 7)]
    last = report["results"][-1]
    assert last["p50_us"] <= last["p99_us"]
    assert last["rows_per_second"] == pytest.approx(2 * 7 / last["seconds"])
    assert list(last["stages_us"]) == [*STAGES, "other"]


@pytest.mark.parametrize(
    "flags",
    [
        "latent_attend --format=fp8_e4m3fn --window=64",
        "sparse_attend --format=fp8_584 --next-n=2",
        "select_attend --format=fp8_656 --index-format=mxfp4 --index-heads=32 --layout=shuffled",
    ],
)
def test_bench_loads_a_latent_cache(lane_server, flags):
    command = ["--path=lane", "--concurrency=2", "--append", "--json", "--operation"]
    before = metric(lane_server, "mqa_requests_total", status="OK", operation=rpc_of(flags))
    result = bench(lane_server, *command, *flags.split())
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["results"][0]["calls"] == 7
    after = metric(lane_server, "mqa_requests_total", status="OK", operation=rpc_of(flags))
    assert after - before == 7 + 2 * 2  # Each client first makes a step of two layers.
    assert metric(lane_server, "mqa_unread_appends_total") == 0


def rpc_of(flags):
    return "SelectAttend" if flags.startswith("select") else "LatentAttend"


@pytest.mark.parametrize("k", [3, 5, 8])
def test_listed_keys_look_like_a_selection(client, k):
    shape = Shape(operation="sparse_attend", heads=4, k=k, batch=2, next_n=2, context=6)
    with temporary_workload(client, shape) as load:
        indices = load.arguments["indices"].tolist()
    for row, keys in zip(indices, [5, 6, 5, 6], strict=True):
        chosen = sorted(set(row) & set(range(keys)))
        assert row == chosen + [-1] * max(0, k - keys)


def test_bench_prints_a_table(server):
    result = bench(server, "--operation=attend", "--dtype=float16", "--window=16")
    assert result.exit_code == 0, result.output
    assert all(word in result.output for word in ("1 × 100", "p50", "p99", *STAGES))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--path=post", "path is 'post'"),
        ("--operation=sort", "operation is 'sort'"),
        ("--batch=0", "batch is 0"),
        ("--format=bfloat16", "format is 'bfloat16'"),
        ("--window=5", "for attend"),
        ("--index-heads=32", "index_heads is for select_attend, not select"),
        ("--operation=sparse_attend --window=5", "for attend and latent_attend, not sparse"),
        ("--operation=latent_attend --layout=shuffled", "layout is for"),
        ("--operation=select_attend --index-format=fp8_656", "format is 'fp8_656'"),
        ("--operation=select_attend --index-heads=129", "heads is 129"),
        ("--path=lane", "lane"),
    ],
)
def test_bench_explains_what_it_cannot_do(server, flag, message):
    result = bench(server, *flag.split())
    assert result.exit_code == 1
    assert message in result.output


def test_one_failed_call_ends_the_load(server, monkeypatch):
    call, made = Workload.call, count()

    def fail_once(self, layer):
        if next(made) == 10:
            raise Unavailable("the connection broke")
        return call(self, layer)

    monkeypatch.setattr(Workload, "call", fail_once)
    result = bench(server, "--concurrency=2", "--calls=10000")
    assert result.exit_code == 1
    assert "the connection broke" in result.output
    assert next(made) < 5000


@pytest.mark.parametrize("path", PATHS[1:])
@pytest.mark.parametrize("operation", ANSWERS)
def test_every_path_makes_the_same_call(lane_server, operation, path):
    sizes = {"heads": 16, "k": 8, "batch": 2, "next_n": 2, "context": 129, "layers": 2}
    shape = Shape(operation=operation, append=True, **sizes)
    with connect(lane_server.address, path) as client, temporary_workload(client, shape) as load:
        with load.step(path) as call:
            actual = getattr(call(1), ANSWERS[operation])
        with connect(lane_server.address) as plain:
            expected = getattr(load.on(plain).call(1), ANSWERS[operation])
    assert (len(actual), actual.tobytes()) == (4, expected.tobytes())


def test_a_cache_larger_than_the_random_data_is_full(client, monkeypatch):
    monkeypatch.setattr(workload, "DISTINCT_BYTES", 2 * 64 * 128 * 2)
    shape = Shape(operation="logits", heads=16, context=5 * 64, layers=2)
    with temporary_workload(client, shape) as load:
        blocks = load.cache.export_blocks(layer=1, block_ids=range(5))
    assert blocks.any(axis=1).all()
    assert len(np.unique(blocks, axis=0)) == 2
