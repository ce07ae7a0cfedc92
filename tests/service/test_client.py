import asyncio
import inspect
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import mqa_client
from mqa_client import AsyncClient, Client, InvalidArgument, MqaError, StaleHandle, Unavailable
from tests.service.support import index_call, keys_with_logits
from tests.support import ROOT


def test_the_async_client_makes_concurrent_calls(server):
    async def session():
        async with AsyncClient(server.address) as client:
            cache = await client.create_index_cache("async", layers=4, num_blocks=2)
            calls = [
                index_call(layer=n, keys=keys_with_logits(n, 2, 1), slots=range(3))
                for n in range(4)
            ]
            results = await asyncio.gather(*(cache.select(**call, k=1) for call in calls))
            assert [r.indices.item() for r in results] == [1, 1, 0, 0]
            assert (await cache.export_blocks(layer=0, block_ids=[0])).any()
            with pytest.raises(InvalidArgument, match="k is 0"):
                await cache.select(**calls[0], k=0)
            await cache.delete()
            with pytest.raises(StaleHandle):
                await cache.logits(**calls[0])

    asyncio.run(session())


@pytest.mark.parametrize(
    "name",
    ["Client", "IndexCache", "KVCache", "InlineIndexCache", "InlineKVCache", "IndexStep", "KVStep"],
)
def test_both_clients_have_the_same_methods(name):
    def methods(kind):
        members = inspect.getmembers(kind, inspect.isfunction)
        return {n: inspect.signature(f).parameters for n, f in members if not n.startswith("_")}

    assert methods(getattr(mqa_client, name)) == methods(getattr(mqa_client, f"Async{name}")) != {}


def test_threads_share_a_client(client):
    cache = client.create_index_cache("shared", layers=8, num_blocks=2)

    def score(layer):
        return cache.logits(
            **index_call(lens=[1], layer=layer, keys=keys_with_logits(layer), slots=[0])
        )

    with ThreadPoolExecutor(8) as pool:
        logits = [result.logits.item() for result in pool.map(score, range(8))]
    np.testing.assert_array_equal(logits, range(8))


def test_an_async_client_may_be_made_before_its_loop(server):
    async def use(client):
        async with client:
            return await client.info()

    assert asyncio.run(use(AsyncClient(server.address))).arch == server.device.arch


def test_timeouts_and_closing(server):
    with Client(server.address) as client:
        assert client.list_caches(timeout=float("inf")) == []
        with pytest.raises(InvalidArgument, match="timeout is '5'"):
            client.info(timeout="5")
    with pytest.raises(MqaError, match="closed"):
        client.info()


def test_a_newer_servers_back_end_does_not_fail_the_call(client, monkeypatch):
    monkeypatch.setattr(
        "mqa_server.transport.encode.encode_enum", lambda name, *_: 9 if name == "backend" else 1
    )
    cache = client.create_index_cache("index", layers=1, num_blocks=2)
    assert cache.logits(**index_call()).backend == "unknown_9"


def test_a_server_that_is_not_there():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with Client(f"127.0.0.1:{reserved.getsockname()[1]}") as client, pytest.raises(Unavailable):
            client.info()


def test_the_client_works_without_torch_or_triton(server):
    program = f"""
import sys, mqa_client
with mqa_client.Client({server.address!r}) as client:
    cache = client.create_index_cache("thin", layers=1, num_blocks=1, head_dim=32)
    cache.write(layer=0, keys=[[1.0] * 32], slots=[0])
    cache.delete()
print(sorted({{"torch", "triton", "mqa_kernels", "mqa_server"}} & set(sys.modules)))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=ROOT / "client", text=True, timeout=60
    )
    assert output.strip() == "[]"


@pytest.mark.parametrize("row", [list, tuple, np.uint8, torch.tensor])
def test_block_tables_of_unequal_length_are_padded(client, row):
    index = client.create_index_cache("index", layers=1, num_blocks=3, block_size=1)
    index.write(layer=0, keys=keys_with_logits(1, 2, 4), slots=range(3))
    batch = {"block_tables": [row([2]), row([]), row([1, 0])], "context_lens": [1, 0, 2]}
    layer = index_call(3, block_tables=None, context_lens=None)
    with index.step(**batch) as step:
        for result in (index.logits(**layer | batch), step.logits(**layer)):
            assert result.logits.tolist() == [[4, -np.inf], [-np.inf] * 2, [2, 1]]
    with pytest.raises(InvalidArgument, match=r"block_tables\[0, 1\] is -1"):
        index.logits(**layer | batch | {"context_lens": [2, 0, 2]})
    with pytest.raises(InvalidArgument, match="block_tables"):
        index.logits(**layer | batch | {"block_tables": [[2.5], [], [1, 0]]})

    kv = client.create_kv_cache("kv", layers=1, num_blocks=3, kv_heads=1, head_dim=32)
    kv.write(layer=0, keys=np.zeros((1, 1, 32)), values=np.ones((1, 1, 32)), slots=[128])
    assert kv.attend(layer=0, q=np.zeros((3, 1, 32)), **batch).output[:, 0, 0].tolist() == [1, 0, 0]


def test_caches_of_a_family_newer_than_the_client_are_not_listed(client, monkeypatch):
    index = client.create_index_cache("index", layers=1, num_blocks=1)
    kv = client.create_kv_cache("a kv", layers=1, num_blocks=1, kv_heads=1, head_dim=32)
    assert client.list_caches() == [kv.info, index.info]
    with monkeypatch.context() as patch:
        patch.setattr(mqa_client.families, "FAMILIES", [mqa_client.families.indexer.FAMILY])
        assert client.list_caches() == [index.info]
