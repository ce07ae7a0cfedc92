"""Valid requests for every RPC, from which the fuzzer starts."""

from functools import partial

import numpy as np

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import DTYPES, encode_tensor

LAYERS, BLOCKS = 2, 4
SPECS = {
    "fp8": {"index": {"head_dim": 32, "block_size": 16}},
    "fnuz": {"index": {"head_dim": 48, "block_size": 16, "format": 2, "layout": 2}},
    "fp4": {"index": {"head_dim": 128, "format": 3, "layout": 2}},
    "bf16": {"kv": {"kv_heads": 2, "head_dim": 32, "block_size": 16}},
    "scaled": {"kv": {"kv_heads": 1, "head_dim": 32, "dtype": 4, "layout": 2, "token_scales": 1}},
    "latent": {"latent": {"block_size": 16}},
    "window": {"latent": {"block_size": 16, "format": 6}},
}
# Each differs from the others, so that a mutation can change one wherever it appears.
ROWS, HEADS, TOKENS = 6, 8, 5
TABLES = [[0, 1, -1], [3, 2, -1]]
BATCHES = [
    {"block_tables": TABLES, "context_lens": [20, 7]},
    {"block_tables": TABLES, "context_lens": [[20, 1, 0], [7, 8, 32]]},
    {"block_tables": TABLES, "context_lens": [20, 7], "cu_seqlens_q": [0, 1, 5]},
]
RANGES = {"row_starts": [0, 3, 17, 5, 0, 9], "row_ends": [20, 4, 19, 5, 1, 2]}
FP8 = DTYPES[pb.DTYPE_FP8_E4M3FN]


def tensors(**arrays):
    return {name: encode_tensor(name, array) for name, array in arrays.items()}


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def seed_requests(caches):
    """By RPC, for caches made from `SPECS`."""
    seeds = {}
    requests = [pb.GetServerInfoRequest(), pb.ListCachesRequest(), pb.OpenLaneRequest()]
    kernels = {"index": _indexer, "kv": _attention, "latent": partial(_latent, index=caches[0])}
    for cache in caches:
        requests += [*_management(cache), *_transfers(cache)]
        requests += kernels[cache.spec.WhichOneof("kind")](cache)
    for request in requests:
        seeds.setdefault(request.DESCRIPTOR.name.removesuffix("Request"), []).append(request)
    return seeds


def _management(cache):
    shapes = [pb.CallShape(heads=HEADS)]
    yield pb.CreateCacheRequest(name="new", spec=cache.spec, layers=1, num_blocks=2, warm=shapes)
    yield pb.WarmCacheRequest(handle=cache.handle, shapes=shapes)
    yield pb.GetCacheRequest(name=cache.handle.name)
    yield pb.DeleteCacheRequest(handle=cache.handle)


def _transfers(cache):
    layer = pb.CacheLayer(handle=cache.handle, layer=1)
    ids, blocks = [2, 0], np.ones((2, cache.block_bytes), np.uint8)
    fence = pb.Fence(id=1 << 40, abandoned=[1 << 41])
    yield pb.WriteRequest(cache=layer, tokens=_tokens(cache), fence=fence)
    yield pb.ImportBlocksRequest(cache=layer, fence=fence, **tensors(block_ids=ids, blocks=blocks))
    yield pb.ExportBlocksRequest(cache=layer, **tensors(block_ids=ids))
    yield pb.CopyBlocksRequest(
        handle=cache.handle, fence=fence, **tensors(source_ids=ids, target_ids=[1, 3])
    )


def _tokens(cache):
    slots, kv = [19, -1, 0, 54, 33], cache.spec.kv
    if cache.spec.HasField("index"):
        return tensors(keys=floats(TOKENS, cache.spec.index.head_dim), slots=slots)
    if cache.spec.HasField("latent"):
        return tensors(keys=floats(TOKENS, _latent_dim(cache)), slots=slots)
    vectors = floats(TOKENS, kv.kv_heads, kv.head_dim)
    return tensors(keys=vectors, values=-vectors, slots=slots)


def _paged_calls(cache, batches):
    resident = {"resident": {"handle": cache.handle, "layer": 1}}
    blocks = tensors(blocks=np.ones((BLOCKS, cache.block_bytes), np.uint8))
    for batch in batches:
        yield {"cache": resident, "batch": tensors(**batch), "append": _tokens(cache)}
    yield {"cache": resident, "batch": tensors(**batches[0]), "execution": {"split_kv": 2}}
    yield {"cache": {"inline": {"spec": cache.spec, **blocks}}, "batch": tensors(**batches[0])}


def _indexer(cache):
    size, weights = cache.spec.index.head_dim, floats(ROWS, HEADS)
    if cache.spec.index.format == pb.INDEX_FORMAT_MXFP4:
        q, keys = np.ones((ROWS, HEADS, size // 2), np.uint8), np.ones((20, size // 2), np.uint8)
        q_scales, key_scales = (np.full((*x.shape[:-1], 4), 127, np.uint8) for x in (q, keys))
    else:
        q, keys = floats(ROWS, HEADS, size).astype(FP8), floats(20, size).astype(FP8)
        q_scales, key_scales = floats(ROWS, HEADS), floats(20)
    ranges = {"block_tables": TABLES, "row_sequences": [0, 0, 0, 1, 1, 1], **RANGES}
    contiguous = {"contiguous": tensors(keys=keys, key_scales=key_scales)}
    calls = [*_paged_calls(cache, [*BATCHES, ranges])]
    for call in [*calls, {"cache": contiguous, "batch": tensors(**RANGES)}]:
        for given in ({"q": floats(ROWS, HEADS, size)}, {"q": q, "q_scales": q_scales}):
            queries = tensors(weights=weights, **given)
            yield pb.LogitsRequest(**call, queries=queries)
            yield pb.SelectRequest(**call, queries=queries, k=4, return_slots=True)


def _attention(cache):
    q = tensors(q=floats(ROWS, HEADS, cache.spec.kv.head_dim))
    per_head = tensors(sinks=floats(HEADS), alibi_slopes=floats(HEADS))
    for call in _paged_calls(cache, BATCHES):
        yield pb.AttendRequest(**call, **q)
        yield pb.AttendRequest(**call, **q, **per_head, window=9, softcap=2, return_lse=True)
    yield pb.AttendRequest(**call, **q, kernel=pb.ATTENTION_KERNEL_PAGED_DECODE)


def _latent_dim(cache):
    return 512 if cache.spec.latent.format == pb.LATENT_FORMAT_FP8_584 else 576


def _latent(cache, index):
    shared = {**tensors(q=floats(ROWS, HEADS, _latent_dim(cache))), "softmax_scale": 0.1}
    choice = tensors(index_q=floats(ROWS, HEADS, 32), weights=floats(ROWS, HEADS))
    for call in _paged_calls(cache, BATCHES):
        yield pb.LatentAttendRequest(**call, **shared)
        if "resident" in call["cache"]:
            yield pb.SelectAttendRequest(
                **call, **shared, **choice, index={"handle": index.handle}, k=4
            )
    if _latent_dim(cache) == 512:
        yield pb.V4AttendRequest(
            cache={"resident": {"handle": cache.handle}},
            batch=tensors(**BATCHES[0]),
            append=tensors(keys=floats(ROWS, 512), slots=[17, 18, 19, 52, 53, 54]),
            **shared,
            **tensors(norm_weight=floats(512), frequencies=floats(32)),
        )
