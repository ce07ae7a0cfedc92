import asyncio
from collections import Counter

import numpy as np
import pytest

from mqa_client import AsyncClient, Client, InvalidArgument, ResourceExhausted, Unavailable
from mqa_client.transport import retries
from mqa_server.engine.queue import DeviceQueue
from mqa_server.errors import LimitExceeded, Stopping
from tests.service.support import index_call, keys_with_logits

TOKEN = {"keys": keys_with_logits(1), "slots": [0]}
BATCH = {"block_tables": [[0, 1]], "context_lens": [3]}
LAYER = index_call(block_tables=None, context_lens=None)
BLOCK = np.zeros((1, 64 * 132), np.uint8)


def in_step(cache, slots=None, **keys):
    with cache.step(**BATCH, slots=slots) as step:
        return step.logits(**LAYER, **keys)


READS = {
    "logits": lambda _, cache: cache.logits(**index_call()),
    "select": lambda _, cache: cache.select(**index_call(), k=1),
    "step": lambda _, cache: in_step(cache),
    "export": lambda _, cache: cache.export_blocks(layer=0, block_ids=[0]),
}
CHANGES = {
    "append": lambda _, cache: cache.logits(**index_call(), **TOKEN),
    "append in a step": lambda _, cache: in_step(cache, **TOKEN),
    "write": lambda _, cache: cache.write(layer=0, **TOKEN),
    "import": lambda _, cache: cache.import_blocks(layer=0, block_ids=[0], blocks=BLOCK),
    "copy": lambda _, cache: cache.copy_blocks(source_ids=[0], target_ids=[1]),
    "create": lambda client, _: client.create_index_cache("other", layers=1, num_blocks=1),
    "delete": lambda _, cache: cache.delete(),
}


@pytest.fixture(scope="module")
def server(serve):
    with serve() as server:
        yield server


@pytest.fixture
def cache(client):
    cache = client.create_index_cache("index", layers=1, num_blocks=2)
    for call in READS.values():
        call(client, cache)
    return cache


@pytest.fixture
def refuse(monkeypatch):
    """Makes the server refuse its next calls for the device. Returns a count of the tries."""
    monkeypatch.setattr(retries, "_PAUSES", (0.01,))
    hold, tries = DeviceQueue.hold, Counter()

    def start(times, error=Stopping):
        def refusing(*arguments, **options):
            tries["made"] += 1
            if tries["made"] <= times:
                raise error("not now")
            return hold(*arguments, **options)

        monkeypatch.setattr(DeviceQueue, "hold", refusing)
        return tries

    return start


@pytest.mark.parametrize("name", READS)
def test_a_read_is_tried_again(client, cache, refuse, name):
    tries = refuse(3)
    assert READS[name](client, cache) is not None
    assert tries["made"] == 4


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_sent_once(client, cache, refuse, name):
    tries = refuse(1)
    with pytest.raises(Unavailable):
        CHANGES[name](client, cache)
    assert tries["made"] == 1


@pytest.mark.parametrize("limit", [0, 2])
def test_retries_end_at_their_limit(server, cache, refuse, limit):
    async def call():
        async with AsyncClient(server.address, retries=limit) as client:
            await (await client.index_cache("index")).logits(**index_call())

    tries = refuse(limit + 1)
    with pytest.raises(Unavailable, match="not now"):
        asyncio.run(call())
    assert tries["made"] == limit + 1


def test_no_retry_starts_after_the_deadline(cache, refuse, monkeypatch):
    tries = refuse(1)
    monkeypatch.setattr(retries, "_PAUSES", (20,))
    with pytest.raises(Unavailable):
        cache.logits(**index_call(), timeout=10)
    assert tries["made"] == 1


def test_overload_is_not_retried(cache, refuse):
    tries = refuse(1, LimitExceeded)
    with pytest.raises(ResourceExhausted):
        cache.logits(**index_call())
    assert tries["made"] == 1


@pytest.mark.parametrize("value", [-1, 1.5, True, None])
def test_retries_must_be_a_count(value):
    with pytest.raises(InvalidArgument, match="retries is"):
        Client(retries=value)
