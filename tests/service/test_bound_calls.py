"""After its first layer, a step's call is a header and its tensors, on every kind of link."""

import asyncio
import mmap
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mqa_client import AsyncClient, Client, DeadlineExceeded, InvalidArgument, StaleHandle
from mqa_client import steps as client_steps
from mqa_client.transport import links
from mqa_client.wire import bound as wire
from tests.service.binding import (
    BINDINGS,
    LAYERS,
    LINKS,
    assert_same,
    caches_for,
    forget_bindings,
    layer_of,
    normal,
    opened_with,
    steps,
)
from tests.service.support import busy_device, index_call, keys_with_logits, metric, wait_until


@pytest.fixture(scope="module")
def server(lane_server):
    return lane_server


@pytest.mark.parametrize("operation", ["select", "logits", "attend"])
def test_bound_calls_give_what_unary_ones_do(server, client, linked, messages, operation):
    bound, unary = caches_for(client, operation)
    bound = opened_with(linked, bound)
    name, pairs = operation.capitalize(), []
    before = metric(server, "mqa_requests_total", operation=name, status="OK")
    for batch in steps():
        with bound.step(**batch) as step:
            for layer in range(LAYERS):
                call = layer_of(operation, layer) | {"layer": layer}
                pairs.append(
                    (getattr(step, operation)(**call), getattr(unary, operation)(**call, **batch))
                )
    for actual, expected in pairs:  # Later calls have left earlier results alone.
        assert_same(actual, expected)
    assert messages[name] - len(pairs) <= BINDINGS[operation]
    wait_until(
        lambda: (
            metric(server, "mqa_requests_total", operation=name, status="OK")
            == before + 2 * len(pairs)
        )
    )


def test_an_async_client_binds_too(server, client, lane, messages):
    _, unary = caches_for(client, "select")

    async def run():
        async with AsyncClient(server.address, lane=lane) as linked:
            cache = await linked.index_cache("bound")
            for batch in steps():
                async with cache.step(**batch) as step:
                    for layer in range(LAYERS):
                        call = layer_of("select", layer) | {"layer": layer}
                        assert_same(await step.select(**call), unary.select(**call, **batch))

    asyncio.run(run())
    assert messages["Select"] <= 5 * LAYERS + BINDINGS["select"]


@pytest.fixture
def step(client, linked):
    """A step whose logits have been bound, and on a GPU captured. They are 1, 2 and 3."""
    client.create_index_cache("index", layers=2, num_blocks=2)
    cache = linked.index_cache("index")
    cache.write(layer=0, keys=keys_with_logits(1, 2, 3), slots=range(3))
    with cache.step(block_tables=[[0, 1]], context_lens=[3], slots=[2]) as step:
        for _ in range(5):
            assert logits(step) == logits(step, keys=keys_with_logits(3)) == [1, 2, 3]
        yield step


def logits(step, **changes):
    return (
        step.logits(**index_call(block_tables=None, context_lens=None) | changes).logits[0].tolist()
    )


def test_a_layers_scales_and_sinks_are_checked_at_every_call(client, linked):
    caches_for(client, "attend")
    with linked.kv_cache("bound").step(**next(steps())) as step:
        call = layer_of("attend", 0) | {"layer": 0}
        for _ in range(5):
            expected = step.attend(**call)
        for bad, message in (
            ({"k_descale": -1.0}, "k_descale is -1.0; it must be from"),
            ({"v_descale": 1e300}, "v_descale is inf"),
            ({"sinks": np.full(8, np.nan, np.float32)}, r"sinks\[0\] is nan; it must be finite"),
            ({"layer": LAYERS}, f"layer is {LAYERS}; it must be"),
            ({"timeout": -1}, "timeout is -1"),
        ):
            with pytest.raises(InvalidArgument, match=message):
                step.attend(**call | bad)
            assert_same(step.attend(**call), expected)


def test_a_deleted_cache_is_not_read(client, step):
    client.delete_cache("index")
    with pytest.raises(StaleHandle):
        logits(step)


def test_a_call_that_the_server_has_forgotten_is_sent_again_as_a_message(step, messages):
    forget_bindings(step)
    assert logits(step) == logits(step) == [1, 2, 3]
    assert messages["Logits"] == 1


def test_more_shapes_than_places_stay_right(step):
    for width in [*range(3, 5 + wire.BINDINGS_PER_LINK)] * 2:
        assert logits(step, width=width) == [1, 2, 3] + [-np.inf] * (width - 3)


def test_a_write_that_passed_its_deadline_never_lands(server, client, step, monkeypatch):
    if server.device.arch != "cpu":
        pytest.skip("the device is held inside the torch back end")
    with busy_device(monkeypatch, client.index_cache("index")), pytest.raises(DeadlineExceeded):
        logits(step, keys=keys_with_logits(9), timeout=0.2)
    monkeypatch.undo()
    assert logits(step) == [1, 2, 3]
    assert logits(step, keys=keys_with_logits(4)) == [1, 2, 4]


def test_sixteen_clients_on_mixed_paths_equal_the_serial_results(server, client):
    cache = client.create_index_cache("index", layers=LAYERS, num_blocks=16)
    for layer in range(LAYERS):
        cache.write(layer=layer, keys=normal(1024, 128), slots=range(1024))
    work = [
        (
            {"block_tables": [[n, 15 - n]], "context_lens": [70 + n]},
            {"q": normal(1, 8, 128), "weights": normal(1, 8), "k": 9},
        )
        for n in range(16)
    ]
    order = [*range(LAYERS)] * 3

    def concurrent(n):
        (batch, call), paths = work[n], [None, *LINKS]
        with Client(server.address, lane=paths[n % len(paths)] or False) as own:
            handle = own.index_cache("index")
            if paths[n % len(paths)] is None:
                return [handle.select(layer=i, **batch, **call).indices.tolist() for i in order]
            with handle.step(**batch) as step:
                return [step.select(layer=i, **call).indices.tolist() for i in order]

    serial = [[cache.select(layer=i, **b, **c).indices.tolist() for i in order] for b, c in work]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(concurrent, range(16))) == serial


