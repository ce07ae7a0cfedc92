"""Small random models with a KV cache give the same logits attached as with local attention."""

import pytest
import torch
import transformers
from transformers.masking_utils import eager_mask
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from mqa_client import KVStep
from mqa_client.transformers import attach, kv
from tests.attach.models import KV_CONFIGS, VOCABULARY, WINDOW, left_padded, random_model

LAYERS = 4
BATCH, PROMPT, STEPS = 2, 122, 12
"""Decoding crosses into another block."""

# A GPU rounds queries and probabilities to 16 bits (float16 for FP8), which costs a row 2e-3 in
# bfloat16 and 3e-4 in float16. The logits move about as much. These allow five times that.
KERNEL_TOLERANCE = {"bfloat16": 1e-2, "float16": 1.5e-3, "fp8_e4m3fn": 1.5e-3}

FAULTS = {
    "no sinks": lambda call: {"sinks": None},
    "window + 1": lambda call: {"window": call.get("window") and WINDOW + 1},
    "window - 1": lambda call: {"window": call.get("window") and WINDOW - 1},
    "default scale": lambda call: {"softmax_scale": None},
}

each_kernel = pytest.mark.parametrize("kernel", ["unified", "paged_decode"])
each_dtype = pytest.mark.parametrize("dtype", KERNEL_TOLERANCE)


@pytest.fixture
def model():
    model = random_model(
        "gpt_oss",
        num_hidden_layers=LAYERS,
        layer_types=["sliding_attention", "full_attention"] * (LAYERS // 2),
        num_attention_heads=8,
        head_dim=64,
    )
    for layer in model.model.layers:
        layer.self_attn.scaling *= 0.8  # Not the server's default.
    return model


@pytest.fixture
def prompts():
    return torch.randint(VOCABULARY, (BATCH, PROMPT))


def generate(client, model, prompts, steps, *, mask=None, dtype=None, kernel=None):
    """The logits of greedy decoding, `[batch, steps, vocabulary]`."""
    mask = torch.ones_like(prompts) if mask is None else mask
    options = {"output_logits": True, "return_dict_in_generate": True}
    with attach(model, client, format=dtype, kernel=kernel, max_tokens=512):
        output = model.generate(prompts, attention_mask=mask, max_new_tokens=steps, **options)
    return torch.stack(output.logits, dim=1)


def local_logits(model, prompts, tokens):
    """The logits before each of `tokens`. Given the tokens, a near-tie cannot fork the text."""
    text = torch.cat([prompts, tokens[:, :-1]], dim=1)
    return model(text, use_cache=False, logits_to_keep=tokens.shape[1]).logits


def relative_errors(served, local):
    """Logits are centred first, since softmax ignores a common offset."""
    served, local = (logits - logits.mean(-1, keepdim=True) for logits in (served, local))
    return (served - local).norm(dim=-1) / local.norm(dim=-1)


def spy_on_attend(monkeypatch, fault=lambda call: {}):
    """The arguments of each `attend` call, and the kernel that ran. `fault` overrides some."""
    calls, attend = [], KVStep.attend

    def spied(step, **call):
        result = attend(step, **call | fault(call))
        calls.append(call | {"ran": result.kernel, "step": step})
        return result

    monkeypatch.setattr(KVStep, "attend", spied)
    return calls


def as_stored(vectors, dtype):
    if dtype != "fp8_e4m3fn":
        return vectors.to(getattr(torch, dtype)).float()
    scales = vectors.abs().amax(-1, keepdim=True) / 448
    return (vectors * scales.reciprocal()).to(torch.float8_e4m3fn).float() * scales


def kernel_error(model, prompts, served, calls, dtype):
    """The worst step's error against local attention over what the server's cache should hold.

    It rounds the keys and values that were sent, not its own: the least difference between the
    two could tip an FP8 rounding by a whole step, and format error would be back.
    """

    def stored(name, layer):
        sent = [call[name].unflatten(0, (BATCH, -1)) for call in calls[layer::LAYERS]]
        return as_stored(torch.cat(sent, dim=1).transpose(1, 2), dtype)

    def rounded_attention(module, query, _key, _value, mask, **options):
        key, value = (stored(name, module.layer_idx) for name in ("keys", "values"))
        return eager_attention_forward(module, query, key, value, mask, **options)

    transformers.AttentionInterface.register("rounded", rounded_attention)
    transformers.AttentionMaskInterface.register("rounded", eager_mask)
    model.set_attn_implementation("rounded")
    local = local_logits(model, prompts, served.argmax(-1))
    return relative_errors(served, local).max()


@each_kernel
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_logits_and_tokens_match_unmodified_transformers(client, model, prompts, kernel, dtype):
    served = generate(client, model, prompts, STEPS, kernel=kernel, dtype=dtype)
    tokens = served.argmax(-1)
    local = local_logits(model, prompts, tokens)
    # Rounding the keys and values costs about as much again as rounding the queries.
    assert relative_errors(served, local).max() < 1.5 * KERNEL_TOLERANCE[dtype]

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
    served = generate(client, model, prompts, STEPS, kernel=kernel, dtype=dtype)
    assert kernel_error(model, prompts, served, calls, dtype) < KERNEL_TOLERANCE[dtype]


@each_kernel
@each_dtype
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_decode_alone_fails_the_comparison(
    client, model, prompts, monkeypatch, kernel, dtype, fault
):
    def in_decode(call):
        return FAULTS[fault](call) if len(call["q"]) == BATCH else {}

    calls = spy_on_attend(monkeypatch, in_decode)
    served = generate(client, model, prompts, 4, kernel=kernel, dtype=dtype)
    assert kernel_error(model, prompts, served, calls, dtype) > 5 * KERNEL_TOLERANCE[dtype]


@each_dtype
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_prefill_fails_the_comparison(client, model, prompts, monkeypatch, dtype, fault):
    calls = spy_on_attend(monkeypatch, FAULTS[fault])
    served = generate(client, model, prompts, 1, dtype=dtype)
    assert kernel_error(model, prompts, served, calls, dtype) > 5 * KERNEL_TOLERANCE[dtype]


@each_kernel
def test_a_layer_makes_one_call_with_only_its_new_tokens(
    client, model, prompts, monkeypatch, kernel
):
    calls = spy_on_attend(monkeypatch)
    generate(client, model, prompts, 3, kernel=kernel)
    steps = [(BATCH * PROMPT, "unified"), (BATCH, kernel), (BATCH, kernel)]
    # The sliding layers have one cache, and the full layers another.
    assert [(len(x["keys"]), x["ran"], x["layer"], x.get("window")) for x in calls] == [
        (*step, at // 2, None if at % 2 else WINDOW) for step in steps for at in range(LAYERS)
    ]
    assert len({id(call["step"]) for call in calls}) == 2 * len(steps)


def test_every_model_type_has_a_config_here():
    assert set(KV_CONFIGS) == set(kv.MODEL_TYPES)


@pytest.mark.parametrize("model_type", KV_CONFIGS)
def test_each_row_of_a_padded_batch_matches_that_prompt_alone(client, model_type):
    model, lengths = random_model(model_type), (62, 9, 1)
    prompts, mask = left_padded(*lengths).values()
    served = generate(client, model, prompts, 4, mask=mask, dtype="float16")
    for prompt, length, logits in zip(prompts, lengths, served, strict=True):
        local = local_logits(model, prompt[None, -length:], logits.argmax(-1)[None])[0]
        assert relative_errors(logits, local).max() < 1.5 * KERNEL_TOLERANCE["float16"]
