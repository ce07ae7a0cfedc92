"""A V4 call runs only if its compressors' state holds the positions that it pools."""

import numpy as np
import pytest

from mqa_client import Client, Compressor, InvalidArgument
from tests.service import v4
from tests.service.v4 import Model, batch_of, spans


@pytest.fixture(scope="module")
def server(graph_server):
    return graph_server


def test_a_step_that_does_not_continue_the_last_is_refused(server, client):
    """The refused decode calls are bound, and have graphs if the server has any."""
    model = Model(client)
    layer, heavy = model.layers[1:3]
    with Client(server.address, lane=True) as linked:
        window = linked.latent_cache("window")

        def run(layer, given, **changes):
            with window.step(**batch_of(given) | changes) as step:
                return step.v4_attend(**layer.call(given))

        for given in (spans(0, 0, 5), spans(5, 5, 9), *(spans(p, p) for p in range(14, 19))):
            run(layer, given)
        before = model.contents()
        for own, given, changes, message in [
            (layer, spans(19, 20), {}, r"state_ids\[1\] is 0, .* 11 to 18 .* 20 need 16 to 19"),
            (layer, spans(15, 19), {}, "in layer 1 of entry_state; .* 15 need 8 to 14"),
            (
                layer,
                spans(19, 19),
                {"state_ids": [2, 1]},
                "is 1, and that block holds no positions",
            ),
            (layer, spans(5, 5, 9), {}, "from position 5 need 0 to 4"),
            (model.layers[3], spans(19, 19), {}, "holds no positions in layer 0 of entry_state"),
            (heavy, spans(19, 19), {}, "from position 19 need 0 to 18"),
        ]:
            with pytest.raises(InvalidArgument, match=message):
                run(own, given, **changes)
        assert model.contents() == before
        layer.assert_right(run(layer, spans(19, 19)), spans(19, 19))


def test_a_fork_needs_a_copy_of_both_states(client, monkeypatch):
    layer = (model := Model(client)).layers[1]
    model.window.v4_attend(**layer.call(spans(0, 0, 6)), **batch_of(spans(0, 0, 6)))
    monkeypatch.setattr(v4, "STATE_IDS", [1, 0])
    call = layer.call(given := spans(6, 6, 9)) | batch_of(given)
    layer.compressor.state.copy_blocks(source_ids=[2], target_ids=[1])
    for wrong_layer in (None, 1):
        if wrong_layer:
            layer.indexer.state.copy_blocks(source_ids=[2], target_ids=[1], layer=wrong_layer)
        with pytest.raises(InvalidArgument, match="no positions in layer 0 of index_state"):
            model.window.v4_attend(**call)
    layer.indexer.state.copy_blocks(source_ids=[2], target_ids=[1], layer=0)
    layer.assert_right(model.window.v4_attend(**call), given)


@pytest.mark.parametrize(("ratio", "speculative"), [(4, 0), (4, 3), (128, 2)])
def test_the_check_agrees_with_what_the_rings_hold(serve, ratio, speculative):
    """A token's projection is its position plus 1, so the rings can be read."""
    random, width, verdicts = np.random.default_rng(0), 512 * (2 if ratio == 4 else 1), set()
    with serve() as server, Client(server.address) as client:
        sizes = {"layers": 1, "num_blocks": 1}
        window, entries = (
            client.create_latent_cache(name, **sizes, block_size=1024, format="bfloat16_512")
            for name in ("window", "entries")
        )
        state = client.create_compressor_cache(
            "state", **sizes, ratio=ratio, speculative_tokens=speculative
        )
        caches = {"cache": entries, "state": state, "layer": 0, "norm_weight": np.ones(512)}
        end = longest = 0
        for _ in range(60):
            start = max(0, end + random.choice([0, 0, 1, -1, -2, -3, -4, -5, -12, -(end % ratio)]))
            new = np.arange(start, start + random.choice([1, 1, 2, 4, 8, 11, 12, 13, 30]))
            ring = np.asarray(state.export_blocks(layer=0, block_ids=[0])).view(np.float32)
            ring = ring.reshape(2, -1, width)[0, :, 0]
            pooled = np.arange(max(0, start - start % ratio - 4 * (ratio == 4)), start)
            is_held = (ring[pooled % len(ring)] == pooled + 1).all()
            kv, ones = np.float32(new + 1)[:, None].repeat(width, 1), np.ones((len(new), 512))
            try:
                window.v4_attend(
                    layer=0, q=ones[:, None], keys=ones, norm_weight=ones[0], window=1,
                    frequencies=np.ones(32), compressor=Compressor(**caches, kv=kv, gates=kv),
                    block_tables=[[0]], context_lens=new[-1:] + 1, slots=new,
                    entry_tables=[[0]], state_ids=[0],
                )  # fmt: skip
            except InvalidArgument:
                assert not longest - speculative <= start <= end
                verdicts.add("refused")
            else:
                assert is_held
                end, longest = new[-1] + 1, max(longest, new[-1] + 1)
                verdicts.add("cut" if start < longest - len(new) else "ran")
    assert verdicts == {"refused", "cut", "ran"}
