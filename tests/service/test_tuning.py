import json
import os
import signal
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from mqa_client import Client, ResourceExhausted
from mqa_kernels import Device, InvalidArgument
from mqa_server import Config, Server
from mqa_server.cli import app
from mqa_server.cli.shape import Shape
from mqa_server.cli.tune import ANSWERS, differing_rows
from mqa_server.cli.workload import Workload, temporary_workload
from mqa_server.config.tuning import TuningTable
from mqa_server.operations.indexer import IndexSpec

CPU = Device.of("cpu")
INDEX = {"format": "fp8_e4m3fn", "layout": "plain", "head_dim": 128, "block_size": 64}
KV = Shape(operation="attend").cache_options
SHAPE = {"operation": "select", "cache": INDEX, "heads": 16, "rows": 4, "longest": 512}
ENTRY = SHAPE | {"split_kv": 3}
SMALL = ["--heads=16", "--k=8", "--warmup=1", "--repeats=1", "--split-kv=1", "--split-kv=3"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.json"


def write(path, *items, **fields):
    path.write_text(json.dumps({"version": 1, "arch": "cpu", "entries": items} | fields))
    return path


def tune(server, path, *flags):
    command = ["tune", f"--address={server.address}", f"--output={path}", *SMALL, *flags]
    return CliRunner().invoke(app, command)


@pytest.mark.parametrize(
    ("change", "matches"),
    [
        ({}, True),
        ({"rows": 3, "longest": np.int64(257)}, True),
        ({"spec": IndexSpec(key_scales="exact")}, True),
        *(({"rows": rows}, False) for rows in (0, 2, 5)),
        *(({"longest": longest}, False) for longest in (0, 256, 513)),
        ({"heads": 32}, False),
        ({"operation": "logits"}, False),
        ({"spec": IndexSpec(layout="shuffled")}, False),
    ],
)
def test_an_entry_matches_its_shape_and_buckets(path, change, matches):
    call = {"operation": "select", "heads": 16, "rows": 4, "longest": 512}
    call |= {"spec": IndexSpec()} | change
    chosen = TuningTable.load(write(path, ENTRY), CPU).choose(**call)
    assert chosen == ({"split_kv": 3} if matches else {})
    assert TuningTable().choose(**call) == {}


def test_an_entry_for_a_back_end_serves_it_alone_and_wins_over_one_for_any(path):
    own, call = SHAPE | {"backend": "gluon", "split_kv": 5}, ("select", IndexSpec())

    def splits(*entries):
        table = TuningTable.load(write(path, *entries), CPU)
        return [table.choose(*call, 16, 4, 512, b).get("split_kv") for b in ("gluon", "triton")]

    assert splits(own) == [5, None]
    assert splits(own, ENTRY) == [5, 3]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        *((SHAPE | {"split_kv": bad}, "split_kv is") for bad in (0, 4097, True, 2.0, None)),
        (SHAPE, "either split_kv or schedule"),
        (ENTRY | {"schedule": "legacy"}, "either split_kv or schedule"),
        (SHAPE | {"operation": "attend", "cache": KV, "schedule": "legacy"}, "schedule is"),
        (ENTRY | {"operation": ["select"]}, "operation is"),
        (ENTRY | {"rows": 0}, "rows is 0"),
        (ENTRY | {"rows": 3}, "an earlier entry"),
        (ENTRY | {"splitkv": 3}, "'splitkv'"),
        (ENTRY | {"cache": KV}, "cache: a key is 'dtype'"),
        (ENTRY | {"cache": INDEX | {"head_dim": 7}}, "head_dim is 7"),
        (ENTRY | {"operation": "attend", "cache": KV | {"dtype": "int8"}}, "dtype is 'int8'"),
        (ENTRY | {"operation": "latent_attend"}, "cache: a key is 'layout'"),
        (ENTRY | {"operation": "select_attend"}, "operation is .* 'sparse_attend'"),
        ({"operation": "select"}, "cache is missing"),
        ([], "must be an object"),
    ],
)
def test_a_bad_entry_is_named(path, entry, message):
    with pytest.raises(InvalidArgument, match=rf"table\.json: entries\[1\]: .*{message}"):
        TuningTable.load(write(path, ENTRY, entry), CPU)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"{", "not JSON"),
        (b"\xff", "not JSON"),
        (b"[]", "must be an object"),
        ({"version": 2, "more": 1}, "version is 2"),
        ({"version": True}, "version is True"),
        ({"arch": "gfx942"}, "arch is 'gfx942'.*'cpu'"),
        ({"entries": {}}, "must be a list"),
    ],
)
def test_a_bad_file_is_named(path, content, message):
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content:
        write(path, **content)
    with pytest.raises(InvalidArgument, match=rf"table\.json: .*{message}"):
        TuningTable.load(path, CPU)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_saved_on_windows_reads_the_same(path, encoding):
    clean = TuningTable.load(write(path, ENTRY), CPU)
    text = json.dumps(json.loads(path.read_text()), indent=2)
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert TuningTable.load(path, CPU) == clean != TuningTable()


