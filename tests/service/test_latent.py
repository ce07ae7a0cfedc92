"""Latent caches through a real server: writes, attention, blocks, warm-up and the config file."""

import ml_dtypes
import numpy as np
import pytest
import torch

from mqa_client import CallShape, Client, InvalidArgument, LatentCacheSpec, ResourceExhausted
from mqa_client.wire import service_pb2 as pb
from mqa_kernels import LatentCache, LatentLayout, write_latent
from tests.service.latent import (
    HEADS,
    all_bytes,
    assert_right,
    attend_call,
    batch_of,
    fill,
    normal,
    stored,
)
from tests.service.support import metric

FORMATS = [name.removeprefix("LATENT_FORMAT_").lower() for name in pb.LatentFormat.keys()[1:]]
PREFILL = {"block_tables": [[3, 1, 0], [5, 2, 4]], "context_lens": [40, 3]}
PREFILL["cu_seqlens_q"] = [0, 5, 8]


def create(client, name="latent", **options):
    return client.create_latent_cache(name, layers=2, num_blocks=6, **{"block_size": 16} | options)


@pytest.fixture
def cache(client):
    return fill(create(client))


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_stores_the_library_s_bytes_and_attends(client, format):
    cache, layout = create(client, format=format), LatentLayout(format=format, block_size=16)
    assert cache.info.spec == LatentCacheSpec(format=format, block_size=16)
    assert (cache.info.spec.head_dim, cache.info.block_bytes) == (
        layout.head_dim,
        layout.block_bytes,
    )
    descale = {"kv_descale": 0.25} if layout.takes_descale else {}
    keys, own, batch = normal(96, layout.head_dim), LatentCache.zeros(layout, 6), batch_of(40, 17)
    cache.write(layer=1, keys=keys, slots=range(96), **descale)
    write_latent(own, torch.from_numpy(keys), range(96), **descale)

    for indices in (None, [[39, -1, 0, 0], [-1, 16, 3, -1]]):
        call = attend_call(1, head_dim=layout.head_dim, return_lse=True, **descale)
        result = cache.attend(**call, **batch, indices=indices)
        write_latent(own, torch.from_numpy(call["keys"]), batch["slots"], **descale)
        assert_right(result, cache, batch, **call, indices=indices)
    every = torch.arange(96)
    assert torch.equal(stored(cache, 1).gather(every), own.gather(every))
    assert not stored(cache, 0).data.any()


