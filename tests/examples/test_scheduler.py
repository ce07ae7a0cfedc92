"""The scheduler example, against its model with plain attention over each whole request."""

import re

import numpy as np
import pytest

from examples.scheduler.__main__ import kv_cache, main
from examples.scheduler.model import Model
from examples.scheduler.replica import Replica
from examples.scheduler.scheduler import Scheduler
from mqa_client import Client, Unavailable

MODEL = Model(layers=2)
SYSTEM_PROMPT, BLOCKS = list(range(32)), 6


def local_logits(tokens):
    x, positions = MODEL.embeddings[tokens], np.arange(len(tokens))
    for layer in range(MODEL.layers):
        q, keys, values = (
            part.repeat(MODEL.heads // part.shape[1], 1).swapaxes(0, 1)
            for part in MODEL.before_attention(layer, x, positions).values()
        )
        scores = q @ keys.swapaxes(1, 2) * MODEL.head_dim**-0.5
        weights = np.exp(scores) * (positions <= positions[:, None])
        attended = weights / weights.sum(-1, keepdims=True) @ values
        x = MODEL.after_attention(layer, x, attended.swapaxes(0, 1))
    return MODEL.logits(x)


def assert_greedy(request, prompt, new_tokens):
    assert request.tokens[: len(prompt)] == prompt
    generated = request.tokens[len(prompt) :]
    assert len(generated) == new_tokens
    logits = local_logits(request.tokens[:-1])[-new_tokens:]
    # The cache rounds to float16, which may swap two tokens that nearly tie. Logits are about ±1.
    assert (logits.max(-1) - logits[range(new_tokens), generated]).max() < 0.01


@pytest.fixture
def caches(serve):
    with (
        serve() as server,
        Client(server.address) as client,
        kv_cache(client, MODEL, BLOCKS) as first,
        kv_cache(client, MODEL, BLOCKS) as second,
    ):
        yield first, second


def scheduler_of(caches):
    return Scheduler([Replica(x.info.name, MODEL, x, token_budget=24) for x in caches])


def submit_six(scheduler):
    """Any two that decode together outgrow a cache."""
    requests = [(SYSTEM_PROMPT + [100 + n] * (9 + n), 24 + n) for n in range(6)]
    return {scheduler.submit(*request): request for request in requests}


def test_requests_get_the_local_tokens_through_preemption_and_reuse(caches):
    requests = submit_six(scheduler := scheduler_of(caches))
    assert len(list(scheduler.run())) == len(requests)
    for request in requests:
        assert_greedy(request, *requests[request])
    for replica in scheduler.replicas:
        assert replica.counts["preempted"] > 0
        assert replica.counts["reused"] >= len(SYSTEM_PROMPT)
        assert replica.sequences.free_blocks == BLOCKS


def test_what_cannot_be_served_is_an_error(caches):
    scheduler = scheduler_of(caches)
    with pytest.raises(ValueError, match=r"90 prompt tokens and 7 new ones; .* at most 96"):
        scheduler.submit([1] * 90, 7)
    submit_six(scheduler)
    for cache in caches:
        cache.delete()
    with pytest.raises(Unavailable, match="every server is lost, with 6 requests left"):
        list(scheduler.run())


def test_the_command_kills_a_server_and_its_requests_go_on_unchanged(monkeypatch, capsys, caplog):
    submitted, submit = {}, Scheduler.submit

    def recording(scheduler, *request):
        submitted[submit(scheduler, *request)] = request

    monkeypatch.setattr(Scheduler, "submit", recording)
    main(["--device=cpu", "--requests=6", "--new-tokens=16", f"--layers={MODEL.layers}"])
    for request in submitted:
        assert_greedy(request, *submitted[request])
    output, tokens = capsys.readouterr().out, sum(count for _, count in submitted.values())
    killed = re.search(r"Killing (\S+)", output)[1]
    assert re.search(rf"Lost {killed} .* Moving [1-9]", caplog.text)
    assert re.search(rf"6 requests, {tokens} new tokens in .* \d+ tokens a second", output)
