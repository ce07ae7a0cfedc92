"""Each way to call `generate` gives the same tokens attached as the local model does."""

import re
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from mqa_client import Client
from mqa_client.transformers import attach
from tests.attach.models import LATENT_CONFIGS, left_padded, random_model
from tests.support import ROOT

SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 8, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "no cache": {"use_cache": False},
    "chunked prefill": {"prefill_chunk_size": 25},
}

each_kv_style = pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
each_latent_model = pytest.mark.parametrize("model_type", LATENT_CONFIGS)


@pytest.fixture(scope="module")
def server(serve):
    """On the CPU, since each GPU rounds in its own way and so settles other near-ties."""
    return serve()


def assert_same_tokens(client, model, run, **options):
    torch.manual_seed(1)
    local = run()
    torch.manual_seed(1)
    with attach(model, client, **{"format": "float16", "max_tokens": 2048} | options):
        assert run().tolist() == local.tolist()
    assert len(local[:, -6:].unique()) > 2, "text that only repeats would hide a fault"


@each_kv_style
@pytest.mark.parametrize("mode", MODES)
def test_a_left_padded_batch(client, model_type, mode):
    model, inputs = random_model(model_type), left_padded(61, 20, 3)
    options = MODES[mode] | {"max_new_tokens": 8}
    assert_same_tokens(client, model, lambda: model.generate(**inputs, **options), chunk_tokens=50)


def test_embeddings_as_the_prompt(client):
    model, inputs = random_model("llama"), left_padded(9, 4)
    inputs["inputs_embeds"] = model.model.embed_tokens(inputs.pop("input_ids"))
    assert_same_tokens(client, model, lambda: model.generate(**inputs, max_new_tokens=6))


def draft_of(model):
    """A model that often agrees with `model`, and drafts four tokens at a time."""
    draft = deepcopy(model)
    draft.lm_head.weight += (
        0.4 * draft.lm_head.weight.std() * torch.randn_like(draft.lm_head.weight)
    )
    draft.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
    return draft


def passes_of(model):
    passes = []
    model.register_forward_hook(lambda *_: passes.append(None))
    return passes


@each_kv_style
def test_assisted_decoding_with_both_models_attached(client, model_type):
    model, inputs = random_model(model_type), left_padded(58)
    draft = draft_of(model)
    local, passes = model.generate(**inputs, max_new_tokens=20), passes_of(model)
    with attach(model, client, format="float16"), attach(draft, client, max_tokens=256):
        served = model.generate(**inputs, max_new_tokens=20, assistant_model=draft)
    assert served.tolist() == local.tolist()
    assert 20 / 5 < len(passes) < 20, "some drafts must be rejected, and some accepted"


def test_drafts_from_the_prompt(client):
    model, prompt = random_model("llama"), torch.arange(1, 256).repeat(2)[None]
    options = {"max_new_tokens": 8, "prompt_lookup_num_tokens": 3}
    assert_same_tokens(client, model, lambda: model.generate(prompt, **options))


def two_turns(model, first, reply, cache=None, **options):
    """The second turn follows the first one's text, and reuses `cache` if there is one."""
    options = options | {"max_new_tokens": 6, "past_key_values": cache}
    text = model.generate(**first, **options)
    answered = torch.ones_like(text[:, first["input_ids"].shape[1] :])
    mask = torch.cat([first["attention_mask"], answered, reply["attention_mask"]], dim=1)
    text = torch.cat([text, reply["input_ids"]], dim=1)
    return model.generate(text, attention_mask=mask, **options)


@pytest.mark.parametrize(("model_type", "replies"), [("llama", (7, 2)), ("gpt_oss", (7, 7))])
def test_a_second_turn_computes_only_its_new_tokens(client, model_type, replies):
    model, first, reply = random_model(model_type), left_padded(55, 8), left_padded(*replies)
    local, rows = two_turns(model, first, reply), []
    model.model.norm.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    with attach(model, client, format="float16"):
        served = two_turns(model, first, reply, DynamicCache(config=model.config))
    assert served.tolist() == local.tolist()
    assert rows == [55 + 8, *[2] * 5, 2 + sum(replies), *[2] * 5]


def test_padding_between_turns_takes_no_place_in_a_window(client):
    model, first, reply = random_model("gpt_oss"), left_padded(9, 9), left_padded(7, 2)
    alone = two_turns(
        model, {k: x[1:] for k, x in first.items()}, {k: x[1:, -2:] for k, x in reply.items()}
    )
    with attach(model, client, format="float16"):
        served = two_turns(model, first, reply, DynamicCache())
    assert served[1, -6:].tolist() == alone[0, -6:].tolist()


