"""Programs that fork with a client in use: `python forking.py SCENARIO ADDRESS WAY`.

They run in a process of their own, as the tests' process has a gRPC server in it.
"""

import asyncio
import gc
import os
import signal
import sys
import threading
from contextlib import nullcontext

import numpy as np

from mqa_client import AsyncClient, Client, MqaError

KEYS = 8
BATCH = {"block_tables": [[0]], "context_lens": [KEYS]}


def query(key):
    """Arguments under which `key` alone is selected."""
    return {"layer": 0, "q": np.eye(128)[None, None, key], "weights": [[1.0]], "k": 1}


def fork(child):
    """The child leaves by a full exit, which runs every finaliser."""
    if pid := os.fork():
        return pid
    signal.alarm(40)
    child()
    gc.collect()
    sys.exit(0)


def succeeded(pid):
    return os.waitpid(pid, 0)[1] == 0


def refusal(call):
    try:
        call()
    except MqaError as error:
        return str(error)
    return "no error"


def check_all_are_refused(address):
    assert "'spawn'" in refusal(Client(address).info)
    assert "'spawn'" in refusal(lambda: asyncio.run(AsyncClient(address).info()))


def lane_of(way):
    return "tcp" if "tcp" in way else "lane" in way


def opened(cache, way):
    """What to call `select` on, and the batch that it needs."""
    return (cache.step(**BATCH), {}) if "step" in way else (cache, BATCH)


def check_answers(source, batch, key):
    for _ in range(30):
        assert source.select(**query(key), **batch).indices.item() == key


async def check_async_client(address, way, key):
    async with AsyncClient(address, lane=lane_of(way)) as client:
        source, batch = opened(await client.index_cache("forks"), way)
        assert (await source.select(**query(key), **batch)).indices.item() == key


def idle(address, way):
    client = Client(address, lane=lane_of(way))
    source, batch = opened(client.index_cache("forks"), way)
    check_answers(source, batch, 0)

    def inherit(key):
        with client, source if "step" in way else nullcontext():
            check_answers(source, batch, key)

    def start_anew():
        check_answers(*opened(Client(address, lane=lane_of(way)).index_cache("forks"), way), 3)
        asyncio.run(check_async_client(address, way, 4))

    def fork_again():
        check_answers(source, batch, 5)
        assert succeeded(fork(lambda: inherit(6)))

    tasks = [lambda: inherit(1), lambda: inherit(2), start_anew, fork_again, client.close, list]
    children = [fork(task) for task in tasks]
    check_answers(source, batch, 7)
    assert all(map(succeeded, children))
    check_answers(source, batch, 0)


def repeatedly(address, way):
    """gRPC shuts down in the background. A fork that did not wait for it hung one child in 20."""
    source, batch = opened(Client(address).index_cache("forks"), way)

    def answer(key):
        return source.select(**query(key), **batch).indices.item()

    for _ in range(80):
        assert answer(1) == 1
        assert succeeded(fork(lambda: os._exit(answer(0))))


def busy(address, way):
    """Forks once a line on stdin says that the other thread's call has reached the server."""
    client = Client(address, lane=lane_of(way), retries=0)
    source, batch = opened(client.index_cache("forks"), way)
    found = []
    thread = threading.Thread(target=lambda: found.append(source.select(**query(1), **batch)))
    thread.start()
    input()

    def child():
        assert "'spawn'" in refusal(lambda: source.select(**query(2), **batch))
        check_all_are_refused(address)
        client.close()

    assert succeeded(fork(child))
    print("forked", flush=True)
    thread.join()
    assert found[0].indices.item() == 1


def pending(address, way):
    """A lane needs no gRPC call to stay open, so only a stream leaves the child without gRPC."""
    client = Client(address, lane=lane_of(way), retries=0)
    step = client.index_cache("forks").step(**BATCH, slots=[0])
    append = {"keys": np.eye(1, 128)}

    def collect():
        assert "before a fork" in refusal(calls[0].result)
        if not lane_of(way):
            check_all_are_refused(address)
            return
        calls.clear()
        assert not client._transport._abandoned
        check_answers(step, append, 2)

    for key in (1, 3):  # The second call is bound.
        calls = [step.submit.select(**query(key), **append)]
        for task in (collect, client.close, list):
            assert succeeded(fork(task))
        assert calls[0].result().indices.item() == key


def async_open(address, way):
    run = asyncio.new_event_loop().run_until_complete
    client = AsyncClient(address, lane=lane_of(way), retries=0, timeout=20)
    source, batch = opened(run(client.index_cache("forks")), way)

    def child():
        assert "'spawn'" in refusal(lambda: asyncio.run(source.select(**query(2), **batch)))
        check_all_are_refused(address)
        asyncio.run(client.close())

    for task in (child, list) * 2:
        assert run(source.select(**query(1), **batch)).indices.item() == 1
        assert succeeded(fork(task))
    assert run(source.select(**query(3), **batch)).indices.item() == 3
    run(client.close())


def async_closed(address, way):
    gc.disable()  # A cancelled stream sometimes lingers until a collection.
    for _ in range(5):
        asyncio.run(check_async_client(address, way, 1))
    assert succeeded(fork(lambda: asyncio.run(check_async_client(address, way, 2))))
    asyncio.run(check_async_client(address, way, 3))


def serving(address, way):
    from mqa_server import Config, Server

    with Server(Config(port=0, metrics_port=0, device="cpu")) as own, Client(own.address) as client:
        assert client.list_caches() == []
        assert succeeded(fork(lambda: (check_all_are_refused(own.address), os._exit(0))))
        assert client.list_caches() == []


if __name__ == "__main__":
    signal.alarm(90)
    globals()[sys.argv[1]](*sys.argv[2:])
