"""Writes and appends of tokens that are already in their cache's format."""

import ml_dtypes
import numpy as np
import pytest

from mqa_client import CallShape, InvalidArgument
from tests.service.binding import assert_same, normal
from tests.service.families import contents, create
from tests.service.support import metric

FN, FNUZ = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz
PAIR = {"keys": (FNUZ, 2, 32), "values": (FNUZ, 2, 32)}
SCALES = {"key_scales": (np.float32, 2), "value_scales": (np.float32, 2)}
CASES = {
    "index": ("index", {}, {"keys": (FN, 32), "key_scales": (np.float32,)}),
    "fp4": ("index", {"format": "mxfp4"}, {"keys": (np.uint8, 16), "key_scales": (np.uint8, 4)}),
    "kv": ("kv", {"dtype": FNUZ, "k_descale": 0.1, "v_descale": 3}, PAIR),
    "token scales": ("kv", {"dtype": FNUZ, "token_scales": True}, PAIR | SCALES),
    "latent": ("latent", {"format": "fp8_e4m3fn", "kv_descale": 0.3}, {"keys": (FN, 576)}),
    "656": ("latent", {"format": "fp8_656"}, {"keys": (np.uint8, 656)}),
    "584": (
        "latent",
        {"format": "fp8_584"},
        {"keys": (np.uint8, 576), "key_scales": (np.uint8, 8)},
    ),
}
"""The kind of cache, its options, and the dtype and shape of a quantised token's tensors."""
BATCH = {"block_tables": [[2], [4], [-1]], "context_lens": [1, 1, 0], "slots": [32, 64, -1]}


@pytest.fixture(scope="module")
def server(graph_server):
    return graph_server


def tokens_for(client, case):
    """Three float tokens, and the same as a cache with one to a block has quantised them."""
    kind, options, parts = CASES[case]
    cache = create(client, kind, "single", **options, block_size=1)
    shape = (2, 32) if kind == "kv" else (cache.info.spec.head_dim,)
    floats = {name: normal(3, *shape) for name in ("keys", "values") if name in parts}
    cache.write(layer=0, slots=range(3), **floats)
    rest, quantised = contents(cache)[0, :3], {}
    for name, (dtype, *shape) in parts.items():
        own, rest = np.hsplit(rest, [np.empty(shape, dtype).nbytes])
        quantised[name] = own.copy().view(dtype).reshape(3, *shape)
    cache.delete()
    return floats, quantised


def twins(client, case):
    kind, options, _ = CASES[case]
    return [create(client, kind, name, **options, block_size=16) for name in (case, f"{case} twin")]


@pytest.mark.parametrize("case", CASES)
def test_quantised_tokens_give_what_their_floats_give(server, client, messages, case):
    (cache, twin), (floats, quantised) = twins(client, case), tokens_for(client, case)
    cache.write(layer=2, slots=[17, -1, 3], **quantised)
    twin.write(layer=2, slots=[17, -1, 3], **floats)
    name, call = "attend", {"q": normal(3, 4, cache.info.spec.head_dim), "softmax_scale": 0.1}
    if cache.info.spec.kind == "index":
        name, call = "logits", {"q": call["q"], "weights": normal(3, 4), "width": 1}
    expected = [getattr(twin, name)(layer=n, **call, **floats, **BATCH) for n in (0, 1)]
    replays, _ = metric(server, "mqa_graph_replays_total"), messages.clear()
    with cache.step(**BATCH) as step:
        for layer in (0, 0, 0, 0, 1):
            assert_same(getattr(step, name)(layer=layer, **call, **quantised), expected[layer])
    np.testing.assert_array_equal(contents(cache), contents(twin))
    assert messages[name.title()] + messages["LatentAttend"] == 1
    if client.info().graph_replay == "on":
        assert metric(server, "mqa_graph_replays_total") == replays + 4