def test_a_second_turn_can_mask_the_filler_after_an_end_token(client):
    model, first, reply = random_model("llama"), left_padded(9, 5), left_padded(4, 4)
    end = int(model.generate(**first, max_new_tokens=2)[1, -1])

    def chat():
        options = {"max_new_tokens": 6, "past_key_values": DynamicCache()}
        text = model.generate(**first, **options, eos_token_id=end)
        assert text[1, -4:].tolist() == [0] * 4
        text = torch.cat([text, reply["input_ids"]], dim=1)
        return model.generate(text, attention_mask=(text != 0).long(), **options)

    assert_same_tokens(client, model, chat)


def test_copies_of_a_prompts_cache_share_its_blocks(client):
    model, prefix = random_model("llama"), left_padded(3 * 64 + 5)["input_ids"]
    texts = [torch.cat([prefix, left_padded(4)["input_ids"]], dim=1) for _ in range(3)]

    def run():
        model(prefix, past_key_values=(cache := DynamicCache()))
        copies = [deepcopy(cache) for _ in texts]
        answers = [
            model.generate(text, past_key_values=copy, max_new_tokens=6)
            for text, copy in zip(texts, copies, strict=True)
        ]
        return torch.cat(answers)

    assert_same_tokens(client, model, run, max_tokens=(4 + len(texts)) * 64)


def test_one_prefill_repeated_for_a_batch(client):
    model, prefix = random_model("llama"), left_padded(20)["input_ids"]
    texts = torch.cat([prefix.expand(3, -1), left_padded(2, 2, 2)["input_ids"]], dim=1)

    def run():
        model(prefix, past_key_values=(cache := DynamicCache()))
        cache.batch_repeat_interleave(3)
        return model.generate(texts, past_key_values=cache, max_new_tokens=6)

    assert_same_tokens(client, model, run)


def test_threads_take_turns(client):
    model, prompts = random_model("llama"), [left_padded(9) for _ in range(3)]

    def run():
        with ThreadPoolExecutor(3) as threads:
            return torch.cat(
                [*threads.map(lambda x: model.generate(**x, max_new_tokens=6), prompts)]
            )

    assert_same_tokens(client, model, run)


# An indexer scores in FP8 on the server, and in float32 in transformers. That can change a token,
# so these compare with served runs that keep no cache. test_latent.py ties those to transformers.


@each_latent_model
def test_a_latent_models_beams_are_those_found_without_a_cache(client, model_type):
    model, inputs = random_model(model_type), left_padded(21, 6)
    options = {"num_beams": 2, "num_return_sequences": 2, "max_new_tokens": 5}
    with attach(model, client, max_tokens=2048, max_sequences=4):
        served = model.generate(**inputs, **options)
        assert served.tolist() == model.generate(**inputs, **options, use_cache=False).tolist()


@each_latent_model
def test_a_latent_model_takes_drafts_back_and_goes_on_to_a_second_turn(client, model_type):
    model, first, reply = random_model(model_type), left_padded(70), left_padded(5)
    with attach(model, client, max_tokens=1024, max_sequences=2):
        plain = two_turns(model, first, reply)
        assert two_turns(model, first, reply, DynamicCache()).tolist() == plain.tolist()
        if not getattr(model, "_is_stateful", False):  # Older transformers refuse to assist V4.
            draft = draft_of(random_model("llama"))
            assisted = model.generate(**first, max_new_tokens=6, assistant_model=draft)
            assert assisted.tolist() == plain[:, :76].tolist()


@pytest.fixture(scope="module")
def smol_lm():
    try:
        tokenizer = AutoTokenizer.from_pretrained(SMOL_LM, padding_side="left")
        return tokenizer, AutoModelForCausalLM.from_pretrained(SMOL_LM, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{SMOL_LM} cannot be downloaded: {error}")


@pytest.mark.xdist_group("SmolLM2")
@pytest.mark.parametrize("num_beams", [1, 3])
def test_smollm2_with_a_float16_cache(client, smol_lm, num_beams):
    tokenizer, model = smol_lm
    questions = ["Why is the sky blue?", "Write a Python function that reverses a string."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    assert not inputs["attention_mask"].all()
    options = {"num_beams": num_beams, "max_new_tokens": 12}
    assert_same_tokens(client, model, lambda: model.generate(**inputs, **options))


@pytest.mark.xdist_group("SmolLM2")
@pytest.mark.usefixtures("smol_lm")
def test_the_python_in_the_docs_runs(server):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/transformers.md").read_text(), re.S)
    exec("\n".join(blocks).replace("localhost:50051", server.address), names := {})
    assert "Paris" in names["chat"][1]["content"]
    assert "Rome" in names["chat"][3]["content"]
    with Client(server.address) as client:
        assert client.list_caches() == []


@pytest.mark.xdist_group("SmolLM2")
@pytest.mark.usefixtures("smol_lm")
def test_the_five_lines_in_the_readme_run(server, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    [block] = [block for block in blocks if "transformers" in block]
    exec(block.replace("localhost:50051", server.address), {})
    assert "Paris" in capsys.readouterr().out
