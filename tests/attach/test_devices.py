"""Models as they are deployed: in bfloat16, on the server's device, and calling over a lane."""

from copy import deepcopy

import pytest
import torch
from transformers import DynamicCache

from mqa_client import Client
from mqa_client.transformers import attach
from tests.attach.models import left_padded, random_model

PROMPT, STEPS = 28, 4


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def lane_client(serve, device, tmp_path_factory):
    with (
        serve(device, lane_dir=tmp_path_factory.mktemp("lanes")) as server,
        Client(server.address, lane=True) as client,
    ):
        yield client


def decoded_logits(model, tokens, mask):
    """Of a prefill's last token and of each decode step, with the rows swapped as beams are."""
    tokens, mask = tokens.to(model.device), mask.to(model.device)
    cache = DynamicCache(config=model.config)
    logits = [model(tokens[:, :PROMPT], mask[:, :PROMPT], past_key_values=cache).logits[:, -1]]
    for stop in range(PROMPT + 1, PROMPT + STEPS + 1):
        cache.reorder_cache(torch.tensor([1, 0], device=model.device))
        tokens, mask = tokens.flip(0), mask.flip(0)
        output = model(tokens[:, stop - 1 : stop], mask[:, :stop], past_key_values=cache)
        logits.append(output.logits[:, -1])
    return torch.cat(logits).float().cpu()


def whole_logits(model, tokens, mask):
    """The same rows from one pass with no cache."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    inputs = (x.to(model.device) for x in (tokens, mask, positions))
    steps = model(*inputs, use_cache=False).logits[:, PROMPT - 1 :].float().cpu().unbind(1)
    return torch.cat([rows.roll(swaps, dims=0) for swaps, rows in enumerate(steps)])


@pytest.mark.parametrize(
    ("model_type", "changes", "lengths"),
    [
        ("llama", {"head_dim": 64}, (32, 12)),
        ("gpt_oss", {"head_dim": 64}, (32, 12)),
        # With k above the context, no rounding can change a selection.
        ("glm_moe_dsa", {"index_topk": 64, "num_experts_per_tok": 4}, (32, 12)),
        ("deepseek_v4", {"num_experts_per_tok": 4}, (32, 32)),
    ],
    ids=["llama", "gpt_oss", "glm_moe_dsa", "deepseek_v4"],
)
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_a_bfloat16_model_is_as_near_to_float32_attached_as_local(
    lane_client, device, model_type, changes, lengths, grad_mode
):
    exact = random_model(model_type, **changes).bfloat16().float()
    model, inputs = deepcopy(exact).to(device, torch.bfloat16), left_padded(*lengths).values()
    with grad_mode():
        wanted, local = whole_logits(exact, *inputs), whole_logits(model, *inputs)
        with attach(model, lane_client, max_tokens=1024, max_sequences=2):
            served = decoded_logits(model, *inputs)
    errors = [((x - wanted).norm(dim=1) / wanted.norm(dim=1)).max() for x in (served, local)]
    assert errors[0] < 2 * errors[1] < 0.2
