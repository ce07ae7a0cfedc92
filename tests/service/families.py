"""One small cache of each family, for tests that hold for all of them."""

import numpy as np

SPECS = {
    "index": {"head_dim": 32, "block_size": 16},
    "kv": {"kv_heads": 2, "head_dim": 32, "block_size": 16},
    "latent": {"block_size": 2},
    "compressor": {"ratio": 4, "head_dim": 128},
}


def create(client, kind, name="cache", **changes):
    options = {"layers": 3, "num_blocks": 6} | SPECS[kind] | changes
    return getattr(client, f"create_{kind}_cache")(name, **options)


def filled(cache, seed=0):
    """With random bytes."""
    info, random = cache.info, np.random.default_rng(seed)
    for layer in range(info.layers):
        blocks = random.integers(0, 256, (info.num_blocks, info.block_bytes), np.uint8)
        cache.import_blocks(layer=layer, block_ids=range(info.num_blocks), blocks=blocks)
    return cache


def contents(cache, **options):
    """uint8 `[layers, num_blocks, block_bytes]`"""
    ids, layers = range(cache.info.num_blocks), range(cache.info.layers)
    return np.array([cache.export_blocks(layer=n, block_ids=ids, **options) for n in layers])