@pytest.mark.parametrize("word", ["version", "entries", "split_kv", "select", "plain", "cpu"])
def test_another_letter_case_is_named(path, word):
    path.write_text(write(path, ENTRY).read_text().replace(word, word.upper()))
    with pytest.raises(InvalidArgument, match=f"(?i){word}.*letter case matters"):
        TuningTable.load(path, CPU)


def test_a_server_refuses_a_bad_table(path):
    with pytest.raises(InvalidArgument, match="arch is 'sm_90'"):
        Server(Config(port=0, metrics_port=0, device="cpu", tuning_table=write(path, arch="sm_90")))


@pytest.mark.parametrize("transport", ["unary", "stream"])
@pytest.mark.parametrize(
    ("operation", "default"),
    [("logits", "legacy"), *((name, "balanced") for name in ("select", "attend", "latent_attend"))],
)
def test_the_request_beats_the_table_which_beats_the_default(
    serve, path, operation, default, transport
):
    shape = Shape(operation=operation, heads=16, k=8, batch=3, context=500)
    if operation.endswith("attend"):
        shape = replace(shape, context=1100, window=500)
    write(path, ENTRY | {"operation": operation, "cache": shape.cache_options})

    def ran(server, shape, *requests):
        with (
            Client(server.address) as client,
            temporary_workload(client, shape) as load,
            load.step(transport) as call,
        ):
            results = [call(**options) for options in requests]
        return [(result.schedule, result.split_kv) for result in results]

    with serve(tuning_table=path) as tuned, serve() as plain:
        table, split, schedule = ran(tuned, shape, {}, {"split_kv": 2}, {"schedule": "balanced"})
        assert (table, split, schedule[0]) == (("legacy", 3), ("legacy", 2), "balanced")
        [unmatched] = ran(tuned, replace(shape, batch=5), {})
        assert [unmatched] == ran(plain, replace(shape, batch=5), {})
        assert unmatched[0] == default


