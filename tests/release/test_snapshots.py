"""Snapshots of format version 1 load, and mean what they did. Never edit `snapshot-1`.

Its attention and index caches hold blocks 3 and 1. Each has two tokens, in whose every element
stands 1 and 2, or 4 and 8, times the layer's number plus 1.
"""

from pathlib import Path

import numpy as np
import pytest

from mqa_client.snapshots import snapshot_info

SAMPLES = Path(__file__).with_name("snapshot-1")
BATCH = {"block_tables": [[3], [1]], "context_lens": [2, 2]}


def loaded(client, kind):
    info = snapshot_info(path := SAMPLES / f"{kind}.safetensors")
    assert (info.name, info.spec.kind, info.metadata) == (kind, kind, {"model": "sample"})
    cache = client.create_cache_like(info)
    assert cache.load(path) == info
    return cache


def test_an_index_snapshot_gives_its_logits(client):
    cache, q = loaded(client, "index"), np.eye(1, 32)[None].repeat(2, 0)
    for layer in (0, 1):
        logits = cache.logits(layer=layer, q=q, weights=np.ones((2, 1)), **BATCH).logits
        np.testing.assert_array_equal(logits / (layer + 1), [[1, 2], [4, 8]])


@pytest.mark.parametrize("kind", ["kv", "latent"])
def test_an_attention_snapshot_gives_the_mean_of_its_values(client, kind):
    cache = loaded(client, kind)
    for layer in (0, 1):
        q = np.zeros((2, 1, cache.info.spec.head_dim))
        output = cache.attend(layer=layer, q=q, softmax_scale=1, **BATCH).output
        np.testing.assert_array_equal(output / (layer + 1), q + np.array([1.5, 6])[:, None, None])


def test_a_compressor_snapshot_gives_its_rings(client):
    rings = loaded(client, "compressor").export_blocks(layer=0, block_ids=[2])
    np.testing.assert_array_equal(np.asarray(rings).view(np.float32), [np.arange(4096)])
