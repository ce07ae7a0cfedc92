"""A small cache of each kind that 0.1.0 had, and a call that reads all of it.

Run as a program, this fills each cache and saves its exported blocks with the call's answer.
"""

import sys
from itertools import product

import numpy as np

from mqa_client import Client

FP8 = ("fp8_e4m3fn", "fp8_e4m3fnuz")
INDEX_KINDS = [
    {"format": format, "layout": layout, "block_size": 64 if format == "mxfp4" else 16}
    for format, layout in product((*FP8, "mxfp4"), ("plain", "shuffled"))
]
KV_KINDS = [
    {"dtype": dtype, "layout": layout, "token_scales": token_scales}
    for dtype, layout, token_scales in product(
        ("bfloat16", "float16", *FP8), ("plain", "shuffled", "shuffled_keys"), (False, True)
    )
    if dtype in FP8 or not token_scales
]
KINDS = {" ".join(map(str, kind.values())): kind for kind in INDEX_KINDS + KV_KINDS}
BLOCK_IDS = [1, 0]


def integers(seed, *shape):
    """Every format holds these exactly."""
    return np.random.RandomState(seed).randint(-3, 4, shape).astype(np.float32)


def create(client, kind):
    if kind in INDEX_KINDS:
        return client.create_index_cache("stored", layers=1, num_blocks=2, **kind)
    shape = {"kv_heads": 2, "head_dim": 32, "block_size": 32}
    return client.create_kv_cache("stored", layers=1, num_blocks=2, **shape, **kind)


def fill(cache, kind):
    tokens = 2 * cache.info.spec.block_size
    shape = (tokens, 128) if kind in INDEX_KINDS else (tokens, 2, 32)
    # Tokens differ in magnitude, so that a scale read from the wrong place shows.
    magnitudes = 2 ** integers(0, tokens, *[1] * (len(shape) - 1)).clip(-1, 1)
    names = ("keys",) if kind in INDEX_KINDS else ("keys", "values")
    vectors = {name: integers(seed, *shape) * magnitudes for seed, name in enumerate(names, 1)}
    cache.write(layer=0, slots=range(tokens), **vectors)


def read(cache, kind):
    batch = {"block_tables": [[0, 1]], "context_lens": [2 * cache.info.spec.block_size]}
    if kind in INDEX_KINDS:
        q, weights = integers(3, 1, 32, 128), integers(4, 1, 32)
        return cache.logits(layer=0, q=q, weights=weights, **batch).logits
    return cache.attend(layer=0, q=integers(3, 1, 8, 32) / 16, **batch).output


def main(address, output):
    saved = {}
    with Client(address) as client:
        for name, kind in KINDS.items():
            cache = create(client, kind)
            fill(cache, kind)
            saved[f"{name} blocks"] = cache.export_blocks(layer=0, block_ids=BLOCK_IDS)
            saved[f"{name} version"] = cache.info.block_format_version
            saved[f"{name} answer"] = read(cache, kind)
            cache.delete()
    np.savez_compressed(output, **saved)


if __name__ == "__main__":
    main(*sys.argv[1:])
