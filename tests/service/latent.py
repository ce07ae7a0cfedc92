"""Caches on a server with their twins in this process, and calls for the latent family's tests."""

import numpy as np
import torch

from mqa_kernels import LatentCache, LatentLayout, LatentScoring, Rows, reference_latent
from tests.support import as_tensor, assert_attention

HEADS, SCALE = 4, 0.1


def normal(*shape):
    """float32 values that bfloat16 holds, so that a GPU's kernels round nothing."""
    return torch.randn(shape).bfloat16().float().numpy()


def stored(cache, layer):
    """What a layer of a cache on the server holds now."""
    spec, ids = cache.info.spec, range(cache.info.num_blocks)
    blocks = torch.from_numpy(np.asarray(cache.export_blocks(layer=layer, block_ids=ids)))
    return LatentCache.from_blocks(LatentLayout(**vars(spec)), blocks)


def all_bytes(*caches):
    return [
        cache.export_blocks(layer=layer, block_ids=range(cache.info.num_blocks)).tobytes()
        for cache in caches
        for layer in range(cache.info.layers)
    ]


def fill(cache):
    slots = range(cache.info.num_blocks * cache.info.spec.block_size)
    for layer in range(cache.info.layers):
        cache.write(layer=layer, keys=normal(len(slots), cache.info.spec.head_dim), slots=slots)
    return cache


def batch_of(*lengths, tables=((3, 1, 0), (5, 2, 4)), size=16):
    """A decode step, whose new tokens are the last of each sequence."""
    slots = [
        table[(n - 1) // size] * size + (n - 1) % size if n else -1
        for table, n in zip(tables, lengths, strict=True)
    ]
    return {"block_tables": tables, "context_lens": lengths, "slots": slots}


def rows_of(batch, count):
    tables, lens = batch["block_tables"], batch["context_lens"]
    if "cu_seqlens_q" in batch:
        return Rows.prefill(tables, lens, batch["cu_seqlens_q"], count)
    return Rows.decode(tables, lens, count)


def assert_right(result, cache, batch, *, layer, q, indices=None, window=None, **call):
    """Judges a result by the reference, over what the cache holds."""
    own, rows = stored(cache, layer), rows_of(batch, len(q))
    slots = [rows.slots(row, own.layout.block_size) for row in range(len(q))]
    if indices is not None:
        slots = [each[row[row >= 0]] for each, row in zip(slots, np.asarray(indices), strict=True)]
    keys = [own.gather(torch.from_numpy(each[-(window or 2**31) :])) for each in slots]
    scales = {n: call[n] for n in ("softmax_scale", "q_descale", "kv_descale") if n in call}
    sinks = as_tensor(call["sinks"]).float() if "sinks" in call else None
    expected = reference_latent(as_tensor(q).float(), keys, LatentScoring(**scales, sinks=sinks))
    assert_attention(as_tensor(result.output).flatten(0, 1), expected.output.flatten(0, 1))
    assert (result.lse is not None) == call.get("return_lse", False)
    if result.lse is not None:
        torch.testing.assert_close(as_tensor(result.lse), expected.lse, rtol=1e-5, atol=1e-4)


def attend_call(layer, rows=2, head_dim=576, **changes):
    tensors = {"q": normal(rows, HEADS, head_dim), "keys": normal(rows, head_dim)}
    return {"layer": layer, **tensors, "softmax_scale": SCALE, **changes}


def index_part(rows=2, k=5):
    tensors = {"index_q": normal(rows, 8, 128), "weights": normal(rows, 8)}
    return {**tensors, "index_keys": normal(rows, 128), "k": k}


def selected(index, batch, *, index_layer, index_q, weights, k, **_):
    """What `select` alone chooses, over what the cache holds."""
    reads = {name: value for name, value in batch.items() if name != "slots"}
    return index.select(layer=index_layer, q=index_q, weights=weights, k=k, **reads).indices


def sparse_caches(client, layers=4, index_layers=2):
    """Their layers lie different distances apart."""
    latent = client.create_latent_cache("latent", layers=layers, num_blocks=6, block_size=16)
    index = client.create_index_cache("index", layers=index_layers, num_blocks=7, block_size=16)
    return fill(latent), fill(index)