def test_a_bound_call_makes_few_python_calls_in_the_client(step):
    call, count = index_call(block_tables=None, context_lens=None), Counter()
    call |= {name: call[name].numpy() for name in ("q", "weights")}
    step.logits(**call)
    sys.setprofile(lambda frame, event, _: count.update([frame.f_code] if event == "call" else []))
    try:
        step.logits(**call)
    finally:
        sys.setprofile(None)
    assert sum(n for code, n in count.items() if "mqa_client" in code.co_filename) <= 20


def strided(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


FORMS = {
    "float64": (lambda x: x.astype(np.float64) * (1 + 1e-9), np.float64),
    "strided": (strided, lambda x: np.array([x], np.float32)),
    "big-endian": (lambda x: x.astype(">f4"), np.array),
    "broadcast": (lambda x: np.broadcast_to(x[:1], x.shape), lambda x: int(x * 10)),
    "list": (np.ndarray.tolist, np.float16),
    "torch": (torch.from_numpy, torch.tensor),
    "torch float64": (lambda x: torch.from_numpy(x).double(), lambda x: torch.tensor([x])),
    "torch strided": (lambda x: torch.from_numpy(strided(x)), float),
    "parameter": (lambda x: torch.nn.Parameter(torch.from_numpy(x)), float),
}


@pytest.mark.parametrize("form", FORMS)
def test_tensors_and_scales_of_any_form_are_bound(client, linked, messages, form):
    (bound, unary), batch = caches_for(client, "attend"), next(steps())
    tensor, scale = FORMS[form]
    with opened_with(linked, bound).step(**batch) as step:
        for layer in np.arange(LAYERS):
            call = layer_of("attend", int(layer)) | {"layer": layer, "timeout": np.float32(100)}
            call |= {name: tensor(call[name]) for name in ("q", "keys", "values", "sinks")}
            call |= {name: scale(call[name]) for name in ("k_descale", "v_descale")}
            assert_same(step.attend(**call), unary.attend(**call, **batch))
    assert messages["Attend"] == LAYERS + 1


def test_arguments_that_change_between_layers_are_honoured(client, linked):
    (bound, unary), batch = caches_for(client, "attend"), [*steps()][-1]
    changes = [
        {"softcap": 1e-60},
        {"softcap": 0.5},
        {"softcap": 0},
        {"softcap": None},
        {"window": 1},
        {"window": None},
        {"softmax_scale": 0.0},
        {"softmax_scale": 2},
        {"k_descale": None},
        {"sinks": None},
        {"return_lse": np.False_},
        {"q": normal(2, 8, 64).astype(np.float16)},
    ]
    with opened_with(linked, bound).step(**batch) as step:
        for change in changes * 2:
            call = layer_of("attend", 1) | {"layer": 1} | change
            assert_same(step.attend(**call), unary.attend(**call, **batch))
        for bad in ({"window": 40.0}, {"softcap": True}, {"return_lse": 1}, {"layer": True}):
            with pytest.raises(InvalidArgument, match=f"{min(bad)} is"):
                step.attend(**layer_of("attend", 1) | {"layer": 1} | bad)


def test_threads_that_share_a_step_get_their_own_answers(step):
    def scaled(scale):
        return [logits(step, weights=np.full((1, 8), scale, np.float32)) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(scaled, range(4))) == [[[n, 2 * n, 3 * n]] * 20 for n in range(4)]


def test_a_binding_is_dropped_if_its_number_has_gone_to_another(step, monkeypatch):
    """Other threads may use the link between a call's reply and the keeping of its binding."""
    accept = client_steps.accept

    def accept_late(*arguments):
        monkeypatch.undo()
        for _ in range(wire.BINDINGS_PER_LINK):  # A step that had ended would pass its number on.
            logits(step._cache.step(block_tables=[[0]], context_lens=[2]), width=4)
        return accept(*arguments)

    monkeypatch.setattr(client_steps, "accept", accept_late)
    assert logits(step, width=4) == logits(step, width=4) == [1, 2, 3, -np.inf]


def test_calls_that_bind_together_share_their_links_memory(server, client, monkeypatch):
    """Mapping memory gives up the GIL, so another thread can make a whole call meanwhile."""
    cache = client.create_index_cache("index", layers=2, num_blocks=2)
    cache.write(layer=0, keys=keys_with_logits(1, 2, 3), slots=range(3))
    new_memory = mmap.mmap

    def map_after_another_call(*arguments, **options):
        monkeypatch.undo()
        assert [logits(short), logits(short)] == [[1, 2]] * 2
        return new_memory(*arguments, **options)

    with Client(server.address, lane="tcp") as own:
        cache = own.index_cache("index")
        long, short = (cache.step(block_tables=[[0]], context_lens=[n]) for n in (3, 2))
        monkeypatch.setattr(
            links, "mmap", SimpleNamespace(**vars(mmap) | {"mmap": map_after_another_call})
        )
        for _ in range(3):
            assert [logits(long), logits(short)] == [[1, 2, 3], [1, 2]]
