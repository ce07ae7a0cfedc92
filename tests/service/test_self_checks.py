"""No back end serves a call before it has passed its check, and the fastest that has is chosen."""

import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from prometheus_client import CollectorRegistry

from mqa_client import CallShape, Client, InvalidArgument, MqaError, ResourceExhausted, Unsupported
from mqa_kernels import Device, IndexLayout, backends_for
from mqa_kernels.conformance import results
from mqa_kernels.conformance.indexer.variants import IndexerVariant
from mqa_server.engine import backends as choice
from mqa_server.engine.crash_record import CrashRecord
from mqa_server.errors import Excluded
from mqa_server.telemetry.metrics import Metrics
from tests.service.faulty import abort
from tests.service.sabotage import Saboteur, one_percent_high, raising
from tests.service.support import index_call, keys_with_logits, metric

POOL = {"layers": 1, "num_blocks": 2}
KV_POOL = POOL | {"kv_heads": 1, "head_dim": 64}
ATTEND = {"layer": 0, "q": torch.zeros(1, 8, 64), "block_tables": [[0]], "context_lens": [1]}


@pytest.fixture
def saboteur(monkeypatch):
    return Saboteur(monkeypatch, stand_ins=True)


@pytest.fixture
def start(serve):
    """Starts a server that knows nothing yet. Returns it, a client and an index cache."""
    with ExitStack() as running:

        def start(device="cpu", backend="auto", **settings):
            server = running.enter_context(serve(device, backend=backend, **settings))
            client = running.enter_context(Client(server.address, timeout=300))
            index = client.create_index_cache("index", **POOL)
            index.write(layer=0, keys=keys_with_logits(1, 2, 3).bfloat16(), slots=range(3))
            return server, client, index

        yield start


def checks(server, **labels):
    return metric(server, "mqa_backend_checks_total", **labels)


def exclusions(server, **labels):
    return metric(server, "mqa_backend_exclusions_total", **labels)


def test_a_wrong_kernel_is_excluded_logged_and_counted(start, saboteur, caplog):
    saboteur.spoil("triton", "logits", one_percent_high)
    server, client, index = start()
    with caplog.at_level(logging.ERROR):
        result = index.logits(**index_call())
    assert (result.backend, result.logits.tolist()) == ("gluon", [[1, 2, 3]])
    assert index.select(**index_call(), k=1).backend == "gluon"
    assert exclusions(server) == exclusions(server, backend="triton", family="indexer") == 1
    errors = [record for record in caplog.records if record.levelno == logging.ERROR]
    logged = [(record.message, record.backend, record.variant) for record in errors]
    variant = "indexer: fp8_e4m3fn plain 64×128, heads=8, q=float32"
    assert ("back end excluded", "triton", variant) in logged
    [exclusion] = client.info().exclusions
    assert exclusion.backend == "triton"
    assert "the error is 1.0e-02; the limit is 1e-05" in exclusion.reason


@pytest.mark.interpreter
def test_the_interpreter_takes_over_from_a_wrong_torch(start, monkeypatch):
    Saboteur(monkeypatch, stand_ins=False).spoil("torch", "logits", one_percent_high)
    result = start()[2].logits(**index_call())
    assert (result.backend, result.logits.tolist()) == ("triton", [[1, 2, 3]])


def test_a_back_end_that_does_not_compile_is_excluded(start, saboteur):
    saboteur.spoil("triton", "logits", raising(RuntimeError("source " * 999 + "ptxas failed")))
    _, client, index = start()
    assert index.logits(**index_call()).backend == "gluon"
    assert client.info().exclusions[0].reason.endswith("ptxas failed")


def test_a_wrong_top_k_moves_logits_too(start, saboteur):
    saboteur.spoil("triton", "top_k", lambda _, __, result: result.indices.clamp_(min=0))
    assert start()[2].logits(**index_call()).backend == "gluon"


def test_only_the_variant_that_is_wrong_is_excluded(start, saboteur):
    def wrong_with_sinks(q, cache, plan, scoring, pause, output, lse):
        lse += scoring.sinks is not None and plan.kernel == "paged_decode"

    saboteur.spoil("triton", "attend", wrong_with_sinks)
    kv = start()[1].create_kv_cache("kv", **KV_POOL)
    ran = [
        kv.attend(**ATTEND, kernel=kernel, sinks=sinks).backend
        for kernel in ("unified", "paged_decode")
        for sinks in (None, torch.zeros(8))
    ]
    assert ran == ["triton", "triton", "triton", "gluon"]


