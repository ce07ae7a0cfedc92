"""Exported blocks say what they are, so another kind of cache cannot misread them."""

import copy
import io
import pickle
from dataclasses import replace

import grpc
import ml_dtypes
import numpy as np
import pytest
import torch

from mqa_client import Blocks, InvalidArgument
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.service_pb2_grpc import MqaServiceStub

BATCH = {"block_tables": [[0, 1]], "context_lens": [128]}
KV = {"kv_heads": 1, "head_dim": 32, "block_size": 64}
random = np.random.default_rng(0).standard_normal
QUERY = {"q": random((1, 4, 128)), "weights": random((1, 4)), **BATCH}


def create(client, **spec):
    make = client.create_kv_cache if "kv_heads" in spec else client.create_index_cache
    return make(f"cache {len(client.list_caches())}", layers=1, num_blocks=2, **spec)


def filled(client, **spec):
    cache = create(client, **spec)
    size = cache.info.spec.head_dim
    shape = (128, spec["kv_heads"], size) if "kv_heads" in spec else (128, size)
    values = {"values": random(shape)} if "kv_heads" in spec else {}
    cache.write(layer=0, keys=random(shape), slots=range(128), **values)
    return cache


def export(cache, **options):
    return cache.export_blocks(layer=0, block_ids=[0, 1], **options)


def load(cache, blocks, **options):
    cache.import_blocks(layer=0, block_ids=[0, 1], blocks=blocks, **options)


def logits(cache):
    return cache.logits(layer=0, **QUERY).logits


NAMED = ("format", "dtype", "layout", "kv_heads", "head_dim", "block_size")
UNLIKE = {
    "fn, fnuz": ({"format": "fp8_e4m3fn"}, {"format": "fp8_e4m3fnuz"}),
    "fp8, fp4 of one size": ({"head_dim": 64}, {"format": "mxfp4"}),
    "index sizes": ({"block_size": 128}, {}),
    "bf16, fp16": (KV, KV | {"dtype": "float16"}),
    "kv fn, fnuz": (KV | {"dtype": "fp8_e4m3fn"}, KV | {"dtype": "fp8_e4m3fnuz"}),
    "kv layouts": (KV, KV | {"layout": "shuffled"}),
    "kv shapes of one size": (KV | {"kv_heads": 2}, KV | {"head_dim": 64}),
    "index, kv": ({}, KV),
}


@pytest.mark.parametrize("pair", UNLIKE)
@pytest.mark.parametrize("order", [1, -1])
def test_unlike_blocks_are_refused_naming_both_kinds(server, client, pair, order):
    source, target = (filled(client, **spec) for spec in UNLIKE[pair][::order])
    blocks, before = export(source), export(target)
    for given, options in [(blocks, {}), (np.asarray(blocks), {"spec": blocks.spec})]:
        with pytest.raises(InvalidArgument) as refusal:
            load(target, given, **options)
        assert str(source.info.spec) in str(refusal.value)
        assert str(target.info.spec) in str(refusal.value)
    with pytest.raises(
        grpc.RpcError, match=r"are of an? .* cache with .* exactly for an? .* cache with"
    ) as refusal:
        move_over_the_wire(server, source, target)
    theirs, ours = refusal.value.details().split(";")
    for text, cache in [(theirs, source), (ours, target)]:
        assert all(str(getattr(cache.info.spec, name, "")) in text for name in NAMED)
    np.testing.assert_array_equal(export(target), before)


def move_over_the_wire(server, source, target, exported_as=None, imported_as=None):
    """As a client in another language would."""
    ids = pb.Tensor(dtype=pb.DTYPE_UINT8, shape=[2], data=bytes([0, 1]))
    with grpc.insecure_channel(server.address) as channel:
        stub = MqaServiceStub(channel)
        reply = stub.ExportBlocks(
            pb.ExportBlocksRequest(cache=source._layer(0), block_ids=ids, layout=exported_as)
        )
        blocks = {"blocks": reply.blocks, "spec": reply.spec, "layout": imported_as}
        stub.ImportBlocks(pb.ImportBlocksRequest(cache=target._layer(0), block_ids=ids, **blocks))


@pytest.mark.parametrize("format", ["fp8_e4m3fnuz", "mxfp4"])
@pytest.mark.parametrize("layouts", [("plain", "shuffled"), ("shuffled", "plain")])
def test_index_layouts_are_converted_exactly(server, client, format, layouts):
    source = filled(client, format=format, layout=layouts[0])
    blocks, other = export(source), pb.Layout.Value(f"LAYOUT_{layouts[1].upper()}")
    for move in [
        lambda target: load(target, blocks),
        lambda target: load(target, list(blocks)),
        lambda target: load(target, export(source, layout=layouts[1])),
        lambda target: load(target, torch.from_numpy(blocks), spec=blocks.spec),
        lambda target: load(target, np.asarray(blocks), layout=layouts[0]),
        lambda target: move_over_the_wire(server, source, target),
        lambda target: move_over_the_wire(server, source, target, other),
    ]:
        target = create(client, format=format, layout=layouts[1])
        move(target)
        np.testing.assert_array_equal(logits(target), logits(source))


