"""What `attach` changes and gives back, what it refuses, and how it fails."""

import gc
from copy import copy
from functools import partial
from unittest.mock import Mock, create_autospec

import pytest
import torch
import transformers
from transformers import DynamicCache

from mqa_client import (
    AsyncClient,
    Client,
    InvalidArgument,
    MqaError,
    OutOfBlocks,
    ResourceExhausted,
    StaleHandle,
    Unavailable,
)
from mqa_client.sequences import SequenceStep
from mqa_client.sequences.ledger import Ledger
from mqa_client.transformers import attach
from mqa_client.transport.blocking import BlockingTransport
from tests.attach.models import left_padded, random_model

TOKENS = torch.arange(1, 9).view(2, 4)


@pytest.fixture(scope="module")
def server(serve):
    return serve()


@pytest.fixture
def model():
    return random_model("llama")


def assert_close(served, local):
    """Within the rounding of a float16 cache."""
    assert ((served - local).norm(dim=-1) <= 1.5e-3 * local.norm(dim=-1)).all()


def state_of(model):
    overrides = [vars(module).get("forward") for module in model.modules()]
    return overrides, model.config._attn_implementation, model(TOKENS).logits.tolist()


@pytest.mark.parametrize("model_type", ["llama", "glm_moe_dsa", "deepseek_v4"])
def test_an_exception_gives_the_model_back_and_frees_its_caches(client, model_type):
    model = random_model(model_type)
    attention = model.model.layers[0].self_attn
    attention.forward = partial(attention.forward)  # As Accelerate's hooks do.
    before, weights = state_of(model), list(model.state_dict())

    def fail():
        with attach(model, client, max_tokens=512, max_sequences=2):
            model(TOKENS)
            assert client.list_caches()
            assert list(model.state_dict()) == weights
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert client.list_caches() == []
    assert state_of(model) == before


def test_a_server_with_room_for_only_the_first_cache_is_left_with_none(serve):
    model = random_model("gpt_oss")
    before = state_of(model)
    with serve(max_caches=1) as server, Client(server.address) as client:
        with pytest.raises(ResourceExhausted):
            attach(model, client)
        assert client.list_caches() == []
    assert state_of(model) == before


def test_an_interrupt_before_a_creation_is_answered_leaves_no_cache(client, model, monkeypatch):
    create = Client.create_kv_cache

    def interrupted(*args, **kwargs):
        create(*args, **kwargs)
        raise KeyboardInterrupt

    monkeypatch.setattr(Client, "create_kv_cache", interrupted)
    with pytest.raises(KeyboardInterrupt):
        attach(model, client)
    assert client.list_caches() == []


def test_a_detach_that_fails_can_be_repeated(client, monkeypatch):
    model = random_model("gpt_oss")
    before, attachment = state_of(model), attach(model, client)
    with monkeypatch.context() as patch:
        patch.setattr(BlockingTransport, "send", Mock(side_effect=Unavailable("no route")))
        with pytest.raises(Unavailable):
            attachment.detach()
    assert state_of(model) == before
    attachment.detach()
    assert client.list_caches() == []


def test_a_step_that_an_interrupt_leaves_open_fails_no_other_batch(client, model, monkeypatch):
    with attach(model, client):
        logits = model(TOKENS).logits
        with monkeypatch.context() as patch:
            patch.setattr(SequenceStep, "__exit__", Mock(side_effect=KeyboardInterrupt))
            with pytest.raises(KeyboardInterrupt):
                model(TOKENS)
        gc.collect()
        assert torch.equal(model(TOKENS).logits, logits)


def test_rows_can_be_chosen_by_a_list(client, model):
    local = model(TOKENS).logits
    with attach(model, client, format="float16"):
        model(TOKENS[:, :3], past_key_values=(cache := DynamicCache()))
        cache.batch_select_indices([1])
        assert_close(model(TOKENS[1:, 3:], past_key_values=cache).logits, local[1:, 3:])


def test_a_cache_that_the_server_has_lost_fails_the_pass_and_not_the_detach(client, model):
    attachment = attach(model, client)
    client.delete_cache(client.list_caches()[0].name)
    with pytest.raises(StaleHandle):
        model(TOKENS)
    attachment.detach()
    attachment.detach()
    assert model(TOKENS).logits.shape[:2] == TOKENS.shape


def test_a_pass_that_outlives_its_attach_raises(client, model):
    with attach(model, client):
        forward = model.model.forward
        forward(TOKENS)
    with pytest.raises(MqaError, match="the model was detached"):
        forward(TOKENS)