@pytest.mark.parametrize(
    "options",
    [
        {"operation": "logits", "layout": "shuffled"},
        {"operation": "select", "format": "mxfp4"},
        {"operation": "attend", "window": 200, "layout": "shuffled"},
        {"operation": "attend", "format": "fp8_e4m3fn", "kv_heads": 2},
        {"operation": "latent_attend", "format": "fp8_656"},
    ],
    ids=str,
)
def test_tune_writes_a_table_that_a_server_follows(serve, server, client, path, options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    result = tune(server, path, *flags, "--batch=1", "--batch=3", "--context=300", "--context=400")
    assert result.exit_code == 0, result.output
    assert client.list_caches() == []
    entries = json.loads(path.read_text())["entries"]
    longest = 256 if "window" in options else 512
    assert [(entry["rows"], entry["longest"]) for entry in entries] == [(1, longest), (4, longest)]

    # An entry holds for one back end, and another server's timings may favour another.
    with (
        serve(client.info().device, tuning_table=path, backend=entries[1]["backend"]) as tuned,
        Client(tuned.address) as other,
        temporary_workload(other, Shape(**options, heads=16, k=8, batch=4, context=450)) as load,
    ):
        [name] = entries[1].keys() & {"split_kv", "schedule"}
        assert getattr(load.call(), name) == entries[1][name]


def test_dense_and_sparse_attention_each_follow_their_own_entry(serve, path):
    shape = Shape(operation="select_attend", heads=16, index_heads=8, k=512, batch=4, context=512)
    entry = SHAPE | {"cache": shape.cache_options}
    write(
        path,
        entry | {"operation": "latent_attend", "split_kv": 5},
        entry | {"operation": "sparse_attend", "split_kv": 3},
    )
    with (
        serve(tuning_table=path) as tuned,
        Client(tuned.address) as client,
        temporary_workload(client, shape) as load,
    ):
        call = {name: load.arguments[name] for name in ("q", "softmax_scale")} | {"layer": 0}
        for _ in range(3):  # The later steps make bound calls.
            with load.cache.step(**load.batch) as step:
                whole = step.select_attend(
                    *load.other_caches, layer=0, **load.arguments, return_indices=True
                )
                sparse = [{"reuse_top_k": 512}, {"indices": whole.indices}]
                results = [whole, *(step.attend(**call, **keys) for keys in [*sparse, {}])]
            assert [result.split_kv for result in results] == [3, 3, 3, 5]
        assert load.call(split_kv=2).split_kv == 2


def alter_replies(monkeypatch, alter):
    call = Workload.call
    monkeypatch.setattr(
        Workload, "call", lambda self, **choice: alter(call(self, **choice), choice)
    )


def test_tune_takes_the_best_median_and_keeps_other_entries(server, client, path, monkeypatch):
    times = {1: iter([1, 1, 9, 9]), 3: iter([99, 2, 2, 99])}

    def alter(result, choice):
        if choice.get("split_kv") == 7:
            raise ResourceExhausted("max_scratch_bytes")
        seconds = next(times[choice["split_kv"]]) if "split_kv" in choice else 5
        return replace(result, timings=replace(result.timings, kernel=seconds))

    with temporary_workload(client, Shape(heads=16, k=8, batch=4, context=512)) as load:
        ran = {"backend": load.call().backend}
    alter_replies(monkeypatch, alter)
    other = SHAPE | {"heads": 32, "schedule": "legacy"}
    write(path, other, SHAPE | ran | {"split_kv": 9}, arch=client.info().arch)
    result = tune(server, path, "--batch=4", "--context=512", "--repeats=3", "--split-kv=7")
    assert "4/5" in result.output
    assert json.loads(path.read_text())["entries"] == [other, ENTRY | ran]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("operation", ["sparse_attend", "select_attend"])
def test_tune_stores_the_split_of_listed_keys_that_ran(
    serve, server, client, path, monkeypatch, operation
):
    def most_splits_win(result, choice):
        return replace(result, timings=replace(result.timings, kernel=-choice.get("split_kv", 0)))

    shape = Shape(operation=operation, heads=16, k=256, context=600)
    with monkeypatch.context() as patch:
        alter_replies(patch, most_splits_win)
        flags = [f"--operation={operation}", "--k=256", "--context=600", "--split-kv=256"]
        result = tune(server, path, *flags)
    assert result.exit_code == 0, result.output
    assert client.list_caches() == []
    [entry] = json.loads(path.read_text())["entries"]
    assert (entry["operation"], entry["rows"], entry["longest"]) == ("sparse_attend", 1, 256)
    assert 3 < entry["split_kv"] < 256
    with (
        serve(client.info().device, tuning_table=path, backend=entry["backend"]) as tuned,
        Client(tuned.address) as other,
        temporary_workload(other, shape) as load,
    ):
        assert load.call().split_kv == entry["split_kv"]


@pytest.mark.parametrize("operation", ANSWERS)
def test_tune_fails_if_answers_disagree(server, client, path, monkeypatch, operation):
    def alter(result, choice):
        answer = getattr(result, ANSWERS[operation]).copy()
        answer[1] += int(choice == {"split_kv": 3})
        return replace(result, **{ANSWERS[operation]: answer})

    alter_replies(monkeypatch, alter)
    result = tune(server, path, f"--operation={operation}", "--batch=2", "--context=100")
    assert result.exit_code == 1
    assert "split_kv=3 disagrees" in result.output
    assert "in row 1" in result.output
    assert (client.list_caches(), path.exists()) == ([], False)


def test_agreement_is_exact_for_the_indexer_and_by_row_for_attention():
    logits = np.float32([[0, -np.inf], [0, 1]])
    assert differing_rows("logits", np.float32([[0, -np.inf], [-0.0, 1]]), logits).tolist() == [1]
    output = np.float32([1000, 1, 1, 0]).reshape(4, 1, 1)
    other = np.float32([1005, 1.02, np.nan, 0]).reshape(4, 1, 1)
    assert differing_rows("attend", other, output).tolist() == [1, 2]


def test_a_terminated_tune_deletes_its_cache(server, client, path, monkeypatch):
    alter_replies(monkeypatch, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    assert tune(server, path, "--context=100").exit_code == 130
    assert (client.list_caches(), path.exists()) == ([], False)


def test_tune_leaves_another_architectures_table_alone(server, path):
    before = write(path, ENTRY, arch="other").read_text()
    result = tune(server, path)
    assert (result.exit_code, path.read_text()) == (1, before)
    assert "arch is 'other'" in result.output
