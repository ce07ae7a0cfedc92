"""What differs from layer to layer is data, so that all layers share one graph."""

import pytest
import torch

import mqa_kernels as mqa
from mqa_client import Client
from tests.service.support import index_call, keys_with_logits, metric
from tests.support import FN, assert_attention


def test_layers_with_their_own_scales_share_one_job_and_graph(server, client):
    layers, device = 80, server.device.torch_device
    layout = mqa.KVLayout(kv_heads=1, head_dim=64, block_size=16, dtype=FN)
    cache = client.create_kv_cache(
        "kv",
        layers=layers,
        num_blocks=1,
        kv_heads=1,
        head_dim=64,
        block_size=16,
        dtype="fp8_e4m3fn",
    )
    batch, replays = {"block_tables": [[0]], "context_lens": [3]}, []
    with cache.step(**batch, slots=range(3)) as step:
        for layer in range(layers):
            descales = {"k_descale": 0.01 * (layer + 1), "v_descale": 1 / (layer + 1)}
            scoring = descales | {"softmax_scale": 0.1 + layer / 400, "softcap": 1.0 + layer}
            q, (keys, values) = torch.randn(1, 8, 64), torch.randn(2, 3, 1, 64)
            output = step.attend(layer=layer, q=q, keys=keys, values=values, **scoring).output
            own = mqa.KVCache.zeros(layout, 1)
            mqa.write_kv(own, keys, values, range(3), **descales)
            rows = mqa.Rows.decode(**batch)
            expected = mqa.reference_attention(q, own, rows, mqa.Scoring(**scoring))
            assert_attention(output, expected.output)
            replays.append(metric(server, "mqa_graph_replays_total") if layer in (0, 79) else None)
    assert replays[-1] - replays[0] == (layers - 1 if device.type == "cuda" else 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("block_size", "num_blocks"), [(16, 1001), (1, 1001), (7, 3)])
def test_a_pool_of_any_size_gets_graphs(serve, block_size, num_blocks):
    with serve("cuda") as server, Client(server.address) as client:
        cache = client.create_index_cache(
            "index", layers=4, num_blocks=num_blocks, block_size=block_size
        )
        slot, call = (num_blocks - 1) * block_size, index_call(lens=[1])
        for layer in range(4):
            cache.write(layer=layer, keys=keys_with_logits(layer + 1), slots=[slot])
        for layer in range(4):
            result = cache.logits(**call | {"layer": layer, "block_tables": [[num_blocks - 1]]})
            assert result.logits.tolist() == [[layer + 1]]
        assert metric(server, "mqa_graph_replays_total") == 3
