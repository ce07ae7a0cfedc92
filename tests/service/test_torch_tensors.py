"""Results as torch tensors and in the caller's buffers, on every path."""

import asyncio
import gc
import subprocess
import sys
from dataclasses import fields, replace

import ml_dtypes
import numpy as np
import pytest
import torch

from mqa_client import (
    AsyncClient,
    Client,
    ContextSplit,
    InvalidArgument,
    merge_attention,
    merge_top_k,
)
from mqa_client.wire.tensors import as_array, to_torch
from tests.service.binding import (
    LAYERS,
    assert_same,
    caches_for,
    forget_bindings,
    layer_of,
    opened_with,
    steps,
)

MAIN = {"select": "indices", "logits": "logits", "attend": "output"}
BATCH = [*steps()][-1]
every_call = pytest.mark.parametrize("operation", MAIN)
only_on_a_gpu = pytest.mark.parametrize(
    "lane_server", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(scope="module")
def server(lane_server):
    return lane_server


@pytest.fixture
def device(server):
    """The client's tensors are on a GPU if the server is."""
    return torch.device("cpu" if server.device.arch == "cpu" else "cuda:0")


@pytest.fixture
def torch_client(server, client, lane):
    with Client(server.address, lane=lane, tensors="torch") as torch_client:
        yield torch_client


def call_on(device, operation, layer):
    call = layer_of(operation, layer) | {"layer": layer}
    tensors = {n: torch.as_tensor(x).to(device) for n, x in call.items() if np.ndim(x)}
    return call | tensors | {"q": tensors["q"].bfloat16()}


def tensors_of(result):
    found = {field.name: getattr(result, field.name) for field in fields(result)}
    return {name: x for name, x in found.items() if hasattr(x, "shape")}


def in_numpy(result):
    return replace(result, **{n: as_array(n, x) for n, x in tensors_of(result).items()})


def assert_same_on(device, actual, expected):
    assert {(type(x), x.device) for x in tensors_of(actual).values()} == {(torch.Tensor, device)}
    assert_same(in_numpy(actual), expected)


def ways(cache, step, operation):
    """Outside a step, and then in one: the first is general, and the others are bound."""
    direct, submit = getattr(step, operation), getattr(step.submit, operation)
    yield lambda **call: getattr(cache, operation)(**call, **BATCH)
    yield from [lambda **call: submit(**call).result(), direct] * 3


@every_call
def test_results_are_tensors_on_the_queries_device(
    client, torch_client, device, messages, operation
):
    bound, unary = caches_for(client, operation)
    cache, pairs = opened_with(torch_client, bound), []
    with cache.step(**BATCH) as step:
        for n, way in enumerate(ways(cache, step, operation)):
            call = call_on(device, operation, n % LAYERS)
            with torch.inference_mode(n < 3):
                pairs.append((way(**call), getattr(unary, operation)(**call, **BATCH)))
    for actual, expected in pairs:  # Later calls have left earlier results alone.
        assert_same_on(device, actual, expected)
    assert messages[operation.capitalize()] == len(pairs) + 2


def test_queries_that_move_take_the_results_with_them(client, torch_client, device):
    bound, unary = caches_for(client, "select")
    with opened_with(torch_client, bound).step(**BATCH) as step:
        for place in [device, "numpy", "cpu"] * 3:
            call = call_on(device, "select", 0)
            call["q"] = as_array("q", call["q"]) if place == "numpy" else call["q"].to(place)
            found = torch.device("cpu" if place == "numpy" else place)
            assert_same_on(found, step.select(**call), unary.select(**call, **BATCH))


def test_a_later_step_takes_over_only_a_binding_of_its_own_kind(
    client, torch_client, device, messages
):
    bound, unary = caches_for(client, "select")
    cache = opened_with(torch_client, bound)
    for kind in ["torch", "numpy", "out"] * 2:
        call = call_on(device, "select", 0)
        expected = unary.select(**call, **BATCH)
        if kind == "numpy":
            call["q"] = as_array("q", call["q"])
        out = torch.empty(2, 5, dtype=torch.int32, device=device) if kind == "out" else None
        with cache.step(**BATCH) as step:
            result = step.select(**call, out=out)
        assert_same_on(torch.device("cpu") if kind == "numpy" else device, result, expected)
        assert out is None or result.indices is out
    assert messages["Select"] == 6 + 3


def test_an_async_client_gives_tensors_and_fills_buffers(server, client, lane, device):
    _, unary = caches_for(client, "attend")

    async def run():
        async with AsyncClient(server.address, lane=lane, tensors="torch") as linked:
            cache = await linked.kv_cache("bound")
            step = cache.step(**BATCH)
            for source, batch in [(cache, BATCH), *[(step, {})] * 3]:
                call = call_on(device, "attend", 0)
                for out in (None, torch.empty_like(call["q"])):
                    result = await source.attend(**call, **batch, out=out)
                    assert_same_on(device, result, unary.attend(**call, **BATCH))
                    assert out is None or result.output is out

    asyncio.run(run())


@every_call
@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_the_main_result_is_the_callers_buffer(client, linked, device, messages, operation, kind):
    bound, unary = caches_for(client, operation)
    cache, name = opened_with(linked, bound), MAIN[operation]
    with cache.step(**BATCH) as step:
        for n, way in enumerate(ways(cache, step, operation)):
            call = call_on(device, operation, n % LAYERS)
            expected = getattr(unary, operation)(**call, **BATCH)
            like, stride = getattr(expected, name), 1 + n // 2 % 2
            whole = np.full((*like.shape[:-1], like.shape[-1] * stride), 7, like.dtype)
            whole = whole if kind == "numpy" else to_torch(whole).to(device)
            result = way(**call, out=(out := whole[..., ::stride]))
            assert getattr(result, name) is out
            assert all(type(x) is np.ndarray for x in tensors_of(result).values() if x is not out)
            assert_same(in_numpy(result), expected)
            assert stride == 1 or (whole[..., 1::2] == 7).all()
    assert messages[operation.capitalize()] == 7 + 2


def test_logits_are_as_wide_as_their_buffer(client):
    cache, call = caches_for(client, "logits")[0], call_on("cpu", "logits", 0) | BATCH
    wide = cache.logits(**call, out=np.zeros((2, 70), np.float32))
    assert_same(wide, cache.logits(**call, width=70))
    with pytest.raises(InvalidArgument, match="width is 65; it must be"):
        cache.logits(**call, out=np.zeros((2, 65), np.float32))


def test_fp8_queries_take_a_bfloat16_buffer(client):
    cache, call = caches_for(client, "attend")[0], call_on("cpu", "attend", 0) | BATCH
    call["q"] = call["q"].to(torch.float8_e4m3fn)
    out = np.zeros((2, 8, 64), ml_dtypes.bfloat16)
    assert_same(cache.attend(**call, out=out), cache.attend(**call))


def read_only(array):
    array.flags.writeable = False
    return array


def test_a_bad_buffer_is_refused_before_anything_is_sent(client, linked, messages):
    cache, call = opened_with(linked, caches_for(client, "logits")[0]), call_on("cpu", "logits", 0)
    bad = {
        r"is float32 \[3, 66\]": np.zeros((3, 66), np.float32),
        r"is float32 \[1, 66\]": torch.zeros(1, 66),
        r"is float64 \[2, 66\]": np.zeros((2, 66)),
        r"is bool \[2, 66\]": torch.zeros(2, 66, dtype=torch.bool),
        r"is >f4 \[2, 66\]": np.zeros((2, 66), ">f4"),
        "is read-only": read_only(np.zeros((2, 66), np.float32)),
        "requires grad": torch.zeros(2, 66, requires_grad=True),
        "is broadcast": torch.zeros(66).expand(2, 66),
        "is of type list": [[0.0] * 66] * 2,
    }
    with cache.step(**BATCH) as step:
        for good in (np.zeros((2, 66), np.float32), torch.zeros(2, 66)):
            step.logits(**call, width=66, out=good)
        for way in ways(cache, step, "logits"):
            for fault, out in bad.items():
                with pytest.raises(InvalidArgument, match=rf"out {fault}; .* float32 \[2, 66\]"):
                    way(**call, width=66, out=out)
    assert messages["Logits"] == 2


def test_a_submitted_call_that_is_sent_again_keeps_its_tensors(client, torch_client, device):
    bound, unary = caches_for(client, "select")
    with opened_with(torch_client, bound).step(**BATCH) as step:
        for n in range(4):
            call = call_on(device, "select", 0)
            expected = unary.select(**call, **BATCH)
            if n == 2:
                forget_bindings(step)
            pending = step.submit.select(**call)
            for name in ("q", "weights", "keys"):
                call[name].zero_()
            assert_same_on(device, pending.result(), expected)


def test_a_dropped_call_leaves_its_buffer_alone(client, linked):
    call, out = call_on("cpu", "select", 0), np.full((2, 5), 7, np.int32)
    with opened_with(linked, caches_for(client, "select")[0]).step(**BATCH) as step:
        for _ in range(2):
            step.submit.select(**call, out=out)
            step.select(**call, out=out.copy())
    assert (out == 7).all()


def test_tensors_merge_into_tensors(server, client, device):
    split = ContextSplit([0, 100])
    with Client(server.address, tensors="torch") as torch_client:
        for operation, merge in (("select", merge_top_k), ("attend", merge_attention)):
            caches = caches_for(torch_client, operation)
            parts = [
                getattr(x, operation)(**call_on(device, operation, 0), **BATCH) for x in caches
            ]
            merged, expected = merge(parts, split), merge(map(in_numpy, parts), split)
            for name, tensor in tensors_of(merged).items():
                assert tensor.device == device
                np.testing.assert_array_equal(as_array(name, tensor), getattr(expected, name))
            for cache in caches:
                cache.delete()


def test_only_torch_results_need_torch():
    program = (
        "import sys; sys.modules['torch'] = None\n"
        "from mqa_client import Client\n"
        "Client(); print('made'); Client(tensors='torch')"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout == "made\n"
    assert "InvalidArgument: tensors is 'torch', which cannot be imported" in run.stderr
    with pytest.raises(InvalidArgument, match="tensors is 'jax'; it must be 'numpy' or 'torch'"):
        Client(tensors="jax")


@only_on_a_gpu
def test_copies_keep_their_order_on_the_callers_stream(client, torch_client, device):
    bound, unary = caches_for(client, "attend")
    calls = [call_on(device, "attend", layer) for layer in range(LAYERS)]
    expected = [unary.attend(**call, **BATCH) for call in calls]
    q, stream, results = torch.zeros_like(calls[0]["q"]), torch.cuda.Stream(), []
    torch.cuda.synchronize()
    with opened_with(torch_client, bound).step(**BATCH) as step, torch.cuda.stream(stream):
        for call in calls:
            torch.cuda._sleep(20_000_000)  # The queries are not there yet when they are submitted.
            pending = step.submit.attend(**call | {"q": q.copy_(call["q"])})
            q.zero_()
            torch.cuda._sleep(20_000_000)  # Nor has the copy back begun when it is queued.
            results.append(pending.result())
    stream.synchronize()
    for actual, wanted in zip(results, expected, strict=True):
        assert_same_on(device, actual, wanted)


@every_call
@only_on_a_gpu
def test_a_bound_call_copies_only_to_and_from_pinned_memory(
    client, torch_client, device, operation
):
    call = call_on(device, operation, 0)
    with opened_with(torch_client, caches_for(client, operation)[0]).step(**BATCH) as step:
        for _ in range(6):  # The server is in this process, and copies until it has a graph.
            getattr(step, operation)(**call)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            getattr(step, operation)(**call)
    copies = {event.name for event in profile.events() if event.name.startswith("Memcpy")}
    assert {"Memcpy DtoH (Device -> Pinned)", "Memcpy HtoD (Pinned -> Device)"} <= copies
    assert not any("Pageable" in name for name in copies)


@pytest.mark.parametrize("end", ["closed", "freed"])
@only_on_a_gpu
def test_a_links_memory_is_pinned_from_first_use_to_its_end(server, client, lane, device, end):
    own = Client(server.address, lane=lane)
    step = opened_with(own, caches_for(client, "select")[0]).step(**BATCH)
    for _ in range(2):
        step.select(**call_on("cpu", "select", 0))
    memory = torch.frombuffer(own._transport._idle[0].bound_memory, dtype=torch.uint8)
    assert not memory.is_pinned()
    for _ in range(2):
        step.select(**call_on(device, "select", 0))
    assert memory.is_pinned()
    if end == "closed":
        own.close()
    else:
        del own, step
        gc.collect()
    assert not memory.is_pinned()