def test_select_attend_appends_quantised_keys_to_both_caches(client):
    latents, (floats, quantised) = twins(client, "584"), tokens_for(client, "584")
    indexes, index_tokens = twins(client, "index"), tokens_for(client, "index")
    call = {"q": normal(3, 4, 512), "index_q": normal(3, 8, 32), "weights": normal(3, 8)}
    call |= {"layer": 1, "k": 2, "softmax_scale": 0.1, **BATCH}
    results = [
        latent.select_attend(index, **call, **own, **{f"index_{n}": x for n, x in keys.items()})
        for latent, index, own, keys in zip(
            latents, indexes, (floats, quantised), index_tokens, strict=True
        )
    ]
    assert_same(*results)
    for caches in (latents, indexes):
        np.testing.assert_array_equal(*map(contents, caches))
    call["index_keys"] = index_tokens[1]["keys"]
    with pytest.raises(InvalidArgument, match="index_key_scales is missing"):
        latents[0].select_attend(indexes[0], **call)
    with pytest.raises(InvalidArgument, match=r"index_key_scales\[1\] is -1.0"):
        latents[0].select_attend(indexes[0], **call, index_key_scales=np.array([1.0, -1, 1]))


def test_a_bound_call_checks_the_scales_that_it_stores(linked, messages):
    cache = create(linked, "index")
    call = {"q": np.ones((3, 1, 32)), "weights": np.ones((3, 1)), "keys": np.ones((3, 32), FN)}
    with cache.step(**BATCH) as step:
        for _ in range(5):  # The last token is padding.
            found = step.logits(layer=0, **call, width=1, key_scales=np.array([np.nan, 2, -np.inf]))
        np.testing.assert_array_equal(found.logits[:2, 0], [np.nan, 64])
        with pytest.raises(InvalidArgument, match=r"key_scales\[1\] is -2.0; .* not be negative"):
            step.logits(layer=1, **call, width=1, key_scales=np.array([1.0, -2, 1]))
    assert messages["Logits"] == 1
    assert not contents(cache)[1].any()


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("index", {"key_scales": None}, "key_scales is missing; .* have keys and key_scales"),
        (
            "index",
            {"keys": np.ones((3, 32), FNUZ)},
            "dtype of keys is .*fnuz; .* torch.float8_e4m3fn",
        ),
        ("index", {"keys": np.ones((3, 32))}, "key_scales is set; it is for quantised keys"),
        ("index", {"key_scales": np.ones(2)}, r"key_scales has shape \[2\]"),
        ("index", {"key_scales": np.array([1, 0, -0.1])}, r"key_scales\[2\] is -0.1; it must not"),
        ("index", {"key_scales": np.array([-0.0, np.inf, 1])}, r"key_scales\[1\] is inf"),
        ("kv", {"values": np.ones((3, 2, 32))}, "dtype of values is torch.float32"),
        ("kv", {"key_scales": np.ones((3, 2))}, "key_scales is set; .* have keys and values"),
        ("kv", {"k_descale": 5}, "k_descale is 5.0; layer 0 of this cache was created with 0.1"),
        ("token scales", {"v_descale": -1}, "v_descale is -1.0"),
        (
            "656",
            {"kv_descale": 2},
            "kv_descale is 2.0; a latent cache with format=fp8_656.* needs 1",
        ),
        ("656", {"keys": np.ones((3, 576), FN)}, r"keys has shape \[3, 576\]; .*656"),
    ],
)
def test_bad_tokens_are_refused(client, case, changes, message):
    (cache, _), (_, quantised) = twins(client, case), tokens_for(client, case)
    with pytest.raises(InvalidArgument, match=message):
        cache.write(layer=0, slots=range(3), **quantised | changes)
    assert not contents(cache).any()


def test_a_shape_warms_the_quantised_write(server, client):
    spec = {"head_dim": 80, "format": "fp8_e4m3fnuz"}
    cache = create(client, "index", **spec, warm=[CallShape(heads=1, tokens_dtype=FNUZ)])
    checks = metric(server, "mqa_backend_checks_total")
    cache.write(layer=0, keys=np.ones((1, 80), FNUZ), key_scales=[2.0], slots=[0])
    assert metric(server, "mqa_backend_checks_total") == checks
    with pytest.raises(InvalidArgument, match=r"tokens_dtype is 'fp8_e4m3fn'; .* 'fp8_e4m3fnuz'"):
        cache.warm([CallShape(heads=1, tokens_dtype=FN)])