@pytest.mark.parametrize(
    "options",
    [
        {"window": 7},
        {"split_kv": 2},
        {"sinks": np.array([0, 3, -np.inf, 1], np.float32), "return_lse": True},
        {"q_descale": 0.5, "softmax_scale": 0.3},
        {"indices": np.arange(-1, 1, dtype=np.int32)[None].repeat(8, 0), "sinks": normal(HEADS)},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_of_a_prefill(cache, options):
    call = attend_call(0, rows=8, keys=None, **options)
    assert_right(cache.attend(**call, **PREFILL), cache, PREFILL, **call)


def test_a_row_with_no_key_gives_zeros(cache):
    batch, call = batch_of(0, 9), attend_call(0, return_lse=True)
    for indices, empty in ((None, [0]), ([[-1], [-1]], [0, 1]), (np.zeros((2, 0), int), [0, 1])):
        result = cache.attend(**call, **batch, indices=indices)
        assert not result.output[empty].any()
        assert np.isneginf(result.lse[empty]).all()


def test_torch_tensors_and_out(server, cache):
    batch, call = batch_of(40, 17), attend_call(0)
    q, out = torch.from_numpy(call["q"]).bfloat16(), torch.empty(2, HEADS, 512).bfloat16()
    with Client(server.address, tensors="torch") as client:
        same = client.latent_cache("latent")
        result = same.attend(**call | {"q": q}, **batch)
        assert same.attend(**call | {"q": q}, **batch, out=out).output is out
        with pytest.raises(InvalidArgument, match=r"out is .* bfloat16 \[2, 4, 512\]"):
            same.attend(**call | {"q": q}, **batch, out=torch.empty_like(q))
    assert torch.equal(result.output, out)
    assert_right(result, cache, batch, **call)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": [[0, 40], [0, 1]]}, r"indices\[0, 1\] is 40; it must be -1, or from 0 to 39"),
        ({"indices": [[0, 1], [17, 1]]}, r"indices\[1, 0\] is 17; it must be -1, or from 0 to 16"),
        ({"indices": [[0, -2], [0, 1]]}, r"indices\[0, 1\] is -2"),
        ({"indices": [[0], [2**32]]}, r"indices\[1, 0\] is 4294967296"),
        ({"indices": [[0], [0]], "context_lens": [40, 0]}, "the row has no keys"),
        ({"indices": [[0, 1]]}, r"indices has shape \[1, 2\]; it must be \[2, k\]"),
        ({"indices": [[0.0], [1.0]]}, "the dtype of indices"),
        ({"indices": [[0], [1]], "window": 4}, "indices and window are set"),
        ({"reuse_top_k": 5}, "reuse_top_k is 5; it is only for a call in a step"),
        ({"softmax_scale": None}, "softmax_scale is missing"),
        ({"softmax_scale": float("nan")}, "softmax_scale is nan"),
        ({"kv_descale": 2.0}, "kv_descale is 2.0; a bfloat16 cache needs 1"),
        ({"sinks": [0, np.nan, 0, 0]}, r"sinks\[1\] is nan"),
        ({"sinks": [0.0]}, r"sinks has shape \[1\]"),
        ({"q": normal(2, HEADS, 512)}, r"q has shape \[2, 4, 512\]; it must be \[2, 4, 576\]"),
        ({"q": normal(2, 129, 576)}, "the number of query heads is 129"),
        ({"keys": normal(2, 512)}, r"keys has shape \[2, 512\]"),
        ({"slots": [7, 7]}, "slots holds 7 more than once"),
        ({"block_tables": [[3, 1, 6], [5, 2, 4]]}, r"block_tables\[0, 2\] is 6"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(cache, changes, message):
    before = all_bytes(cache)
    with pytest.raises(InvalidArgument, match=message):
        cache.attend(**attend_call(0) | batch_of(40, 17) | changes)
    assert all_bytes(cache) == before


def test_indices_must_lie_in_a_row_s_range(cache):
    ranges = {"row_sequences": [0], "row_starts": [8], "row_ends": [20]}
    call = attend_call(0, rows=1, keys=None)
    with cache.step(block_tables=[[3, 1]], **ranges) as step:
        result = step.attend(**call, indices=[[8, 19, -1]])
        with pytest.raises(InvalidArgument, match="is 7; it must be -1, or from 8 to 19"):
            step.attend(**call, indices=[[8, 7, -1]])
    batch = {"block_tables": [[3, 1]], "context_lens": [20]}
    assert_right(result, cache, batch, **call, indices=[[8, 19]])


def test_a_reply_past_the_limit_is_refused(serve):
    with serve(max_reply_bytes=2 * HEADS * 2048 - 1) as server, Client(server.address) as client:
        cache = create(client)
        with pytest.raises(ResourceExhausted, match="max_reply_bytes"):
            cache.attend(**attend_call(0), **batch_of(1, 1))


def test_blocks_move_only_between_caches_of_one_kind(client):
    source, target = fill(create(client, format="fp8_584")), create(client, "t", format="fp8_584")
    blocks = source.export_blocks(layer=1, block_ids=range(6))
    assert blocks.spec == source.info.spec
    target.import_blocks(layer=0, block_ids=range(6), blocks=blocks)
    assert all_bytes(target)[0] == all_bytes(source)[1]

    other = create(client, "other", format="fp8_584_fnuz")
    with pytest.raises(InvalidArgument, match=r"fp8_584'.*cannot be read as.*fp8_584_fnuz"):
        other.import_blocks(layer=0, block_ids=range(6), blocks=blocks)
    for given in (blocks, np.asarray(blocks)):
        with pytest.raises(InvalidArgument, match="layout"):
            target.import_blocks(layer=1, block_ids=range(6), blocks=given, layout="shuffled")
    with pytest.raises(InvalidArgument, match="layout is set"):
        source.export_blocks(layer=0, block_ids=[0], layout="shuffled")


def test_an_engine_s_own_tensor_can_be_imported(client):
    cache = create(client, format="bfloat16_512")
    keys = normal(6, 16, 512).astype(ml_dtypes.bfloat16)
    cache.import_blocks(layer=0, block_ids=range(6), blocks=keys)
    found = stored(cache, 0).gather(torch.arange(96))
    np.testing.assert_array_equal(found, keys.reshape(96, 512).astype(np.float32))
    with pytest.raises(InvalidArgument, match="the dtype of blocks is float16"):
        cache.import_blocks(layer=0, block_ids=range(6), blocks=keys.astype(np.float16))


def test_other_kinds_of_cache_are_told_apart(client, cache):
    client.create_index_cache("index", layers=1, num_blocks=1)
    assert [type(info.spec).__name__ for info in client.list_caches()] == [
        "IndexCacheSpec",
        "LatentCacheSpec",
    ]
    with pytest.raises(InvalidArgument, match="a cache of the other kind: index, not latent"):
        client.latent_cache("index")
    with pytest.raises(InvalidArgument, match="format is 'float16'; it must be one of"):
        create(client, "half", format="float16")


def test_a_declared_cache_is_warm_for_dense_and_listed_keys(serve, server, tmp_path):
    (path := tmp_path / "caches.toml").write_text(
        'version = 1\n[[latent_caches]]\nname = "v32"\nlayers = 1\nnum_blocks = 6\n'
        'block_size = 16\nformat = "fp8_656"\n'
        'warm = [{heads = 4, sinks = true, q_dtype = "float32", tokens_dtype = "float32"}]\n'
        '[[compressor_caches]]\nname = "state"\nlayers = 1\nnum_blocks = 2\nratio = 128\n'
    )
    device = server.device.torch_device.type
    with serve(device, config_file=path) as own, Client(own.address) as client:
        cache, checks = client.latent_cache("v32"), metric(own, "mqa_backend_checks_total")
        assert cache.info.spec == LatentCacheSpec(format="fp8_656", block_size=16)
        assert client.compressor_cache("state").info.block_bytes == 512 << 10
        assert not stored(cache, 0).data.any()
        for indices in (None, [[3], [4]]):
            cache.attend(**attend_call(0), **batch_of(9, 9), sinks=normal(HEADS), indices=indices)
        assert metric(own, "mqa_backend_checks_total") == checks
        with pytest.raises(InvalidArgument, match="softcap is set; it is for a KV cache"):
            cache.warm([CallShape(heads=4, softcap=True)])
