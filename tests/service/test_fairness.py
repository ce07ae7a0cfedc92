import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import mqa_kernels
from mqa_client import Client, DeadlineExceeded, StaleHandle
from mqa_kernels.indexer import torch_backend
from mqa_kernels.planning import chunks
from mqa_server.engine import graphs
from mqa_server.engine.engine import Engine
from mqa_server.engine.staging import Staging
from mqa_server.operations.transfers import Write
from mqa_server.transport import service
from tests.service.sabotage import raising
from tests.service.support import index_call, keys_with_logits, metric, wait_until


def test_a_decode_runs_between_the_row_groups_of_a_prefill(serve, monkeypatch):
    order, logits = [], torch_backend.logits
    with (
        serve(max_scratch_bytes=150_000) as server,
        Client(server.address) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        cache, decodes = client.create_index_cache("index", layers=1, num_blocks=2), []

        cache.logits(**index_call())  # The back end's check must see the real kernel.

        def recording(q, *arguments):
            order.append(len(q))
            if len(order) == 1:
                decodes.append(pool.submit(cache.logits, **index_call()))
                wait_until(lambda: metric(server, "mqa_queue_depth") == 1)
            logits(q, *arguments)

        monkeypatch.setattr(torch_backend, "logits", recording)
        chosen = cache.select(**index_call(12, [12]), k=1)
        assert decodes[0].result().logits.shape == (1, 3)
    assert order == [4, 1, 4, 4]
    assert chosen.indices.tolist() == [[0]] * 12


def filled_cache(client, operation):
    """Makes a cache of 256 keys. Returns a function that makes a call of so many rows on it."""
    slots, batch = range(256), {"block_tables": [[0, 1, 2, 3]], "context_lens": [256]}
    q, weights = torch.randn(192, 8, 128), torch.randn(192, 8)
    if operation == "logits":
        cache = client.create_index_cache("c", layers=1, num_blocks=4)
        cache.write(layer=0, keys=torch.randn(256, 128), slots=slots)
        return lambda n: cache.logits(layer=0, q=q[:n], weights=weights[:n], **batch).logits
    cache = client.create_kv_cache("c", layers=1, num_blocks=4, kv_heads=1, head_dim=128)
    keys, values = torch.randn(2, 256, 1, 128)
    cache.write(layer=0, keys=keys, values=values, slots=slots)
    return lambda n: cache.attend(layer=0, q=q[:n], **batch).output


def arrive_in_first_chunk(monkeypatch, server, pool, other):
    """Makes `other` queue while the next call is in its first chunk. Its future joins the list."""
    futures, before = [], chunks.Pacer.before

    def arriving(pacer, pairs):
        before(pacer, pairs)
        if not futures:
            futures.append(pool.submit(other))
            wait_until(lambda: metric(server, "mqa_queue_depth") == 1)

    monkeypatch.setattr(chunks, "TORCH_CHUNK_FLOPS", 10**7)
    monkeypatch.setattr(chunks.Pacer, "before", arriving)
    return futures


@pytest.mark.parametrize("operation", ["attend", "logits"])
def test_a_decode_runs_inside_a_long_call_and_neither_changes(serve, monkeypatch, operation):
    name, finished = {"attend": "attend", "logits": "mqa_logits"}[operation], []
    kernel = getattr(mqa_kernels, name)

    def recording(q, *arguments, **options):
        result = kernel(q, *arguments, **options)
        finished.append(len(q))
        return result

    with serve() as server, Client(server.address) as client, ThreadPoolExecutor(1) as pool:
        call = filled_cache(client, operation)
        prefill, decode = call(192), call(1)
        monkeypatch.setattr(mqa_kernels, name, recording)
        others = arrive_in_first_chunk(monkeypatch, server, pool, lambda: call(1))
        np.testing.assert_array_equal(call(192), prefill)
        np.testing.assert_array_equal(others[0].result(), decode)
    assert finished == [1, 192]


@pytest.mark.parametrize("operation", ["attend", "logits"])
def test_a_long_call_ends_when_its_cache_is_deleted_in_a_pause(serve, monkeypatch, operation):
    with serve() as server, Client(server.address) as client, ThreadPoolExecutor(1) as pool:
        call = filled_cache(client, operation)
        arrive_in_first_chunk(monkeypatch, server, pool, lambda: client.delete_cache("c"))
        with pytest.raises(StaleHandle):
            call(192)
        assert filled_cache(client, operation)(1).shape[0] == 1


@pytest.mark.gpu
def test_a_long_attention_call_of_few_bytes_pauses_and_is_not_replayed(serve, monkeypatch):
    pauses, wait_and = [], Engine._wait_and
    monkeypatch.setattr(Engine, "_wait_and", lambda *a: (pauses.append(1), wait_and(*a)))
    with serve("cuda") as server, Client(server.address) as client:
        cache = client.create_kv_cache("c", layers=1, num_blocks=1, kv_heads=8, head_dim=64)
        q, tables = torch.randn(256, 64, 64).bfloat16(), np.zeros((1, 8192), int)
        for _ in range(3):
            pauses.clear()
            cache.attend(layer=0, q=q, block_tables=tables, context_lens=[2**19], split_kv=8)
            assert pauses
        assert metric(server, "mqa_graph_replays_total") == 0


@pytest.mark.gpu
def test_logits_of_a_growing_width_share_one_graph(serve):
    """A graph for each step would push out other clients' graphs."""
    with serve("cuda") as server, Client(server.address) as client:
        cache = client.create_index_cache("index", layers=1, num_blocks=2)
        cache.write(layer=0, keys=keys_with_logits(*range(128)), slots=range(128))
        whole = cache.logits(**index_call(2, [128, 50]), width=200).logits
        for length in range(113, 129):
            expected = whole[:, :length]
            np.testing.assert_array_equal(
                cache.logits(**index_call(2, [length, 50])).logits, expected, strict=True
            )
        assert metric(server, "mqa_graph_replays_total") == 15


def test_a_large_transfer_pauses_between_its_chunks(serve, monkeypatch):
    pauses, send = [], Staging.send
    with serve() as server, Client(server.address) as client:
        cache = client.create_index_cache("index", layers=1, num_blocks=1500)
        monkeypatch.setattr(
            Staging,
            "send",
            lambda self, payloads, likes, pause, lane: send(
                self, payloads, likes, lambda: (pauses.append(1), pause()), lane
            ),
        )
        blocks = np.random.default_rng(0).integers(256, size=(1500, 8448), dtype=np.uint8)
        cache.import_blocks(layer=0, block_ids=range(1500), blocks=blocks)
        assert len(pauses) == 6
        np.testing.assert_array_equal(cache.export_blocks(layer=0, block_ids=range(1500)), blocks)


def test_a_late_write_cannot_land_after_its_caller_has_written_again(serve, monkeypatch):
    """The first write is held up on its way, and the server never hears that it has expired."""
    arrived, release, write = threading.Event(), threading.Event(), Write.prepare

    def held_up_once(*arguments):
        if not arrived.is_set():
            arrived.set()
            release.wait(20)
        return write(*arguments)

    with serve() as server, Client(server.address) as client:
        cache = client.create_index_cache("index", layers=1, num_blocks=2)
        monkeypatch.setattr(Write, "prepare", held_up_once)
        monkeypatch.setattr(service, "_check_present", lambda _: None)
        with pytest.raises(DeadlineExceeded):
            cache.write(layer=0, keys=keys_with_logits(1), slots=[0], timeout=1)
        assert arrived.wait(20)
        cache.write(layer=0, keys=keys_with_logits(2), slots=[0])
        release.set()
        wait_until(lambda: metric(server, "mqa_requests_total", operation="Write") == 2)
        assert cache.logits(**index_call(lens=[1])).logits.item() == 2


@pytest.mark.gpu
def test_a_call_runs_without_a_graph_if_none_fits(serve, monkeypatch):
    monkeypatch.setattr(graphs, "bytes_of", raising(torch.OutOfMemoryError()))  # In mid-capture.
    with serve("cuda") as server, Client(server.address) as client:
        cache = client.create_index_cache("index", layers=1, num_blocks=2)
        cache.write(layer=0, keys=keys_with_logits(1, 2, 3), slots=range(3))
        for _ in range(3):
            assert cache.logits(**index_call()).logits.tolist() == [[1, 2, 3]]
        assert metric(server, "mqa_graph_replays_total") == 0
