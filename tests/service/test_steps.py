"""Steps, on a stream and on a lane."""

import asyncio
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import mqa_kernels
from mqa_client import (
    AsyncClient,
    Client,
    DeadlineExceeded,
    InvalidArgument,
    MqaError,
    ResourceExhausted,
    StaleHandle,
    Unavailable,
)
from mqa_kernels.indexer import torch_backend
from tests.service.support import busy_device, index_call, keys_with_logits, metric, wait_until

both_links = pytest.mark.parametrize("lane", [False, True], ids=["stream", "lane"])
BATCH = {"block_tables": [[0, 1]], "context_lens": [3]}


@pytest.fixture(scope="module")
def lane_dir():
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        yield folder


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def server(request, serve, lane_dir):
    with serve(request.param, lane_dir=lane_dir, lane_bytes=1 << 20) as server:
        yield server


def layer_call(layer, *logits, **changes):
    call = index_call(layer=layer, keys=keys_with_logits(*logits) if logits else None, **changes)
    return {name: value for name, value in call.items() if name not in BATCH}


@both_links
def test_a_step_is_planned_once_and_each_layer_has_its_own_keys(server, client, lane, monkeypatch):
    cache = client.create_index_cache("index", layers=6, num_blocks=2)
    cache.select(**index_call(), k=1)  # A first call runs the self-check, which plans too.
    plans, plan_select = [], mqa_kernels.plan_select
    monkeypatch.setattr(
        mqa_kernels, "plan_select", lambda *a, **k: plans.append(1) or plan_select(*a, **k)
    )
    with Client(server.address, lane=lane) as own:
        with own.index_cache("index").step(
            block_tables=[[1]], context_lens=[3], slots=[64, 65, 66]
        ) as step:
            for layer in range(6):
                result = step.select(
                    **layer_call(layer, *np.roll([9, 1, 2], layer)), k=1, return_slots=True
                )
                assert (result.indices.item(), result.slots.item()) == (layer % 3, 64 + layer % 3)
            assert [step.logits(**layer_call(n)).logits[0, 0] for n in range(6)] == [9, 2, 1] * 2
        with pytest.raises(MqaError, match="the step has ended"):
            step.logits(**layer_call(0))
    assert len(plans) == 1


@both_links
def test_an_error_fails_one_call_and_leaves_the_step_usable(server, client, lane):
    client.create_index_cache("index", layers=1, num_blocks=2)
    with Client(server.address, lane=lane) as own:
        cache = own.index_cache("index")
        with cache.step(**BATCH, slots=range(3)) as step:
            for change, message in [
                ({"layer": 1}, "layer is 1"),
                ({"weights": np.ones((1, 3))}, "weights has shape"),
                ({"context_lens": [3]}, "in a step, they are the step's"),
            ]:
                with pytest.raises(InvalidArgument, match=message):
                    step.logits(**layer_call(0, 7, 7, 7) | change)
            assert step.logits(**layer_call(0)).logits.tolist() == [[0, 0, 0]]
            with (
                cache.step(block_tables=[[5]], context_lens=[1]) as bad,
                pytest.raises(InvalidArgument, match="block_tables"),
            ):
                bad.logits(**layer_call(0))
            assert step.logits(**layer_call(0, 1, 2, 3)).logits.tolist() == [[1, 2, 3]]
            wait_until(lambda: metric(server, "mqa_streams") == 1)
            cache.delete()
            with pytest.raises(StaleHandle):
                step.logits(**layer_call(0))


@both_links
def test_every_call_of_a_malformed_step_is_told_the_cause(server, client, lane):
    def refusals():
        return metric(server, "mqa_requests_total", operation="Logits", status="INVALID_ARGUMENT")

    client.create_index_cache("index", layers=2, num_blocks=2)
    before, lens = refusals(), np.ones((1,) * 9, np.int32)
    with (
        Client(server.address, lane=lane) as own,
        own.index_cache("index").step(block_tables=[[0]], context_lens=lens) as step,
    ):
        for layer in range(2):
            with pytest.raises(InvalidArgument, match=r"context_lens\.shape has 9 sizes"):
                step.logits(**layer_call(layer))
    assert refusals() - before == 2


