"""Small random DeepSeek and GLM models decode through the server as they do in transformers."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from mqa_client import LatentStep
from mqa_client.transformers import attach
from tests.attach.comparison import CHUNK, compare
from tests.attach.models import LATENT_CONFIGS, SCORE_STD, left_padded, random_model

V3, V32, GLM, V4 = LATENT_CONFIGS
SPARSE = [V32, GLM, V4]
PROMPTS, STEPS = (252, 124, 12), 8
"""While they decode, the sequences pass the end of a block, V4's window and k."""
CALLS = {name: getattr(LatentStep, name) for name in ("attend", "select_attend", "v4_attend")}


def tolerance(significant_bits, roundings):
    """Rounding moves a value by a share δ, whose RMS is at most 2 ** -bits / √3.

    That moves the output by δ through the values, and by δ × SCORE_STD through the scores.
    The worst token may have half as much again.
    """
    return 1.5 * 2**-significant_bits * (roundings * (1 + SCORE_STD**2) / 3) ** 0.5


BFLOAT16 = tolerance(8, roundings=2)
"""1.1e-2. A GPU rounds the queries and the probabilities as well as the keys."""
FP8 = tolerance(4, roundings=1)
"""0.12"""


def run(client, name, lengths, steps, *, format=None, **changes):
    return compare(client, random_model(name, **changes), left_padded(*lengths), steps, format)


def assert_matches(found, limit):
    assert found.attention.max() < limit
    assert found.logits.max() < limit
    assert found.selections["wrong"] == 0
    assert found.selections["tie"] <= 0.05 * found.selections["same"]


def spy(monkeypatch, fault=None):
    """Records each call, and lets `fault` make those of decode steps."""
    calls = []

    def spied(method):
        def call(step, *index, **arguments):
            calls.append((method, arguments))
            make = partial(fault, method) if fault and len(arguments["q"]) == 1 else CALLS[method]
            return make(step, *index, **arguments)

        return call

    for method in CALLS:
        monkeypatch.setattr(LatentStep, method, spied(method))
    return calls


@pytest.mark.parametrize(
    ("name", "methods", "indexers"),
    [
        (V3, ["attend"] * 3, 0),
        (V32, ["select_attend"] * 3, 3),
        (GLM, ["select_attend", "attend", "select_attend"], 2),
        (V4, ["v4_attend"] * 3, 1),
    ],
    ids=list(LATENT_CONFIGS),
)
def test_one_call_a_layer_matches_transformers(client, monkeypatch, name, methods, indexers):
    calls = spy(monkeypatch)
    found = run(client, name, PROMPTS, STEPS)
    assert_matches(found, BFLOAT16)

    rows = [CHUNK] * 4 + [sum(PROMPTS) - 4 * CHUNK] + [len(PROMPTS)] * (STEPS - 1)
    assert [(method, call["layer"], len(call["keys"])) for method, call in calls] == [
        (method, layer, count) for count in rows for layer, method in enumerate(methods)
    ]
    assert found.attention.shape == (3, sum(rows))
    assert found.selections.total() == indexers * sum(rows)


@pytest.mark.parametrize(("name", "format"), [(V32, "fp8_656"), (V4, "fp8_584")])
def test_an_fp8_format_costs_no_more_than_its_rounding(client, name, format):
    found = run(client, name, (126, 15), 4, format=format)
    assert_matches(found, FP8)
    assert found.attention.min() > BFLOAT16 / 2


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (V3, {"q_lora_rank": None, "rope_interleave": False}),
        (V4, {"compress_ratios": [4, 0, 4], "sliding_window": 24, "index_topk": 4}),
        (V4, {"rms_norm_eps": 0.1}),
    ],
    ids=["no query latent, halved RoPE", "two layers of a ratio, a short window", "epsilon"],
)
def test_other_configs_match(client, name, changes):
    assert_matches(run(client, name, (30, 5), 4, **changes), BFLOAT16)


def wrong_scale(method, step, *index, **call):
    """6% too small, as `576 ** -0.5` is for V4. For V3 that default is much further off."""
    scale = call["softmax_scale"] * (512 / 576) ** 0.5
    return CALLS[method](step, *index, **call | {"softmax_scale": scale})


def one_key_too_few(method, step, *index, **call):
    for name in call.keys() & {"k", "reuse_top_k"}:
        call[name] -= 1
    if indexer := call.get("indexer"):
        call["indexer"] = replace(indexer, k=indexer.k - 1)
    result = CALLS[method](step, *index, **call)
    if not call.get("return_indices"):
        return result
    return replace(result, indices=np.pad(result.indices, [(0, 0), (0, 1)], constant_values=-1))


def positions_one_too_low(method, step, *index, **call):
    """Reports the right selection, but attends beside it. A decode call is safe to repeat."""
    result = CALLS[method](step, *index, **call)
    if not call.get("return_indices"):
        return result
    selecting = {
        "indexer",
        "index_layer",
        "index_q",
        "index_keys",
        "weights",
        "k",
        "return_indices",
    }
    call = {name: call[name] for name in call.keys() - selecting}
    attend = CALLS["v4_attend" if method == "v4_attend" else "attend"]
    return replace(result, output=attend(step, **call, indices=result.indices - 1).output)


@pytest.mark.parametrize(
    ("name", "fault"),
    [(name, wrong_scale) for name in LATENT_CONFIGS]
    + [(name, fault) for name in SPARSE for fault in (one_key_too_few, positions_one_too_low)],
)
def test_a_fault_in_decode_alone_fails_the_comparison(client, monkeypatch, name, fault):
    spy(monkeypatch, fault)
    prompt = 68 if name == V4 else 20  # More than k keys, or entries.
    # Among all of V4's keys, one entry may happen to carry too little weight to show.
    changes = {"index_topk": 4, "sliding_window": 8} if name == V4 and fault != wrong_scale else {}
    found = run(client, name, [prompt], 5, **changes)
    assert max(found.attention[:, :prompt].max(), found.logits[:prompt].max()) < BFLOAT16
    assert found.attention[:, prompt:].max() > 3 * BFLOAT16
    assert found.logits[prompt:].max() > 2 * BFLOAT16
    assert (found.selections["wrong"] > 0) == (fault is one_key_too_few)


def test_an_up_projection_with_a_lora_adapter_is_absorbed_whole(client):
    class Adapted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + x @ self.down @ self.up

    model = random_model(V3)
    for layer in model.model.layers:
        projection = layer.self_attn.kv_b_proj
        projection.weight *= 0.5**0.5
        projection.__class__ = Adapted
        projection.down = torch.randn(projection.in_features, 8) / projection.in_features**0.5
        projection.up = torch.randn(8, projection.out_features) / 4
    assert_matches(compare(client, model, left_padded(20), 2, None), BFLOAT16)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (V3, {"kv_lora_rank": 256}, "kv_lora_rank is 256; it must be 512"),
        (V4, {"index_head_dim": 64}, "index_head_dim is 64; it must be 128"),
        (
            V4,
            {"rope_parameters": LATENT_CONFIGS[V4]["rope_parameters"] | {"attention_factor": 1.25}},
            r"attention_factor is 1\.25; it must be 1",
        ),
    ],
    ids=["latent size", "index size", "RoPE's amplitude"],
)
def test_what_the_server_cannot_honour_raises(client, name, changes, message):
    with pytest.raises(NotImplementedError, match=message):
        attach(random_model(name, **changes), client)
