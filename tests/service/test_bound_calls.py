"""After its first layer, a step's call is a header and its tensors, on every kind of link."""

import asyncio
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import numpy as np
import pytest
import torch

from mqa_client import AsyncClient, Client, DeadlineExceeded, InvalidArgument, StaleHandle
from mqa_client.wire import bound as wire
from mqa_server.transport import calls
from tests.service.support import busy_device, index_call, keys_with_logits, metric, wait_until

LAYERS = 6
LINKS = [False, True, "tcp"]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def server(request, serve, tmp_path_factory):
    with serve(request.param, lane_dir=tmp_path_factory.mktemp("l"), lane_port=0) as server:
        yield server


@pytest.fixture(params=LINKS, ids=lambda lane: f"lane={lane}")
def lane(request):
    return request.param


@pytest.fixture
def linked(server, client, lane):
    with Client(server.address, lane=lane) as linked:
        yield linked


@pytest.fixture
def messages(monkeypatch):
    """Counts the calls that the server decodes from a message."""
    counts, decode = Counter(), calls.decode_call

    def counting(operation, *arguments):
        counts[operation.__name__] += 1
        return decode(operation, *arguments)

    monkeypatch.setattr(calls, "decode_call", counting)
    return counts


def normal(*shape):
    return torch.randn(shape).numpy()


def twins(create, **options):
    return [create(name, layers=LAYERS, num_blocks=8, **options) for name in ("bound", "unary")]


def steps():
    """Two sequences grow past a block's end. The second is padding at first."""
    for length in (62, 63, 64, 65, 66):
        other = max(0, length - 63)
        slots = [
            [3, 1][(length - 1) // 64] * 64 + (length - 1) % 64,
            5 * 64 + other - 1 if other else -1,
        ]
        yield {"block_tables": [[3, 1], [5, -1]], "context_lens": [length, other], "slots": slots}


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    for field in fields(expected):
        if field.name != "timings":
            values = getattr(actual, field.name), getattr(expected, field.name)
            np.testing.assert_array_equal(*values, strict=True, err_msg=field.name)
    assert actual.timings.kernel > 0


def layer_of(operation, layer):
    if operation == "attend":
        tensors = {"q": normal(2, 8, 64), "keys": normal(2, 2, 64), "values": normal(2, 2, 64)}
        scales = {
            "k_descale": 0.1 * (layer + 1),
            "v_descale": np.float32(layer + 0.5),
            "softcap": 9,
        }
        return tensors | scales | {"sinks": normal(8), "return_lse": True, "window": 40}
    call = {
        "q": torch.randn(2, 8, 128).bfloat16(),
        "weights": normal(8, 2).T,
        "keys": normal(2, 128),
    }
    call["weights"][0, 0] = np.nan if layer == 3 else 1
    return call | (
        {"k": 5, "return_scores": True, "return_slots": True} if operation == "select" else {}
    )


def caches_for(client, operation):
    if operation == "attend":
        return twins(
            client.create_kv_cache, kv_heads=2, head_dim=64, block_size=64, dtype="fp8_e4m3fn"
        )
    return twins(client.create_index_cache)


@pytest.mark.parametrize("operation", ["select", "logits", "attend"])
def test_bound_calls_give_what_unary_ones_do(server, client, linked, messages, operation):
    bound, unary = caches_for(client, operation)
    bound = (linked.kv_cache if operation == "attend" else linked.index_cache)(bound.info.name)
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
    assert messages[name] == len(pairs) + len(pairs) // LAYERS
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
    assert messages["Select"] == 5 * LAYERS + 5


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
    for bound in (bound for same in step._bound.values() for bound in same):
        bound.link.bindings[bound.number + 5] = bound
        bound.number += 5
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
