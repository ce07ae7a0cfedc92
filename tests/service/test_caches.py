import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

from mqa_client import (
    AlreadyExists,
    Client,
    IndexCacheSpec,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    StaleHandle,
)
from mqa_server import Config, Server
from tests.service.support import index_call, keys_with_logits, metric, wait_until


def create(client, kind, name="cache", **changes):
    if kind == "index":
        return client.create_index_cache(
            name, **{"layers": 2, "num_blocks": 9, "block_size": 7, **changes}
        )
    defaults = {"layers": 2, "num_blocks": 9, "kv_heads": 1, "head_dim": 32, "block_size": 16}
    return client.create_kv_cache(name, **defaults | changes)


def fill(cache, layer=0):
    blocks = np.random.default_rng(layer).integers(
        256, size=(9, cache.info.block_bytes), dtype=np.uint8
    )
    cache.import_blocks(layer=layer, block_ids=range(9), blocks=blocks)
    return blocks


def contents(cache, layer=0):
    return cache.export_blocks(layer=layer, block_ids=range(9))


both_kinds = pytest.mark.parametrize("kind", ["index", "kv"])


@both_kinds
def test_life_cycle(server, client, kind):
    name = 'a "name" {with} ../ünïcode'
    cache = create(client, kind, name)
    assert client.list_caches() == [cache.info]
    assert getattr(client, f"{kind}_cache")(name).info == cache.info
    size = 2 * 9 * cache.info.block_bytes
    assert client.info().cache_bytes == metric(server, "mqa_cache_bytes", kind=kind) == size
    with pytest.raises(AlreadyExists):
        create(client, kind, name)
    with pytest.raises(InvalidArgument, match="the other kind"):
        (client.kv_cache if kind == "index" else client.index_cache)(name)

    cache.delete()
    assert client.list_caches() == []
    assert metric(server, "mqa_cache_bytes") == 0
    with pytest.raises(NotFound, match="no cache is named"):
        client.delete_cache(name)


def test_defaults(client):
    info = client.create_index_cache("index", layers=1, num_blocks=1).info
    assert info.spec == IndexCacheSpec(
        format="fp8_e4m3fn", layout="plain", head_dim=128, block_size=64, key_scales="pow2"
    )
    assert (info.block_bytes, info.block_format_version) == (8448, 1)


@both_kinds
def test_an_old_handle_never_reaches_a_new_cache(client, kind):
    old = create(client, kind)
    client.delete_cache("cache")
    with pytest.raises(StaleHandle, match="is gone"):
        contents(old)
    new = create(client, kind)
    for call in (lambda: fill(old), old.delete):
        with pytest.raises(StaleHandle, match="created anew"):
            call()
    assert not contents(new).any()


def test_an_old_handle_is_refused_after_a_restart():
    first = Server(Config(port=0, metrics_port=0, device="cpu"))
    with Client(first.address) as client:
        with first:
            old = create(client, "index")
        with Server(Config(port=int(first.address.split(":")[1]), metrics_port=0, device="cpu")):
            create(client, "index")
            with pytest.raises(StaleHandle):
                old.logits(**index_call())


@both_kinds
def test_export_returns_the_bytes_imported(client, kind):
    cache = create(client, kind)
    blocks = fill(cache, layer=1)
    np.testing.assert_array_equal(
        cache.export_blocks(layer=1, block_ids=[8, 0, 8]), blocks[[8, 0, 8]]
    )
    assert not contents(cache, layer=0).any()
    assert cache.export_blocks(layer=0, block_ids=[]).shape == (0, cache.info.block_bytes)


@both_kinds
def test_copies_read_before_they_write(client, kind):
    cache = create(client, kind)
    first, second = fill(cache, 0), fill(cache, 1)
    cache.copy_blocks(source_ids=[0, 1, 1], target_ids=[1, 0, 2])
    cache.copy_blocks(source_ids=[8], target_ids=[7], layer=1)
    np.testing.assert_array_equal(contents(cache, 0), first[[1, 0, 1, 3, 4, 5, 6, 7, 8]])
    np.testing.assert_array_equal(contents(cache, 1), second[[1, 0, 1, 3, 4, 5, 6, 8, 8]])


@pytest.mark.parametrize(("layout", "byte"), [("plain", 2194), ("shuffled", 2322)])
def test_exported_bytes_follow_the_layout(client, layout, byte):
    cache = client.create_index_cache("index", layers=1, num_blocks=1, layout="shuffled")
    cache.write(layer=0, keys=keys_with_logits(1).roll(18, dims=1), slots=[17])
    block = cache.export_blocks(layer=0, block_ids=[0], layout=layout)[0]
    assert np.flatnonzero(block[:8192]).tolist() == [byte]