def test_writes_and_appends_avoid_a_wrong_writer(start, saboteur):
    def wrong_for_keys(cache, keys, slots, device):
        cache.scales.mul_(1 if slots is None else 2)  # Queries are quantised without slots.

    saboteur.spoil("triton", "write", wrong_for_keys)
    server, _, index = start()
    result = index.logits(**index_call(lens=[4]), keys=keys_with_logits(4), slots=[3])
    assert (result.backend, result.logits.tolist()) == ("triton", [[1, 2, 3, 4]])
    assert exclusions(server, family="write") == 2  # For bfloat16 keys, and for float32.
    with pytest.raises(Unsupported, match="bytes of the scales"):
        index.write(layer=0, keys=keys_with_logits(9), slots=[0], backend="triton")


@pytest.mark.parametrize("kind", ["inline", "contiguous"])
def test_caches_that_travel_are_checked_as_they_lie(start, saboteur, kind):
    def wrong_apart(q, q_scales, weights, cache, plan, pause, out):
        out += cache.values.stride(0) == cache.layout.value_bytes

    saboteur.spoil("triton", "logits", wrong_apart)
    _, client, index = start()
    assert index.logits(**index_call()).backend == "triton"
    call = index_call(layer=None, block_tables=[[0]])
    if kind == "inline":
        cache = client.inline_index_cache(np.zeros((1, 64, 1, 132), np.uint8))
    else:
        cache = client.inline_keys(torch.zeros(3, 128).to(torch.float8_e4m3fn), torch.ones(3))
        call |= {"block_tables": None, "context_lens": None, "row_starts": [0], "row_ends": [3]}
    result = cache.logits(**call)
    assert (result.backend, result.logits.tolist()) == ("gluon", [[0, 0, 0]])


def test_the_request_beats_the_flag_and_only_what_is_forced_is_checked(start, saboteur):
    server, client, index = start(backend="gluon")
    assert index.logits(**index_call()).backend == client.info().forced_backend == "gluon"
    assert checks(server) == checks(server, backend="gluon") == 2
    assert index.logits(**index_call(), backend="torch").backend == "torch"
    assert saboteur.launches["triton"] == checks(server, backend="triton") == 0


@pytest.mark.parametrize(("flag", "field"), [("triton", None), ("auto", "triton")])
def test_a_forced_back_end_that_failed_is_an_error(start, saboteur, flag, field):
    saboteur.spoil("triton", "logits", one_percent_high)
    server, _, index = start(backend=flag)
    call = index_call(backend=field, keys=keys_with_logits(9))
    batch = {name: call.pop(name) for name in ("block_tables", "context_lens")} | {"slots": [0]}
    with pytest.raises(Unsupported, match="backend is 'triton', which is excluded on cpu"):
        index.logits(**call, **batch)
    with index.step(**batch) as step, pytest.raises(Unsupported, match="failed its check"):
        step.select(**call, k=1)
    assert index.logits(**index_call(), backend="torch").logits.tolist() == [[1, 2, 3]]
    assert exclusions(server) == 1


def test_a_forced_back_end_that_cannot_serve_the_cache_is_an_error(start, saboteur, monkeypatch):
    monkeypatch.setattr("mqa_kernels.Device.backends", ("gluon_hopper", "torch"))
    _, client, _ = start(backend="gluon_hopper")
    with pytest.raises(InvalidArgument, match="backend for this kind of cache is 'gluon_hopper'"):
        client.create_kv_cache("kv", **KV_POOL | {"head_dim": 32})
    assert [cache.name for cache in client.list_caches()] == ["index"]


def test_a_server_does_not_start_with_a_cache_that_nothing_can_serve(serve, saboteur, tmp_path):
    for backend in ("triton", "gluon", "torch"):
        saboteur.spoil(backend, "logits", one_percent_high)
    path = tmp_path / "caches.toml"
    cache = '{name = "a", layers = 1, num_blocks = 1, warm = [{heads = 8}]}'
    path.write_text(f"version = 1\nindex_caches = [{cache}]")
    with pytest.raises(Excluded, match=r"every back end is excluded.*'gluon' failed.*'torch' fail"):
        serve(config_file=path)


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("no room"), RuntimeError("Triton Error [CUDA]: out of memory")],
    ids=["torch", "driver"],
)
def test_running_out_of_memory_excludes_nothing(start, saboteur, error):
    server, _, index = start()
    saboteur.spoil("triton", "logits", raising(error))
    with pytest.raises(ResourceExhausted, match="memory ran out while checking 'triton'"):
        index.logits(**index_call())
    saboteur.mend()
    assert (index.logits(**index_call()).backend, exclusions(server)) == ("triton", 0)


def test_a_lost_device_is_not_blamed_on_every_back_end(start, saboteur, monkeypatch):
    server, _, index = start()
    saboteur.spoil("triton", "logits", raising(RuntimeError("an illegal memory access")))
    monkeypatch.setattr(results, "_is_alive", lambda _: False)
    with pytest.raises(MqaError, match="the device failed while checking 'triton'"):
        index.logits(**index_call())
    assert exclusions(server) == 0