@both_links
def test_more_open_steps_than_a_stream_has_places(server, client, lane):
    client.create_index_cache("index", layers=1, num_blocks=1)
    with Client(server.address, lane=lane) as own:
        steps = [
            own.index_cache("index").step(block_tables=[[0]], context_lens=[n]) for n in range(20)
        ]
        assert [step.logits(**layer_call(0)).logits.shape[1] for step in steps * 2] == [
            *range(20)
        ] * 2


@both_links
def test_async_micro_batches_in_flight_together(server, client, lane):
    client.create_kv_cache("kv", layers=3, num_blocks=4, kv_heads=1, head_dim=64)

    async def micro_batch(cache, block):
        async with cache.step(block_tables=[[block]], context_lens=[1], slots=[block * 64]) as step:
            outputs = []
            for layer in range(3):
                new = np.full((1, 1, 64), 10.0 * block + layer)
                result = await step.attend(
                    layer=layer, q=np.zeros((1, 8, 64)), keys=new, values=new
                )
                outputs.append(result.output.mean())
            with pytest.raises(InvalidArgument, match="window is 0"):
                await step.attend(layer=0, q=np.zeros((1, 8, 64)), window=0)
            return outputs

    async def session():
        async with AsyncClient(server.address, lane=lane) as own:
            cache = await own.kv_cache("kv")
            return await asyncio.gather(*(micro_batch(cache, block) for block in range(4)))

    assert asyncio.run(session()) == [
        [10 * block + layer for layer in range(3)] for block in range(4)
    ]


def test_tensors_larger_than_the_lane_and_the_staging_memory(server, client):
    client.create_index_cache("index", layers=1, num_blocks=2)
    with Client(server.address, lane=True) as own:
        call = index_call(1100, [3] * 1100, keys=keys_with_logits(1, 2, 3), slots=range(3))
        call["weights"] *= torch.arange(1100)[:, None]
        logits = own.index_cache("index").logits(**call, width=1000).logits
    np.testing.assert_array_equal(logits[:, :3], np.outer(range(1100), [1, 2, 3]))


def test_sixteen_clients_get_the_serial_results(server, client):
    cache = client.create_index_cache("index", layers=2, num_blocks=8)
    for layer in range(2):
        cache.write(layer=layer, keys=torch.randn(512, 128), slots=range(512))
    batches = [
        {"block_tables": [torch.randperm(8).tolist()], "context_lens": [500 - n]} for n in range(16)
    ]
    calls = [
        {"q": torch.randn(1, 8, 128), "weights": torch.randn(1, 8), "k": 32} for _ in range(16)
    ]

    def concurrent(n):
        with (
            Client(server.address, lane=n % 2 == 1) as own,
            own.index_cache("index").step(**batches[n]) as step,
        ):
            return [step.select(layer=i % 2, **calls[n]).indices.tolist() for i in range(6)]

    serial = [
        [cache.select(layer=i % 2, **batches[n], **calls[n]).indices.tolist() for i in range(6)]
        for n in range(16)
    ]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(concurrent, range(16))) == serial