@both_kinds
def test_large_transfers_go_in_pieces_and_a_refused_one_changes_nothing(serve, kind):
    with (
        serve(max_request_bytes=5000, max_reply_bytes=5000) as server,
        Client(server.address) as client,
    ):
        cache = create(client, kind)
        blocks = fill(cache)
        assert metric(server, "mqa_requests_total", operation="ImportBlocks") > 2
        for change, message in [
            ({"block_ids": [*range(8), 9]}, r"block_ids\[8\] is 9; it must be from 0 to 8"),
            ({"block_ids": [*range(8), 0]}, "block_ids holds 0 more than once"),
            ({"blocks": blocks[:, 1:]}, "it must be 9 blocks of"),
            ({"block_format_version": 2}, "block_format_version is 2; it must be one of 1"),
        ]:
            with pytest.raises(InvalidArgument, match=message):
                cache.import_blocks(
                    **{"layer": 0, "block_ids": range(9), "blocks": blocks * 0, **change}
                )
        np.testing.assert_array_equal(contents(cache), blocks)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("index", {"name": ""}, "name is ''"),
        ("index", {"name": "x" * 100_000}, "1 to 128 printable"),
        ("index", {"name": "a\nb"}, "printable"),
        ("index", {"layers": 0}, "layers is 0"),
        ("index", {"num_blocks": -1}, "num_blocks is -1"),
        ("index", {"block_size": 0}, "block_size is 0"),
        ("index", {"head_dim": 100}, "head_dim is 100"),
        ("index", {"layout": "shuffled"}, "block_size of a shuffled cache is 7"),
        ("index", {"layout": "shuffled_keys"}, "the layout of an index cache"),
        ("index", {"format": "int8"}, "format is 'int8'"),
        ("index", {"format": "mxfp4", "key_scales": "exact"}, "key_scales is 'exact'"),
        ("kv", {"dtype": "float32"}, "dtype is 'float32'"),
        ("kv", {"head_dim": 72}, "head_dim is 72"),
        ("kv", {"token_scales": True}, "token_scales needs an FP8 cache"),
    ],
)
def test_refused_caches(client, kind, change, message):
    with pytest.raises(InvalidArgument, match=message):
        create(client, kind, **change)
    assert client.list_caches() == []


def test_blocks_of_another_flavour_are_refused(client):
    cache = create(client, "kv", dtype=ml_dtypes.float8_e4m3fn)
    blocks = np.ones((1, cache.info.block_bytes), ml_dtypes.float8_e4m3fnuz)
    with pytest.raises(
        InvalidArgument, match="the dtype of blocks is fp8_e4m3fnuz; it must be fp8_e4m3fn,"
    ):
        cache.import_blocks(layer=0, block_ids=[0], blocks=blocks)
    with pytest.raises(InvalidArgument, match="the dtype of blocks is fp8_e4m3fnuz"):
        client.inline_index_cache(blocks[:, :132].reshape(1, 1, 1, 132))


def test_a_copy_larger_than_the_scratch_memory_goes_in_pieces(serve):
    with serve(max_scratch_bytes=2000) as server, Client(server.address) as client:
        cache = create(client, "index")
        blocks = fill(cache, 1)
        cache.copy_blocks(source_ids=[0, 1, 2, 0], target_ids=[5, 6, 7, 8])
        np.testing.assert_array_equal(contents(cache, 1), blocks[[0, 1, 2, 3, 4, 0, 1, 2, 0]])


def test_a_cache_is_freed_after_a_call_on_it_failed(client, monkeypatch):
    pools = []

    def fail(cache, *_, **__):
        pools.append(weakref.ref(cache.values))
        raise torch.OutOfMemoryError("out of memory")

    cache = create(client, "index")
    monkeypatch.setattr("mqa_kernels.write_index_keys", fail)
    gc.disable()
    try:
        with pytest.raises(ResourceExhausted):
            cache.write(layer=0, keys=keys_with_logits(1), slots=[0])
        cache.delete()
        wait_until(lambda: pools[0]() is None)  # gRPC replies before it lets go of the error.
    finally:
        gc.enable()


def test_a_cache_that_does_not_fit_harms_no_other(client):
    kept = create(client, "index")
    blocks = fill(kept)
    with pytest.raises(ResourceExhausted, match="max_cache_bytes"):
        create(client, "kv", "huge", layers=1024, num_blocks=2**20)
    np.testing.assert_array_equal(contents(kept), blocks)


@pytest.mark.gpu
def test_running_out_of_gpu_memory_fails_one_call(serve):
    with serve("cuda", max_cache_bytes=2**50) as server, Client(server.address) as client:
        with pytest.raises(ResourceExhausted, match="out of memory"):
            create(client, "kv", layers=1024, num_blocks=2**20)
        before = torch.cuda.memory_allocated()
        cache = create(client, "kv", num_blocks=2**16)
        assert not contents(cache).any()
        cache.delete()
        assert torch.cuda.memory_allocated() == before