def test_a_variant_is_checked_once_and_a_bad_call_checks_nothing(start, saboteur):
    server, client, index = start()
    with pytest.raises(InvalidArgument, match="block_tables"):
        index.logits(**index_call(block_tables=[[7]]))
    assert checks(server, family="indexer") == 0
    caches = [index, client.create_index_cache("other", layers=2, num_blocks=5)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: caches[n % 2].select(**index_call(n, [9]), k=n), range(1, 9)))
    assert checks(server, family="indexer") == checks(server, family="write") == 1


@pytest.mark.parametrize("backend", [None, "gluon"])
def test_warming_leaves_nothing_to_check(start, saboteur, backend):
    server, client, index = start()
    shape = CallShape(heads=8, q_dtype="float32", tokens_dtype="float32", backend=backend)
    index.warm([shape])
    kv, warm = client.create_kv_cache("kv", **KV_POOL, warm=[shape]), checks(server)
    index.select(**index_call(), k=2, keys=keys_with_logits(1), slots=[0], backend=backend)
    new = {"keys": torch.ones(1, 1, 64), "values": torch.ones(1, 1, 64), "slots": [0]}
    for kernel in ("unified", "paged_decode"):
        assert (kv.attend(**ATTEND, **new, kernel=kernel, backend=backend).output == 1).all()
    assert checks(server) == warm


def test_results_are_forgotten_least_recent_first(start, saboteur, monkeypatch):
    monkeypatch.setattr(choice, "MAX_REMEMBERED", 2)
    server, _, index = start()
    counts = []
    for rows, heads in enumerate([1, 2, 1, 3, 1, 2], start=1):
        index.logits(**index_call(q=torch.ones(rows, heads, 128), weights=torch.ones(rows, heads)))
        counts.append(checks(server, family="indexer"))
    assert counts == [1, 2, 2, 3, 3, 4]


def fix_races(monkeypatch, **times):
    """Gives each back end a decode and a prefill time, or None for a wrong answer."""
    races = []

    def race(workload, backends, device, running):
        races.append(backends)
        measured = {backend: us for backend in backends if (us := times[backend][workload])}
        return measured, {backend: "wrong" for backend in backends if backend not in measured}

    monkeypatch.setattr(choice, "timed_backends", lambda *_: list(times))
    monkeypatch.setattr(choice, "workloads", lambda *_: range(2))
    monkeypatch.setattr(choice, "race", race)
    return races


@pytest.mark.parametrize(
    ("gluon", "winner"),
    [
        ((98, 980), "triton"),
        ((96, 960), "gluon"),
        ((50, 1500), "gluon"),
        ((200, 600), "triton"),
        ((1, None), "triton"),
        ((None, 1), "triton"),
    ],
    ids=str,
)
def test_the_fastest_by_a_margin_serves_every_call(start, saboteur, monkeypatch, gluon, winner):
    races = fix_races(monkeypatch, triton=(100, 1000), gluon=gluon)
    server, _, index = start()
    replies = [
        index.logits(**index_call()),
        index.select(**index_call(40, [100]), k=3),
        index.logits(**index_call(q=torch.ones(1, 8, 128).half())),
    ]
    assert {reply.backend for reply in replies} == {winner}
    assert (len(races), exclusions(server)) == (2, None in gluon)
    # Both raced for the first type of queries. The second needed only the winner.
    assert checks(server, family="indexer") == 3


def test_a_wrong_back_end_does_not_race_however_fast(start, saboteur, monkeypatch):
    races = fix_races(monkeypatch, triton=(1, 1), gluon=(9, 9))
    saboteur.spoil("triton", "logits", one_percent_high)
    assert (start()[2].logits(**index_call()).backend, races) == ("gluon", [["gluon"]] * 2)


def test_a_back_end_that_fails_the_race_stops_serving_at_once(start, saboteur, monkeypatch):
    fix_races(monkeypatch, triton=(1, 1), gluon=(None, 1))
    index = start()[2]
    assert index.logits(**index_call(), backend="gluon").backend == "gluon"
    assert index.logits(**index_call()).backend == "triton"
    with pytest.raises(Unsupported, match="wrong"):
        index.logits(**index_call(), backend="gluon")


RANKED = IndexerVariant(layout=IndexLayout(head_dim=32), heads=8)


def rank(state_dir, forced=None):
    """Really times the stand-ins, as a server that starts with this `--state-dir` would."""
    with pytest.MonkeyPatch.context() as patch, closing(CrashRecord(state_dir, "test")) as record:
        patch.setattr(choice, "timed_backends", lambda *_: ["triton", "gluon"])
        backends = choice.Backends(Device.of("cpu"), forced, Metrics(CollectorRegistry()), record)
        backends.run(choice.SelfCheck(RANKED, forced))
        return backends.choose(RANKED, None).backend, backends.exclusions()