@pytest.mark.gpu
@pytest.mark.parametrize("operation", ["select", "logits", "unified", "paged_decode"])
@both_links
def test_graph_replays_match_the_library_as_sequences_grow(serve, lane_dir, operation, lane):
    """Three layers, with padding rows, over steps that cross buckets."""
    tables, attends = torch.randperm(4 * 1100).view(4, -1), operation not in ("select", "logits")
    with serve("cuda", lane_dir=lane_dir) as server, Client(server.address, lane=lane) as client:
        if attends:
            cache = client.create_kv_cache("c", layers=3, num_blocks=4400, kv_heads=1, head_dim=64)
            layout = mqa_kernels.KVLayout(kv_heads=1, head_dim=64, block_size=64)
            local = [mqa_kernels.KVCache.zeros(layout, 4400, "cuda") for _ in range(3)]
        else:
            cache = client.create_index_cache("c", layers=3, num_blocks=4400)
            local = [
                mqa_kernels.IndexCache.zeros(mqa_kernels.IndexLayout(), 4400, "cuda")
                for _ in range(3)
            ]
        for longest in [*range(60, 70), *range(70_000, 70_006)]:
            lens = torch.tensor([longest, 0, longest // 2, 1])
            last = (lens - 1).clamp(min=0)
            slots = (tables[range(4), last // 64] * 64 + last % 64).where(lens > 0, -1)
            rows = mqa_kernels.Rows.decode(tables, lens)
            with cache.step(block_tables=tables, context_lens=lens, slots=slots) as step:
                for layer, own in enumerate(local):
                    check = check_attention if attends else check_indexer
                    check(step, operation, layer, own, rows, slots)
        assert metric(server, "mqa_graph_replays_total") >= 32


def check_attention(step, kernel, layer, own, rows, slots):
    q, (keys, values), sinks = (
        torch.randn(4, 8, 64).bfloat16(),
        torch.randn(2, 4, 1, 64),
        torch.randn(8),
    )
    result = step.attend(
        layer=layer, q=q, keys=keys, values=values, sinks=sinks, kernel=kernel, return_lse=True
    )
    mqa_kernels.write_kv(own, keys.cuda(), values.cuda(), slots)
    plan = mqa_kernels.plan_attention(own, rows, heads=8, kernel=kernel)
    output, lse = mqa_kernels.attend(q.cuda(), own, plan, mqa_kernels.Scoring(sinks=sinks.cuda()))
    np.testing.assert_array_equal(result.output.astype(np.float32), output.float().cpu())
    np.testing.assert_array_equal(result.lse, lse.cpu())


def check_indexer(step, operation, layer, own, rows, slots):
    call = {"q": torch.randn(4, 8, 128), "weights": torch.randn(4, 8), "keys": torch.randn(4, 128)}
    mqa_kernels.write_index_keys(own, call["keys"].cuda(), slots)
    queries = (call["q"].cuda(), call["weights"].cuda(), own)
    if operation == "logits":
        expected = mqa_kernels.mqa_logits(*queries, mqa_kernels.plan_logits(own, rows, heads=8))
        np.testing.assert_array_equal(step.logits(layer=layer, **call).logits, expected.cpu())
        return
    result = step.select(layer=layer, **call, k=50, return_scores=True, return_slots=True)
    expected = mqa_kernels.select(
        *queries, mqa_kernels.plan_select(own, rows, heads=8, k=50), return_slots=True
    )
    for name in ("indices", "scores", "slots"):
        np.testing.assert_array_equal(getattr(result, name), getattr(expected, name).cpu())


@both_links
def test_a_call_that_expires_never_lands_and_the_step_goes_on(serve, lane_dir, lane, monkeypatch):
    with serve(lane_dir=lane_dir) as server, Client(server.address, lane=lane) as client:
        cache = client.create_index_cache("index", layers=1, num_blocks=2)
        with cache.step(**BATCH, slots=range(3)) as step:
            with monkeypatch.context() as patch, busy_device(patch, cache):
                with pytest.raises(DeadlineExceeded):
                    step.logits(**layer_call(0, 1, 2, 3), timeout=0.5)
                time.sleep(0.2)
            assert step.logits(**layer_call(0)).logits.tolist() == [[0, 0, 0]]


@both_links
def test_streams_are_bounded_and_end_with_the_server(serve, lane_dir, lane):
    with serve(lane_dir=lane_dir, max_streams=1) as server:
        first, second = (Client(server.address, lane=lane) for _ in range(2))
        step = first.create_index_cache("index", layers=1, num_blocks=2).step(**BATCH)
        step.logits(**layer_call(0))
        with second, pytest.raises(ResourceExhausted, match="max_streams"):
            second.index_cache("index").step(**BATCH).logits(**layer_call(0))
    with first, pytest.raises(Unavailable):
        step.logits(**layer_call(0))


@both_links
def test_a_call_under_way_is_answered_before_the_server_stops(serve, lane_dir, lane, monkeypatch):
    server, stopping = serve(lane_dir=lane_dir), []
    with Client(server.address, lane=lane) as client, ThreadPoolExecutor(1) as pool:
        step = client.create_index_cache("index", layers=1, num_blocks=2).step(**BATCH)
        step.logits(**layer_call(0))  # The back end's check must see the real kernel.
        monkeypatch.setattr(
            torch_backend,
            "logits",
            lambda *_: (stopping.append(pool.submit(server.stop)), time.sleep(0.5)),
        )
        assert step.logits(**layer_call(0)).logits.shape == (1, 3)
        stopping[0].result()


def test_a_client_that_is_dropped_gives_its_stream_back(serve):
    with serve() as server:
        cache = Client(server.address).create_index_cache("index", layers=1, num_blocks=2)
        cache.step(**BATCH).logits(**layer_call(0))
        assert metric(server, "mqa_streams") == 1
        del cache
        wait_until(lambda: metric(server, "mqa_streams") == 0)