def test_key_scales_make_no_other_kind_and_bare_bytes_are_the_caches_own(client):
    source, target = filled(client, key_scales="exact"), create(client)
    load(target, np.concatenate([export(source), export(target)])[:2])
    np.testing.assert_array_equal(logits(target), logits(source))
    fnuz = create(client, format="fp8_e4m3fnuz")
    load(fnuz, np.asarray(export(source)))
    np.testing.assert_array_equal(export(fnuz), export(source))


def test_arguments_may_not_contradict_the_label(server, client):
    cache = filled(client)
    blocks = export(cache)
    for given, options, message in [
        (blocks, {"layout": "shuffled"}, "layout='plain'.*cannot be read as.*layout='shuffled'"),
        (blocks, {"spec": replace(blocks.spec, layout="shuffled")}, "cannot be read as"),
        (blocks, {"spec": "plain"}, "spec is 'plain'"),
        (Blocks(blocks, blocks.spec, 2), {}, "block_format_version is 2"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            load(cache, given, **options)
    with pytest.raises(grpc.RpcError, match=r"layout is 'shuffled', but .*layout=plain"):
        move_over_the_wire(server, cache, cache, imported_as=pb.LAYOUT_SHUFFLED)


def test_the_label_follows_the_bytes(client):
    cache = filled(client, format="fp8_e4m3fnuz")
    blocks = export(cache)
    for change in [
        lambda x: x[1:],
        lambda x: x[[1, 0]],
        lambda x: x.reshape(2, 64, 1, -1).view(ml_dtypes.float8_e4m3fnuz).view(np.uint8),
        lambda x: x.copy(),
        np.copy,
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x, 4)),
        lambda x: pickle.loads(pickle.dumps(x, 5)),
        lambda x: np.concatenate([x, np.asarray(x), x]),
        lambda x: np.stack(list(x)),
        lambda x: np.vstack([x, x]),
        lambda x: np.append(x, x, axis=0),
        lambda x: np.delete(x, 0, axis=0),
        lambda x: np.split(x, 2)[1],
    ]:
        changed = change(blocks)
        assert (changed.spec, changed.block_format_version) == (cache.info.spec, 1)
        np.testing.assert_array_equal(changed, change(np.asarray(blocks)))


def test_unlike_exports_can_be_joined_but_not_imported(client):
    cache = filled(client)
    mixed = np.concatenate([export(cache)[:1], export(filled(client, layout="shuffled"))[:1]])
    assert mixed.spec is None
    with pytest.raises(InvalidArgument, match=r"blocks mixes .*'plain'.* and .*'shuffled'"):
        load(cache, pickle.loads(pickle.dumps(mixed)))


def test_an_export_is_still_an_array(client):
    blocks = export(filled(client))
    assert (blocks.dtype, blocks.shape, blocks.flags.writeable) == (np.uint8, (2, 8448), True)
    assert type(blocks == 0) is type(blocks.sum(axis=1)) is np.ndarray
    assert (type(blocks.any()), type(blocks.max())) == (np.bool_, np.uint8)
    np.save(file := io.BytesIO(), blocks)
    assert np.load(io.BytesIO(file.getvalue())).tobytes() == blocks.tobytes()


@pytest.mark.parametrize(
    "spec", [{"format": "fp8_e4m3fnuz"}, {"layout": "shuffled"}, {"format": "mxfp4"}]
)
def test_an_inline_index_cache_reads_the_label(client, spec):
    cache = filled(client, **spec)
    inline = client.inline_index_cache(export(cache).reshape(2, 64, 1, -1))
    np.testing.assert_array_equal(inline.logits(**QUERY).logits, logits(cache))


def test_inline_caches_refuse_to_misread_an_export(client):
    index, kv = export(filled(client)), export(filled(client, **KV))
    keys, scales = index[0, :8192].reshape(64, 128), index[0, 8192:].view(np.float32)

    def halves(dtype):
        return kv.view(dtype).reshape(2, 2, 64, 1, 32).swapaxes(0, 1)

    client.inline_keys(keys.view(ml_dtypes.float8_e4m3fn), scales)
    client.inline_kv_cache(*halves(ml_dtypes.bfloat16))
    for misread in [
        lambda: client.inline_index_cache(index.reshape(2, 64, 1, -1), format="fp8_e4m3fnuz"),
        lambda: client.inline_index_cache(index.reshape(2, 64, 1, -1), layout="shuffled"),
        lambda: client.inline_index_cache(index.reshape(4, 32, 1, -1)),
        lambda: client.inline_index_cache(kv.reshape(2, 64, 1, -1)),
        lambda: client.inline_keys(keys.view(ml_dtypes.float8_e4m3fnuz), scales),
        lambda: client.inline_kv_cache(*halves(np.float16)),
    ]:
        with pytest.raises(InvalidArgument, match="cannot be read as"):
            misread()
