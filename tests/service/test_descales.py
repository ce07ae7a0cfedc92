"""An FP8 cache that is created with its scales remembers them."""

import pickle

import numpy as np
import pytest
import torch

from mqa_client import Client, InvalidArgument
from tests.service.binding import assert_same, normal
from tests.service.families import contents, create

SCALES = {
    "kv": {"k_descale": [0.1, 0.02, 3.0], "v_descale": [0.3, 0.3, 0.007]},
    "latent": {"kv_descale": [0.1, 0.02, 3.0]},
}
FP8 = {"kv": {"dtype": "fp8_e4m3fn"}, "latent": {"format": "fp8_e4m3fnuz", "block_size": 16}}
BATCH = {"block_tables": [[4]], "context_lens": [3], "slots": [66]}


@pytest.fixture(scope="module")
def server(graph_server):
    return graph_server


def tokens(kind, count):
    if kind == "kv":
        return {"keys": normal(count, 2, 32), "values": normal(count, 2, 32)}
    return {"keys": normal(count, 576)}


def layer_call(kind):
    q = normal(1, 4, 32 if kind == "kv" else 576)
    return {"q": q, "softmax_scale": 0.2, **tokens(kind, 1)}


def of_layer(kind, layer):
    return {name: values[layer] for name, values in SCALES[kind].items()}


@pytest.mark.parametrize("kind", SCALES)
def test_calls_without_scales_equal_calls_that_give_them(linked, messages, kind):
    own = create(linked, kind, "own", **FP8[kind], **SCALES[kind])
    twin, call = create(linked, kind, "twin", **FP8[kind]), layer_call(kind)
    for layer in range(3):
        earlier = {"layer": layer, "slots": [64, 65], **tokens(kind, 2)}
        own.write(**earlier)
        twin.write(**earlier, **of_layer(kind, layer))
    expected = [twin.attend(layer=n, **call, **BATCH, **of_layer(kind, n)) for n in range(3)]
    messages.clear()
    with own.step(**BATCH) as step:
        for layer in [0, 1, 2] * 3:  # The later ones are bound, and then replay a graph.
            assert_same(step.attend(layer=layer, **call), expected[layer])
    assert messages.total() == 1
    np.testing.assert_array_equal(contents(own), contents(twin))


@pytest.mark.parametrize("kind", SCALES)
def test_a_call_may_repeat_its_layers_scales_but_give_no_others(linked, kind):
    cache, call = create(linked, kind, **FP8[kind], **SCALES[kind]), layer_call(kind)
    message = r"descale is 0.1; layer 1 of this cache was created with 0.02, so give that"
    with cache.step(**BATCH) as step:
        for _ in range(5):
            step.attend(layer=0, **call, **of_layer(kind, 0))
        before = contents(cache)
        with pytest.raises(InvalidArgument, match=message):
            step.attend(layer=1, **call, **of_layer(kind, 0))
    with pytest.raises(InvalidArgument, match=message):
        cache.write(layer=1, slots=[0], **tokens(kind, 1), **of_layer(kind, 0))
    np.testing.assert_array_equal(contents(cache), before)


def test_select_attend_uses_the_latent_caches_scale(client):
    index = create(client, "index", "index")
    cache = create(client, "latent", **FP8["latent"], kv_descale=0.25)
    cache.write(layer=1, keys=np.full((3, 576), 2.0), slots=[64, 65, 66])
    choice = {"index_q": normal(1, 8, 32), "weights": normal(1, 8), "k": 2, "softmax_scale": 1}
    batch = {"block_tables": [[4]], "context_lens": [3]}
    result = cache.select_attend(index, layer=1, q=np.zeros((1, 4, 576)), **choice, **batch)
    np.testing.assert_array_equal(result.output, 2)


