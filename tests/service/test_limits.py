import time

import numpy as np
import pytest

from mqa_client import Client, DeadlineExceeded, ResourceExhausted, StaleHandle
from tests.service.support import busy_device, index_call, keys_with_logits, metric, wait_until


@pytest.fixture
def small(serve):
    limits = {"max_request_bytes": 2**16, "max_reply_bytes": 2**13, "max_scratch_bytes": 2**16}
    server = serve(**limits, max_rows=4, max_queue=2, max_caches=2, max_cache_bytes=10**6)
    with server, Client(server.address) as client:
        yield server, client, client.create_index_cache("index", layers=1, num_blocks=9)


def test_each_limit_is_refused_by_name_without_the_device(small, monkeypatch):
    _, client, cache = small
    kv = client.create_kv_cache("kv", layers=1, num_blocks=1, kv_heads=1, head_dim=64)
    long_row = {"q": np.zeros((1, 8, 64)), "block_tables": [[0] * 64], "context_lens": [4096]}
    with busy_device(monkeypatch, cache):
        for call, message in [
            (
                lambda: cache.logits(**index_call(5, [3] * 5)),
                "rows in q is 5; the limit, max_rows, is 4",
            ),
            (
                lambda: cache.logits(**index_call(), width=2049),
                "is 8196; the limit, max_reply_bytes, is 8192",
            ),
            (lambda: cache.select(**index_call(), k=2048, return_scores=True), "max_reply_bytes"),
            (lambda: cache.export_blocks(layer=0, block_ids=[0]), "max_reply_bytes"),
            (
                lambda: cache.copy_blocks(source_ids=range(9), target_ids=range(9)),
                "max_scratch_bytes",
            ),
            (lambda: kv.attend(layer=0, **long_row, split_kv=64), "max_scratch_bytes"),
            (
                lambda: cache.select(**index_call(lens=[2**14], block_tables=[[0] * 256]), k=1),
                "max_scratch_bytes",
            ),
            (
                lambda: cache.write(layer=0, keys=np.zeros((129, 128)), slots=range(129)),
                "65536.*max_request_bytes",
            ),
            (lambda: client.create_index_cache("third", layers=1, num_blocks=1), "max_caches"),
        ]:
            with pytest.raises(ResourceExhausted, match=message):
                call()


def test_a_full_queue_refuses_at_once_and_recovers(small, monkeypatch):
    server, client, cache = small
    write = {"layer": 0, "keys": keys_with_logits(1), "slots": [0]}
    with busy_device(monkeypatch, cache) as pool:
        waiting = [pool.submit(cache.write, **write) for _ in range(2)]
        wait_until(lambda: metric(server, "mqa_queue_depth") == 2)
        with pytest.raises(ResourceExhausted, match="max_queue, is 2"):
            cache.write(**write)
        assert client.info().limits.max_queue == 2
    assert all(call.result().queue > 0 for call in waiting)
    assert metric(server, "mqa_queue_depth") == 0


def test_a_write_that_expires_in_the_queue_never_lands(small, monkeypatch):
    server, _, cache = small
    with busy_device(monkeypatch, cache):
        with pytest.raises(DeadlineExceeded):
            cache.write(layer=0, keys=keys_with_logits(1), slots=[0], timeout=1)
        time.sleep(0.5)  # For the news to reach the server.
    wait_until(lambda: metric(server, "mqa_requests_total", operation="Write") == 1)
    assert metric(server, "mqa_requests_total", operation="Write", status="DEADLINE_EXCEEDED") == 1
    assert metric(server, "mqa_stage_duration_seconds_count", operation="Write") == 0


def test_a_call_behind_a_delete_finds_its_cache_gone(small, monkeypatch):
    server, _, cache = small
    with busy_device(monkeypatch, cache) as pool:
        pool.submit(cache.delete)
        wait_until(lambda: metric(server, "mqa_queue_depth") == 1)
        late = pool.submit(cache.write, layer=0, keys=keys_with_logits(1), slots=[0])
        wait_until(lambda: metric(server, "mqa_queue_depth") == 2)
    with pytest.raises(StaleHandle):
        late.result()