def on_large_prefill(launch, fault):
    """Goes wrong in one launch of the timed prefill. The first is checked, and the rest timed."""
    launches = count()
    return lambda *arguments: len(arguments[-1]) == 32 and next(launches) == launch and fault()


def recorded_work(state_dir):
    (path,) = state_dir.iterdir()
    return json.loads(path.read_text())["work"]


def test_back_ends_are_timed_in_alternation_and_the_record_names_each(saboteur, tmp_path):
    seen = []
    for backend in ("triton", "gluon"):
        saboteur.spoil(
            backend, "logits", lambda *_, b=backend: seen.append((b, recorded_work(tmp_path)))
        )
    assert rank(tmp_path)[1] == []
    timed = [(backend, f"timing {backend} on {RANKED}") for backend in ("triton", "gluon")]
    assert [entry for entry in seen if entry[1] != f"{entry[0]} on {RANKED}"] == timed * 12
    assert [*tmp_path.iterdir()] == []


def abort_while_timing(state_dir):
    saboteur = Saboteur(pytest.MonkeyPatch(), stand_ins=True)
    saboteur.spoil("triton", "logits", on_large_prefill(3, abort))
    rank(Path(state_dir))


def expect_no_second_crash(saboteur, state_dir):
    assert recorded_work(state_dir) == f"timing triton on {RANKED}"
    saboteur.launches.clear()
    for _restart in range(2):
        backend, [exclusion] = rank(state_dir)
        assert (backend, exclusion.backend) == ("gluon", "triton")
        assert "an earlier process died" in exclusion.reason
    with pytest.raises(Excluded, match="an earlier process died"):
        rank(state_dir, forced="triton")
    assert saboteur.launches["triton"] == 0


def test_an_abort_while_timing_is_not_repeated(saboteur, tmp_path):
    code = f"import sys, {__name__} as tests; tests.abort_while_timing(sys.argv[1])"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    died = subprocess.run([sys.executable, "-c", code, tmp_path], env=env, timeout=300)
    assert died.returncode == -signal.SIGABRT
    expect_no_second_crash(saboteur, tmp_path)


@pytest.mark.parametrize("launch", [0, 3], ids=["checked", "timed"])
def test_a_device_lost_while_timing_is_not_lost_again(saboteur, tmp_path, monkeypatch, launch):
    illegal_access = raising(RuntimeError("an illegal memory access"))
    saboteur.spoil("triton", "logits", on_large_prefill(launch, illegal_access))
    monkeypatch.setattr(results, "_is_alive", lambda _: False)
    with pytest.raises(results.DeviceLost, match="checking 'triton'"):
        rank(tmp_path)
    expect_no_second_crash(saboteur, tmp_path)


def test_an_error_while_timing_excludes_the_back_end_until_a_restart(saboteur, tmp_path):
    saboteur.spoil("triton", "logits", on_large_prefill(3, raising(RuntimeError("no launch"))))
    assert rank(tmp_path) == ("gluon", [("triton", str(RANKED), "RuntimeError: no launch")])
    assert rank(tmp_path)[1] == []


@pytest.mark.gpu
def test_every_back_end_of_a_gpu_passes_and_nothing_compiles_after_the_choice(start):
    server, client, index = start("cuda")
    index.warm([CallShape(heads=8, q_dtype="float32")])
    kv = client.create_kv_cache("kv", **KV_POOL, warm=[CallShape(heads=8, q_dtype="float32")])
    warm = metric(server, "mqa_kernel_compiles_total"), checks(server)
    for _ in range(3):  # The later calls are captured and replayed.
        scored, chosen = index.logits(**index_call()), index.select(**index_call(9, [9]), k=1)
        assert scored.logits.tolist() == [[1, 2, 3]]
        assert scored.backend == chosen.backend != "torch"
        assert kv.attend(**ATTEND, kernel="paged_decode").backend != "torch"
    assert (metric(server, "mqa_kernel_compiles_total"), checks(server)) == warm
    assert client.info().exclusions == ()
    for backend in backends_for(server.device, IndexLayout()):
        assert checks(server, backend=backend, family="indexer") == (backend != "torch")


@pytest.mark.gpu
def test_a_gpu_falls_back_on_torch_when_all_its_kernels_are_wrong(start, monkeypatch):
    saboteur = Saboteur(monkeypatch, stand_ins=False)
    server, _, index = start("cuda")
    *kernels, _ = backends_for(server.device, IndexLayout())
    for backend in kernels:
        saboteur.spoil(backend, "logits", one_percent_high)
    result = index.logits(**index_call())
    assert (result.backend, result.logits.tolist()) == ("torch", [[1, 2, 3]])
    assert exclusions(server) == len(kernels)
