"""`exist_ok`, the idle time, and each cache's metrics. The tests move the caches' clock."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from mqa_client import AlreadyExists, CallShape, Client, InvalidArgument, StaleHandle, Unsupported
from mqa_server.caches import registry, usage
from mqa_server.engine.engine import Engine
from mqa_server.errors import Excluded
from mqa_server.operations import expiry, lifecycle
from mqa_server.transport.service import Service
from tests.service.families import SPECS, contents, create, filled
from tests.service.support import busy_device, index_call, metric, page, wait_until


@pytest.fixture(scope="module")
def server(graph_server):
    return graph_server


@pytest.fixture
def clock(monkeypatch):
    """It starts ahead of the real one, so that nothing expires when that comes back."""
    clock = SimpleNamespace(now=math.ceil(time.monotonic()) + 3600)
    for module in (registry, usage, expiry):
        monkeypatch.setattr(module, "monotonic", lambda: clock.now)
    monkeypatch.setattr(expiry, "_PERIOD_SECONDS", 0.01)
    return clock


def names(client):
    return {cache.name for cache in client.list_caches()}


def let_pass(seconds, clock, client):
    """Returns once the server has freed what has expired, as it has a cache made for that."""
    create(client, "index", "canary", idle_seconds=seconds)
    clock.now += seconds
    wait_until(lambda: "canary" not in names(client))


@pytest.mark.parametrize("kind", SPECS)
def test_exist_ok_creates_a_cache_or_returns_it_with_its_contents(client, kind):
    first = filled(create(client, kind, exist_ok=True))
    before, again = contents(first), create(client, kind, exist_ok=True)
    assert again.info == first.info
    np.testing.assert_array_equal(contents(again), before)
    with pytest.raises(AlreadyExists):
        create(client, kind)


FP8 = {"dtype": "fp8_e4m3fn"}


@pytest.mark.parametrize(
    ("own", "kind", "wanted", "difference"),
    [
        ({}, "latent", {}, "kind is kv, not latent"),
        ({}, "kv", {"layers": 4}, "layers is 3, not 4"),
        ({}, "kv", {"num_blocks": 5}, "num_blocks is 6, not 5"),
        ({}, "kv", {"dtype": "float16"}, "dtype is bfloat16, not float16"),
        (FP8, "kv", FP8 | {"k_descale": 0.1}, "k_descale is None, not 0.1"),
        (FP8 | {"k_descale": 0.1}, "kv", FP8, r"k_descale\[0\] is 0.1, not None"),
        (FP8 | {"v_descale": 2}, "kv", FP8 | {"v_descale": [2, 2, 3]}, r"v_descale\[2\] is 2.0"),
    ],
)
def test_exist_ok_refuses_a_cache_that_differs(client, own, kind, wanted, difference):
    cache = create(client, "kv", **own)
    with pytest.raises(AlreadyExists, match=f"named 'cache', and its {difference}"):
        create(client, kind, **wanted, exist_ok=True, idle_seconds=5)
    assert client.list_caches() == [cache.info]


def test_schedulers_that_start_together_get_one_cache(client):
    with ThreadPoolExecutor(8) as pool:
        caches = pool.map(lambda _: create(client, "kv", exist_ok=True), range(8))
        assert len({cache.info.epoch for cache in caches}) == 1


def test_a_failed_warm_up_deletes_no_cache_that_another_caller_has(client, monkeypatch):
    warm, others = lifecycle.warm_cache, []

    def failing(pipeline, cache, shapes, caller):
        if shapes:
            others.append(create(client, "index", exist_ok=True))
            raise Excluded("no back end")
        warm(pipeline, cache, shapes, caller)

    monkeypatch.setattr(lifecycle, "warm_cache", failing)
    for _ in ("it creates the cache", "it finds the cache"):
        with pytest.raises(Unsupported):
            create(client, "index", exist_ok=True, warm=[CallShape(heads=8)], idle_seconds=600)
        assert client.list_caches() == [others[0].info]
    assert others[0].info.idle_seconds == 600  # It is freed if that caller is dead too.


def test_an_idle_cache_of_any_family_is_freed(server, client, clock):
    freed, lasting = metric(server, "mqa_expired_caches_total"), create(client, "kv", "lasting")
    caches = [create(client, kind, kind, idle_seconds=60) for kind in SPECS]
    assert (caches[0].info.idle_seconds, lasting.info.idle_seconds) == (60, None)
    let_pass(59, clock, client)
    assert names(client) == {*SPECS, "lasting"}  # Listing them is no use of them.
    clock.now += 1
    wait_until(lambda: names(client) == {"lasting"})
    for cache in caches:
        with pytest.raises(StaleHandle, match="its idle_seconds ran out"):
            cache.touch()
    assert client.info().cache_bytes == contents(lasting).nbytes
    assert metric(server, "mqa_expired_caches_total") == freed + len(SPECS) + 1


def test_each_kind_of_call_starts_the_idle_time_anew(client, clock):
    cache = create(client, "index", head_dim=128, idle_seconds=60)
    for use in (
        cache.touch,
        lambda: cache.logits(**index_call()),
        lambda: cache.export_blocks(layer=0, block_ids=[0]),
        lambda: client.index_cache("cache"),
        lambda: create(client, "index", head_dim=128, exist_ok=True),
        cache.touch,
    ):
        let_pass(40, clock, client)
        use()
    assert names(client) == {"cache"}


def test_a_load_keeps_its_cache_while_it_checks_the_file(client, clock, tmp_path):
    (source := filled(create(client, "kv", "source"))).save(path := tmp_path / "file")
    cache = create(client, "kv", idle_seconds=60)
    cache.load(path, progress=lambda *_: let_pass(25, clock, client))
    np.testing.assert_array_equal(contents(cache), contents(source))


def test_exist_ok_sets_the_idle_time_only_if_it_gives_one(client):
    given = [None, 30, None, 90]
    caches = [create(client, "kv", exist_ok=True, idle_seconds=seconds) for seconds in given]
    assert [cache.info.idle_seconds for cache in caches] == [None, 30, 30, 90]


def test_bound_calls_keep_all_their_caches(client, linked, clock, messages):
    index = create(linked, "index", "index", block_size=2, idle_seconds=60)
    latent = create(linked, "latent", "latent", idle_seconds=60)
    call = {"q": np.ones((1, 4, 576)), "index_q": np.ones((1, 8, 32)), "weights": np.ones((1, 8))}
    with latent.step(block_tables=[[0, 1]], context_lens=[3]) as step:
        for number in range(7):
            step.select_attend(index, layer=number % 3, **call, k=2, softmax_scale=0.1)
            let_pass(40, clock, client)
    assert messages["SelectAttend"] == 1
    assert names(client) == {"index", "latent"}


def test_a_cache_outlives_its_idle_time_while_its_call_runs_or_waits(serve, clock, monkeypatch):
    with serve() as server, Client(server.address) as client:
        running, waiting, _ = (
            create(client, "index", name, head_dim=128, idle_seconds=60)
            for name in ("running", "waiting", "idle")
        )
        with busy_device(monkeypatch, running) as pool:
            export = pool.submit(waiting.export_blocks, layer=0, block_ids=[0])
            wait_until(lambda: metric(server, "mqa_queue_depth") == 1)
            clock.now += 100
            wait_until(lambda: metric(server, "mqa_queue_depth") == 2)
        export.result()
        wait_until(lambda: "idle" not in names(client))
        let_pass(59, clock, client)
        assert names(client) == {"running", "waiting"}


def test_a_bound_call_that_waits_keeps_its_cache(server, client, clock, monkeypatch):
    cache = create(client, "index", head_dim=128, idle_seconds=60)
    call, entered, release = index_call(), threading.Event(), threading.Event()
    batch = {name: call.pop(name) for name in ("block_tables", "context_lens")}
    create(client, "index", "idle", idle_seconds=60)
    other = create(client, "index", "other")
    with cache.step(**batch) as step, ThreadPoolExecutor(1) as pool:
        for _ in range(5):
            step.select(**call, k=2)
        launch = Engine._launch
        monkeypatch.setattr(
            Engine, "_launch", lambda *a: (entered.set(), release.wait(20), launch(*a))[2]
        )
        pool.submit(other.export_blocks, layer=0, block_ids=[0])
        assert entered.wait(20)
        pending = step.submit.select(**call, k=2)
        wait_until(lambda: metric(server, "mqa_queue_depth") == 1)
        clock.now += 100
        wait_until(lambda: metric(server, "mqa_queue_depth") == 2)
        release.set()
        pending.result()
    wait_until(lambda: "idle" not in names(client))
    assert names(client) == {"cache", "other"}


@pytest.mark.parametrize("seconds", [0, -1, 0.05, float("nan"), float("inf"), "1m", True])
def test_a_bad_idle_time_is_refused(client, seconds):
    with pytest.raises(InvalidArgument, match=f"idle_seconds is '?{seconds}"):
        create(client, "kv", idle_seconds=seconds)
    assert client.list_caches() == []


@pytest.mark.parametrize("option", ["idle_seconds", "k_descale"])
def test_a_server_that_would_ignore_an_option_is_found_out(client, monkeypatch, option):
    describe, unknown = Service._describe, ("descales", "idle_seconds", "last_used")
    monkeypatch.setattr(
        Service, "_describe", lambda *a: {n: x for n, x in describe(*a).items() if n not in unknown}
    )
    with pytest.raises(Unsupported, match=f"{option} is set; this server is too old"):
        create(client, "kv", **FP8, **{option: 5})
    assert client.list_caches() == []


def test_the_metrics_have_each_caches_size_and_last_use(server, client, clock):
    def age(name):
        return time.time() - metric(server, "mqa_cache_last_used_timestamp_seconds", cache=name)

    odd = 'a "name"} 1 \\n {é=\\'
    caches = {name: create(client, kind, name) for name, kind in ((odd, "kv"), ("b", "latent"))}
    for name, cache in caches.items():
        size = metric(server, "mqa_cache_size_bytes", cache=name, kind=cache.info.spec.kind)
        assert size == contents(cache).nbytes
    clock.now += 5000
    caches["b"].touch()
    assert (age(odd), age("b")) == pytest.approx((5000, 0), abs=60)
    listed = [time.time() - cache.last_used for cache in client.list_caches()]
    assert listed == pytest.approx([5000, 0], abs=60)
    caches["b"].delete()
    assert 'cache="b"' not in page(server.metrics_url)[1]


@pytest.mark.parametrize("shows_names", [False, True])
def test_a_server_with_a_token_names_its_caches_in_the_metrics_only_if_told(
    serve, tmp_path, shows_names
):
    (tokens := tmp_path / "tokens").write_text("t" * 16)
    with (
        serve(token_file=tokens, metrics_cache_names=shows_names) as server,
        Client(server.address, token_file=tokens) as client,
    ):
        cache = create(client, "compressor", "private")
        label = "private" if shows_names else str(cache.info.epoch)
        assert metric(server, "mqa_cache_size_bytes", cache=label) == contents(cache).nbytes
        assert ("private" in page(server.metrics_url)[1]) == shows_names
