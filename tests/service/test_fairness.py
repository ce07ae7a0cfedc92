import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mqa_client import Client, DeadlineExceeded
from mqa_kernels.indexer import torch_backend
from mqa_server import dispatch, service
from tests.service.support import index_call, keys_with_logits, metric, wait_until


def test_a_decode_runs_between_the_row_groups_of_a_prefill(serve, monkeypatch):
    order, logits = [], torch_backend.logits
    with (
        serve(max_scratch_bytes=150_000) as server,
        Client(server.address) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        cache, decodes = client.create_index_cache("index", layers=1, num_blocks=2), []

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


def test_a_large_transfer_pauses_between_its_pieces(serve, monkeypatch):
    pauses, send = [], dispatch.Staging.send
    with serve() as server, Client(server.address) as client:
        cache = client.create_index_cache("index", layers=1, num_blocks=1500)
        monkeypatch.setattr(
            dispatch.Staging,
            "send",
            lambda self, payloads, likes, pause: send(
                self, payloads, likes, lambda: (pauses.append(1), pause())
            ),
        )
        blocks = np.random.default_rng(0).integers(256, size=(1500, 8448), dtype=np.uint8)
        cache.import_blocks(layer=0, block_ids=range(1500), blocks=blocks)
        assert len(pauses) == 3
        np.testing.assert_array_equal(cache.export_blocks(layer=0, block_ids=range(1500)), blocks)


def test_a_late_write_cannot_land_after_its_caller_has_written_again(serve, monkeypatch):
    """The first write is held up on its way, and the server never hears that it has expired."""
    arrived, release, write = threading.Event(), threading.Event(), dispatch.TRANSFERS["Write"]

    def held_up_once(host, request):
        if not arrived.is_set():
            arrived.set()
            release.wait(20)
        return write(host, request)

    with serve() as server, Client(server.address) as client:
        cache = client.create_index_cache("index", layers=1, num_blocks=2)
        monkeypatch.setitem(dispatch.TRANSFERS, "Write", held_up_once)
        monkeypatch.setattr(service, "_check_present", lambda _: None)
        with pytest.raises(DeadlineExceeded):
            cache.write(layer=0, keys=keys_with_logits(1), slots=[0], timeout=1)
        assert arrived.wait(20)
        cache.write(layer=0, keys=keys_with_logits(2), slots=[0])
        release.set()
        wait_until(lambda: metric(server, "mqa_requests_total", operation="Write") == 2)
        assert cache.logits(**index_call(lens=[1])).logits.item() == 2