def test_idle_seconds_reaches_every_cache(client):
    with attach(random_model("deepseek_v4"), client, max_sequences=1, idle_seconds=600):
        assert [cache.idle_seconds for cache in client.list_caches()] == [600] * 7


def test_a_forward_pass_has_the_local_outputs_and_zeros_at_padding(client, model):
    mask = torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1]])
    labels = TOKENS.masked_fill(mask * mask.roll(1, dims=1) == 0, -100)
    run = partial(model, TOKENS, mask, labels=labels, output_hidden_states=True)
    local = run()
    with attach(model, client, format="float16", chunk_tokens=4):
        served = run()
        last, _cache = model.model(TOKENS, mask, return_dict=False)
    assert torch.equal(last, served.hidden_states[-1])
    assert float(served.loss) == pytest.approx(float(local.loss), rel=1e-3)
    for ours, theirs in zip(served.hidden_states, local.hidden_states, strict=True):
        assert_close(ours, theirs * mask[..., None])


def test_a_prompt_may_exceed_the_servers_rows(serve, model):
    local = model(TOKENS).logits
    with (
        serve(max_rows=3) as server,
        Client(server.address, tensors="torch") as client,
        attach(model, client, format="float16"),
    ):
        assert_close(model(TOKENS).logits, local)


def test_a_decode_step_on_a_lane_sends_no_layer_as_a_message(serve, tmp_path, monkeypatch):
    model, messages, send = random_model("gpt_oss"), [], BlockingTransport.send

    def spied(transport, rpc, *step):
        messages.append(rpc)
        return send(transport, rpc, *step)

    monkeypatch.setattr(BlockingTransport, "send", spied)
    with (
        serve(lane_dir=tmp_path) as server,
        Client(server.address, lane=True) as client,
        attach(model, client),
    ):
        model(left_padded(40, 40)["input_ids"], past_key_values=(cache := DynamicCache()))
        counts = []
        for token in TOKENS.split(1, dim=1):
            messages.clear()
            model(token, past_key_values=cache)
            counts.append(len(messages))
    assert counts == [2, 0, 0, 0]  # The first step binds a sliding layer and a full one.


def test_a_step_is_planned_once(client, model, monkeypatch):
    plan = create_autospec(Ledger.plan, side_effect=Ledger.plan)
    monkeypatch.setattr(Ledger, "plan", plan)
    with attach(model, client):
        model(TOKENS)
    assert plan.call_count == 1


def test_blocks_come_back_when_a_batchs_cache_is_dropped(client, model):
    inputs = left_padded(64, 64)
    with attach(model, client, max_tokens=128):
        held = model(**inputs)
        with pytest.raises(OutOfBlocks, match="max_tokens=128"):
            model(**inputs)
        cycle = [held]
        cycle.append(cycle)
        logits, held, cycle = held.logits, None, None
        for _ in range(2):
            assert torch.equal(model(**inputs).logits, logits)


def test_sliding_layers_keep_only_their_window(client):
    model, inputs = random_model("gemma3_text"), left_padded(600)
    local = model(**inputs).logits
    with attach(model, client, format="float16", max_sequences=1, chunk_tokens=64):
        assert sorted(cache.num_blocks for cache in client.list_caches()) == [4, 256]
        assert_close(model(**inputs, past_key_values=(cache := DynamicCache())).logits, local)
        with pytest.raises(InvalidArgument, match="speculative_tokens"):
            cache.crop(-100)
        cache.crop(-32)
        again = model(inputs["input_ids"][:, -32:], past_key_values=cache).logits
    assert_close(again, local[:, -32:])


