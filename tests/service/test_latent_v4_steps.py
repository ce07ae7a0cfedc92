"""V4's layers from step to step, with and without graphs."""

import pytest

from mqa_client import Client, InvalidArgument
from tests.service.support import metric
from tests.service.v4 import Model, batch_of, spans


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


def test_each_epsilon_has_its_own_bound_call(client, messages):
    model = Model(client)
    model.layers[3].eps = 2.0
    model.layers = model.layers[1::2]
    model.run(spans(0, 0, 5), is_judged=False)
    for position in (5, 6, 7):
        model.run(spans(position, position))
    assert messages["V4Attend"] == 2 + 2


def test_a_bound_call_does_not_move_to_a_step_of_ranges(client):
    layer = (model := Model(client)).layers[0]
    with model.window.step(**(batch := batch_of(spans(0, 0)))) as step:
        step.v4_attend(**layer.call(spans(0, 0)))
    ranges = {
        "context_lens": None,
        "row_sequences": [0, 1],
        "row_starts": [0, 0],
        "row_ends": [1, 1],
    }
    with pytest.raises(InvalidArgument, match="this call needs context_lens"):
        model.window.step(**batch | ranges).v4_attend(**layer.call(spans(0, 0)))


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
