"""A small random gpt-oss gives the same logits through the server as with local attention."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from mqa_client import KVCache

transformers = pytest.importorskip("transformers")

from transformers.masking_utils import eager_mask  # noqa: E402
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward  # noqa: E402

from examples import transformers_attention as example  # noqa: E402

LAYERS, WINDOW, VOCABULARY = 4, 6, 256
BATCH, PROMPT, STEPS = 2, 122, 12
"""Decoding crosses into a third block."""

STORED_AS = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp8_e4m3fn": torch.float8_e4m3fn,
}
# A GPU rounds queries and probabilities to 16 bits (float16 for FP8), which costs a row 2e-3 in
# bfloat16 and 3e-4 in float16. The logits move about as much. These allow five times that.
KERNEL_TOLERANCE = {"bfloat16": 1e-2, "float16": 1.5e-3, "fp8_e4m3fn": 1.5e-3}

FAULTS = {
    "no sinks": lambda call: {"sinks": None},
    "window + 1": lambda call: {"window": call["window"] and call["window"] + 1},
    "window - 1": lambda call: {"window": call["window"] and call["window"] - 1},
    "default scale": lambda call: {"softmax_scale": None},
}

each_kernel = pytest.mark.parametrize("kernel", ["unified", "paged_decode"])
each_dtype = pytest.mark.parametrize("dtype", STORED_AS)


@pytest.fixture
def model():
    config = transformers.GptOssConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=64,
        num_hidden_layers=LAYERS,
        layer_types=["sliding_attention", "full_attention"] * (LAYERS // 2),
        sliding_window=WINDOW,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=64,
        # Every token uses every expert, so that rounding cannot flip a routing decision.
        num_local_experts=2,
        num_experts_per_tok=2,
    )
    model = transformers.GptOssForCausalLM(config).eval().requires_grad_(False)
    # As initialised, attention is uniform and sinks are near 0: a wrong kernel would barely show.
    model.model.embed_tokens.weight.normal_()
    for layer in model.model.layers:
        attention = layer.self_attn
        for linear in (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj):
            linear.weight.normal_(std=linear.in_features**-0.5)
        attention.sinks.uniform_(1, 4)
        attention.scaling *= 0.8  # Not the server's default.
    return model


@pytest.fixture
def prompts():
    return torch.randint(VOCABULARY, (BATCH, PROMPT))


def spy_on_attend(monkeypatch, fault=lambda call: {}):
    """The arguments of each `attend` call, and the kernel that ran. `fault` overrides some."""
    calls, open_step = [], KVCache.step

    def attend(step, **call):
        result = step.attend(**call | fault(call))
        calls.append(call | {"ran": result.kernel, "step": step})
        return result

    @contextmanager
    def spied_step(cache, **batch):
        with open_step(cache, **batch) as step:
            yield SimpleNamespace(attend=partial(attend, step))

    monkeypatch.setattr(KVCache, "step", spied_step)
    return calls


def kernel_error(model, prompts, served, calls, dtype):
    """The worst step's error against local attention over what the server's cache should hold.

    It rounds the keys and values that were sent, not its own: the least difference between the
    two could tip an FP8 rounding by a whole step, and format error would be back.
    """

    def stored(name, layer):
        sent = [call[name].unflatten(0, (BATCH, -1)) for call in calls if call["layer"] == layer]
        return torch.cat(sent, dim=1).transpose(1, 2).to(STORED_AS[dtype]).float()

    def rounded_attention(module, query, _key, _value, mask, **options):
        key, value = (stored(name, module.layer_idx) for name in ("keys", "values"))
        return eager_attention_forward(module, query, key, value, mask, **options)

    transformers.AttentionInterface.register("rounded", rounded_attention)
    transformers.AttentionMaskInterface.register("rounded", eager_mask)
    local = example.local_logits(model, prompts, served.argmax(-1), "rounded")
    return example.relative_errors(served, local).max()


@each_kernel
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_logits_and_tokens_match_unmodified_transformers(client, model, prompts, kernel, dtype):
    served = example.generate(client, model, prompts, STEPS, kernel=kernel, dtype=dtype)
    tokens = served.argmax(-1)
    local = example.local_logits(model, prompts, tokens)
    # Rounding the keys and values costs about as much again as rounding the queries.
    assert example.relative_errors(served, local).max() < 1.5 * KERNEL_TOLERANCE[dtype]

    # Rounding may settle a near-tie either way.
    best, second = local.topk(2).values.unbind(-1)
    clear = best - second > 0.05 * local.std()
    assert clear.float().mean() > 0.5
    assert torch.equal(tokens[clear], local.argmax(-1)[clear])


@each_kernel
@each_dtype
def test_logits_match_local_attention_rounded_the_same_way(
    client, model, prompts, monkeypatch, kernel, dtype
):
    calls = spy_on_attend(monkeypatch)
    served = example.generate(client, model, prompts, STEPS, kernel=kernel, dtype=dtype)
    assert kernel_error(model, prompts, served, calls, dtype) < KERNEL_TOLERANCE[dtype]


@each_kernel
@each_dtype
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_decode_alone_fails_the_comparison(
    client, model, prompts, monkeypatch, kernel, dtype, fault
):
    calls = spy_on_attend(monkeypatch, lambda call: FAULTS[fault](call) if call["kernel"] else {})
    served = example.generate(client, model, prompts, 4, kernel=kernel, dtype=dtype)
    assert kernel_error(model, prompts, served, calls, dtype) > 5 * KERNEL_TOLERANCE[dtype]


@each_dtype
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_prefill_fails_the_comparison(client, model, prompts, monkeypatch, dtype, fault):
    calls = spy_on_attend(monkeypatch, FAULTS[fault])
    served = example.generate(client, model, prompts, 1, dtype=dtype)
    assert kernel_error(model, prompts, served, calls, dtype) > 5 * KERNEL_TOLERANCE[dtype]


@each_kernel
def test_a_layer_makes_one_call_with_only_its_new_tokens(
    client, model, prompts, monkeypatch, kernel
):
    calls = spy_on_attend(monkeypatch)
    example.generate(client, model, prompts, 3, kernel=kernel)
    steps = [(BATCH * PROMPT, "unified"), (BATCH, kernel), (BATCH, kernel)]
    assert [(len(call["keys"]), call["ran"], call["layer"], call["window"]) for call in calls] == [
        (*step, layer, None if layer % 2 else WINDOW) for step in steps for layer in range(LAYERS)
    ]
    assert len({id(call["step"]) for call in calls}) == len(steps)
    assert client.list_caches() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_mask": torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]])}, "a padded batch"),
        ({"attention_mask": torch.zeros(2, 1, 4, 4)}, "a custom mask"),
        # Only some versions of transformers show packing in the mask.
        ({"position_ids": torch.tensor([[0, 1, 0, 1]])}, "not plain causal|other positions"),
        ({"position_ids": torch.tensor([[1, 2, 3, 4]])}, "other positions"),
        ({"is_causal": False}, "not plain causal"),
        ({"output_attentions": True}, "output_attentions"),
    ],
    ids=["padding", "4-D mask", "packing", "positions", "bidirectional", "attention weights"],
)
def test_what_cannot_be_honoured_raises(client, model, prompts, options, message):
    model.set_attn_implementation(example.IMPLEMENTATION)
    with (
        example.served_cache(client, model, batch=BATCH, length=4, dtype="bfloat16") as paged,
        example.served_step(*paged, torch.arange(4).expand(BATCH, -1)) as step,
        pytest.raises(NotImplementedError, match=message),
    ):
        model(prompts[:, :4], use_cache=False, step=step, **options)