@pytest.mark.parametrize(("model_type", "kept"), [("llama", 10), ("mistral", 0)])
def test_a_pass_that_fails_in_a_later_chunk_is_taken_back_or_needs_a_reset(
    client, model_type, kept
):
    model, tokens = random_model(model_type), left_padded(300)["input_ids"]
    local, chunks, cache = model(tokens).logits, [], DynamicCache()

    def fail_the_third(*_):
        chunks.append(None)
        if len(chunks) == 3:
            raise RuntimeError("the third chunk")

    with attach(model, client, format="float16", chunk_tokens=128):
        model(tokens[:, :10], past_key_values=cache)
        model.model.norm.register_forward_hook(fail_the_third)
        with pytest.raises(RuntimeError, match="the third chunk"):
            model(tokens[:, 10:], past_key_values=cache)
        if not kept:
            with pytest.raises(MqaError, match=r"call the cache's reset\(\)"):
                model(tokens[:, 10:], past_key_values=cache)
            cache.reset()
        assert cache.get_seq_length() == kept
        assert_close(model(tokens[:, kept:], past_key_values=cache).logits, local[:, kept:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_mask": torch.zeros(2, 1, 4, 4)}, "a custom mask"),
        ({"attention_mask": torch.zeros(2, 4)}, "no real token"),
        (
            {"position_ids": torch.tensor([[0, 1, 0, 1]])},
            r"position_ids\[0, 2\] is 0; it must be 2",
        ),
        ({"is_causal": False}, "always causal"),
        ({"output_attentions": True}, "output_attentions is set"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 8])}, "cu_seq_lens_q is set"),
    ],
    ids=["4-D mask", "only padding", "packing", "bidirectional", "weights", "unknown option"],
)
def test_a_pass_that_cannot_be_honoured_raises(client, model, options, message):
    with attach(model, client), pytest.raises(NotImplementedError, match=message):
        model(TOKENS, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_implementation": "static"}, "the cache is a StaticCache"),
        ({"attention_mask": torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]])}, "Pad on the left"),
    ],
    ids=["static cache", "right padding"],
)
def test_a_generation_that_cannot_be_honoured_raises(client, model, options, message):
    with attach(model, client), pytest.raises(NotImplementedError, match=message):
        model.generate(TOKENS, max_new_tokens=2, **options)


def test_training_raises(client):
    model = random_model("llama", attention_dropout=0.1)
    with attach(model, client):
        with pytest.raises(NotImplementedError, match="no dropout"):
            model.train()(TOKENS)
        with pytest.raises(NotImplementedError, match="no gradients"):
            model.eval().requires_grad_()(TOKENS)


def test_a_cache_works_only_where_it_was_filled(client, model):
    local, served = DynamicCache(), DynamicCache()
    model(TOKENS, past_key_values=local)
    with attach(model, client):
        model(TOKENS, past_key_values=served)
        with pytest.raises(NotImplementedError, match="holds 4 local tokens"):
            model(TOKENS, past_key_values=local)
    with pytest.raises(MqaError, match="only inside its attach"):
        model(TOKENS, past_key_values=served)
    with attach(model, client), pytest.raises(InvalidArgument, match="another call of attach"):
        model(TOKENS, past_key_values=served)


def test_a_pass_that_does_not_continue_its_cache_raises(client, model):
    with attach(model, client):
        model(TOKENS, past_key_values=(cache := DynamicCache()))
        step = partial(model, past_key_values=cache)
        with pytest.raises(InvalidArgument, match="has 1 rows; its cache has 2"):
            step(TOKENS[:1])
        with pytest.raises(InvalidArgument, match=r"shape \[2, 4\]; it must be \[2, 8\]"):
            step(TOKENS, torch.ones(2, 4))
        with pytest.raises(NotImplementedError, match=r"attention_mask\[0, 1\] has changed"):
            step(TOKENS, torch.arange(8).expand(2, -1) != 1)
        assert cache.get_seq_length() == 4


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
    ],
)
def test_a_config_that_cannot_be_honoured_raises(client, model_type, changes, message):
    with pytest.raises(NotImplementedError, match=message):
        attach(random_model(model_type, **changes), client)


def test_another_kind_of_model_raises(client):
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=1, vocab_size=8)
    with pytest.raises(NotImplementedError, match="model_type is 'gpt2'; it must be one of"):
        attach(transformers.GPT2LMHeadModel(config), client)


@pytest.mark.parametrize(
    "option",
    [{"format": "fp8_656"}, {"kernel": "flash"}, {"max_tokens": 0}, {"chunk_tokens": 1.5}],
    ids=str,
)
def test_a_bad_option_is_named(client, model, option):
    ((name, value),) = option.items()
    with pytest.raises(InvalidArgument, match=f"{name} is {value!r}; .*it must be"):
        attach(model, client, **option)


def test_an_async_client_is_refused(server, model):
    with pytest.raises(InvalidArgument, match="it must be a blocking Client"):
        attach(model, AsyncClient(server.address))


def test_a_model_is_attached_once_and_so_is_its_config(client, model):
    twin, independent = type(model)(model.config), type(model)(copy(model.config))
    with attach(model, client), torch.no_grad():
        with pytest.raises(InvalidArgument, match="attached already"):
            attach(model, client)
        with pytest.raises(MqaError, match="shares its config"):
            twin(TOKENS)
        assert independent(TOKENS).logits.isfinite().all()