@pytest.mark.parametrize("given", [0.5, [0.5], np.full(3, 0.5), torch.tensor(0.5)], ids=repr)
def test_one_scale_serves_every_layer_and_one_left_out_is_1(client, given):
    create(client, "kv", **FP8["kv"], v_descale=given)
    descales = client.kv_cache("cache").info.descales
    assert descales == {"k_descale": (1, 1, 1), "v_descale": (0.5, 0.5, 0.5)}


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("kv", {"k_descale": 2}, "k_descale is set; a KV cache with dtype=bfloat16.* no descale"),
        ("latent", {"format": "fp8_656", "kv_descale": 2}, "fp8_656.* takes no descale"),
        ("kv", FP8["kv"] | {"k_descale": [1, 2]}, "has 2 values; .* each of the 3 layers"),
        ("kv", FP8["kv"] | {"v_descale": [1, 0, 1]}, r"v_descale\[1\] is 0.0; .* 1e-30 to 1e30"),
        ("kv", FP8["kv"] | {"v_descale": np.nan}, "v_descale is nan"),
        ("kv", FP8["kv"] | {"k_descale": []}, r"k_descale is \[\]; it must be a number"),
        ("kv", FP8["kv"] | {"k_descale": "1"}, "k_descale is '1'; it must be a number"),
    ],
)
def test_bad_scales_are_refused(client, kind, options, message):
    with pytest.raises(InvalidArgument, match=message):
        create(client, kind, **options)
    assert client.list_caches() == []


def test_an_export_carries_its_scales_and_is_refused_under_others(client):
    cache, plain = create(client, "kv", **FP8["kv"], **SCALES["kv"]), {"block_ids": [1]}
    other = create(client, "kv", "other", **FP8["kv"])
    cache.write(layer=0, slots=[0], **tokens("kv", 1))
    blocks = pickle.loads(pickle.dumps(cache.export_blocks(layer=0, block_ids=[0])))
    assert blocks.descales == pytest.approx(of_layer("kv", 0))
    for target, layer, ours in ((cache, 1, "0.02"), (other, 0, "none")):
        for given in (
            {"blocks": blocks},
            {"blocks": np.asarray(blocks), "descales": blocks.descales},
        ):
            with pytest.raises(InvalidArgument, match=f"k_descale of 0.1; .* created with {ours}"):
                target.import_blocks(layer=layer, **plain, **given)
        assert not contents(target)[layer].any()
    with pytest.raises(InvalidArgument, match=r"blocks has no k_descale; .* created with 0.1"):
        cache.import_blocks(layer=0, **plain, blocks=other.export_blocks(layer=0, **plain))
    mixed = np.concatenate([blocks, cache.export_blocks(layer=1, **plain)])
    with pytest.raises(InvalidArgument, match=r"mixes .* k_descale 0.1 .* k_descale 0.02"):
        cache.import_blocks(layer=0, block_ids=[1, 2], blocks=mixed)
    cache.import_blocks(layer=0, **plain, blocks=blocks)
    np.testing.assert_array_equal(contents(cache)[0, 1], blocks[0])


def test_the_server_checks_an_imports_scales_too(client, monkeypatch):
    monkeypatch.setattr("mqa_client.calls.blocks.check_descales", lambda *_: None)
    cache = create(client, "kv", **FP8["kv"], **SCALES["kv"])
    blocks = cache.export_blocks(layer=0, block_ids=[0])
    with pytest.raises(InvalidArgument, match=r"have a k_descale of 0.1; layer 1 .* with 0.02"):
        cache.import_blocks(layer=1, block_ids=[0], blocks=blocks)


def test_a_config_file_declares_scales_and_an_idle_time(serve, tmp_path):
    (path := tmp_path / "caches.toml").write_text(
        'version = 1\n[[kv_caches]]\nname = "a"\nlayers = 2\nnum_blocks = 1\nkv_heads = 1\n'
        'head_dim = 32\ndtype = "fp8_e4m3fn"\nk_descale = 2\nv_descale = [0.5, 4]\n'
        "idle_seconds = 600"
    )
    with serve(config_file=path) as server, Client(server.address) as client:
        (info,) = client.list_caches()
    assert (info.descales, info.idle_seconds) == ({"k_descale": (2, 2), "v_descale": (0.5, 4)}, 600)
    path.write_text(path.read_text().replace("[0.5, 4]", '[0.5, "4"]'))
    with pytest.raises(ValueError, match=r"kv_caches\[0\]: v_descale is .* a number, or a list"):
        serve(config_file=path)
