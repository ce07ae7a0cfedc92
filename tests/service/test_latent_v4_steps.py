"""V4's layers from step to step, with and without graphs."""

import pytest

from mqa_client import Client
from tests.service.support import metric
from tests.service.v4 import Model, spans


@pytest.fixture(scope="module")
def server(graph_server):
    return graph_server


def test_a_model_prefills_and_decodes(server, client, messages):
    model = Model(client)
    model.run((range(125), range(5)), is_judged=False)
    replays = metric(server, "mqa_graph_replays_total")
    messages.clear()
    with Client(server.address, lane=True) as linked:
        window = linked.latent_cache("window")
        for step in range(4):
            model.run(spans(125 + step, 5 + step), window)
    # One for each ratio, and one more when ratio 128 gets its first entry.
    assert messages["V4Attend"] == 4
    if metric(server, "mqa_graph_replay_enabled"):
        assert metric(server, "mqa_graph_replays_total") - replays == 4 * 4 - 4


def test_chunks_that_would_spoil_the_state_if_repeated_get_no_graph(client):
    model = Model(client, hadamard=True)
    for first in (0, 3, 6, 9):
        model.run(spans(first, first, 3))


def test_rejected_draft_tokens_leave_no_trace(client):
    model = Model(client, speculative_tokens=2)
    model.run((range(126), range(14)), is_judged=False)
    for lengths in ((126, 14), (127, 17), (130, 18)):
        for layer in model.layers:
            layer.redraw(spans(*lengths, 3))
        model.run(spans(*lengths, 3))
