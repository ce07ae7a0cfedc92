"""Valid requests for every RPC, from which the fuzzer starts."""

import numpy as np
import torch

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import DTYPES, encode_tensor
from mqa_kernels.quantized.parts import parts_for
from mqa_server.transport.decode import decode_spec

LAYERS, BLOCKS = 2, 4
SPECS = {
    "fp8": {"index": {"head_dim": 32, "block_size": 16}},
    "fnuz": {"index": {"head_dim": 48, "block_size": 16, "format": 2, "layout": 2}},
    "fp4": {"index": {"head_dim": 128, "format": 3, "layout": 2}},
    "bf16": {"kv": {"kv_heads": 2, "head_dim": 32, "block_size": 16}},
    "scaled": {"kv": {"kv_heads": 1, "head_dim": 32, "dtype": 4, "layout": 2, "token_scales": 1}},
    "latent": {"latent": {"block_size": 16}},
    "descaled": {"latent": {"block_size": 16, "format": 2}},
    "window": {"latent": {"block_size": 16, "format": 6}},
    "entries": {"latent": {"block_size": 4, "format": 5}},
    "entry index": {"index": {"head_dim": 128, "block_size": 4}},
    "state": {"compressor": {"ratio": 4, "head_dim": 512, "speculative_tokens": 3}},
    "index state": {"compressor": {"ratio": 4, "head_dim": 128, "speculative_tokens": 3}},
}
DESCALES = {"descaled": {"kv_descale": [2, 0.5]}}
ONLY_FOR_V4 = ("entries", "entry index", "state", "index state")
# Each differs from the others, so that a mutation can change one wherever it appears.
ROWS, HEADS, TOKENS = 6, 8, 5
TABLES = [[0, 1, -1], [3, 2, -1]]
BATCHES = [
    {"block_tables": TABLES, "context_lens": [20, 7]},
    {"block_tables": TABLES, "context_lens": [[20, 1, 0], [7, 8, 32]]},
    {"block_tables": TABLES, "context_lens": [20, 7], "cu_seqlens_q": [0, 1, 5]},
]
RANGES = {"row_starts": [0, 3, 17, 5, 0, 9], "row_ends": [20, 4, 19, 5, 1, 2]}
INDICES = [[17, -1, 0], [-1, 0, 0], [-1, -1, -1], [4, 0, 2], [1, 3, -1], [-1, -1, -1]]
"""Within the rows of every batch."""
FP8 = DTYPES[pb.DTYPE_FP8_E4M3FN]


def tensors(**arrays):
    return {name: encode_tensor(name, array) for name, array in arrays.items()}


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def seed_requests(caches):
    """By RPC, for caches made from `SPECS`."""
    seeds = {}
    requests = [pb.GetServerInfoRequest(), pb.ListCachesRequest(), pb.OpenLaneRequest()]
    kernels = {"index": _indexer, "kv": _attention, "latent": _latent}
    named = {cache.handle.name: cache for cache in caches}
    for name, cache in named.items():
        requests += [*_management(cache), *_transfers(cache)]
        if name not in ONLY_FOR_V4:
            requests += kernels[cache.spec.WhichOneof("kind")](cache)
        if name in ("latent", "descaled"):
            requests += _select_attend(cache, named["fp8"])
    requests += _v4(named)
    for request in requests:
        seeds.setdefault(request.DESCRIPTOR.name.removesuffix("Request"), []).append(request)
    return seeds


def _management(cache):
    shapes = [] if cache.spec.HasField("compressor") else [pb.CallShape(heads=HEADS)]
    yield pb.CreateCacheRequest(name="new", spec=cache.spec, layers=1, num_blocks=2, warm=shapes)
    yield pb.CreateCacheRequest(
        name="new", spec=cache.spec, layers=2, num_blocks=1, exist_ok=True, idle_seconds=1e6,
        descales=cache.descales,
    )  # fmt: skip
    yield pb.WarmCacheRequest(handle=cache.handle, shapes=shapes)
    yield pb.GetCacheRequest(name=cache.handle.name)
    yield pb.GetCacheRequest(name=cache.handle.name, epoch=cache.handle.epoch)
    yield pb.DeleteCacheRequest(handle=cache.handle)


def _transfers(cache):
    layer = pb.CacheLayer(handle=cache.handle, layer=1)
    ids, blocks = [2, 0], np.ones((2, cache.block_bytes), np.uint8)
    fence = pb.Fence(id=1 << 40, abandoned=[1 << 41])
    if not cache.spec.HasField("compressor"):
        yield pb.WriteRequest(cache=layer, tokens=_tokens(cache), fence=fence)
    if quantised := _quantised_tokens(cache):
        yield pb.WriteRequest(cache=layer, tokens=quantised)
    moved = tensors(block_ids=ids, blocks=blocks)
    descales = {field.name: values[1:] for field, values in cache.descales.ListFields()}
    yield pb.ImportBlocksRequest(cache=layer, fence=fence, **moved)
    yield pb.ImportBlocksRequest(cache=layer, spec=cache.spec, descales=descales, **moved)
    if cache.spec.HasField("compressor"):
        yield pb.ImportBlocksRequest(cache=layer, positions=[3, 9] * len(ids), **moved)
    yield pb.ExportBlocksRequest(cache=layer, **tensors(block_ids=ids))
    yield pb.CopyBlocksRequest(
        handle=cache.handle, fence=fence, **tensors(source_ids=ids, target_ids=[1, 3])
    )


def _tokens(cache):
    slots, kv = [19, -1, 0, 54, 33], cache.spec.kv
    if cache.handle.name in ONLY_FOR_V4:  # Their blocks are smaller.
        slots = [5, -1, 0, 14, 9]
    if cache.spec.HasField("index"):
        return tensors(keys=floats(TOKENS, cache.spec.index.head_dim), slots=slots)
    if cache.spec.HasField("latent"):
        return tensors(keys=floats(TOKENS, _latent_dim(cache)), slots=slots)
    vectors = floats(TOKENS, kv.kv_heads, kv.head_dim)
    return tensors(keys=vectors, values=-vectors, slots=slots)


def _quantised_tokens(cache):
    parts = parts_for(decode_spec(cache.spec).block_layout).items()
    ones = {name: torch.ones(TOKENS, *part.shape).to(part.dtype) for name, part in parts}
    return ones and _tokens(cache) | tensors(**ones)


def _paged_calls(cache, batches):
    resident = {"resident": {"handle": cache.handle, "layer": 1}}
    blocks = tensors(blocks=np.ones((BLOCKS, cache.block_bytes), np.uint8))
    for batch in batches:
        yield {"cache": resident, "batch": tensors(**batch), "append": _tokens(cache)}
    if quantised := _quantised_tokens(cache):
        yield {"cache": resident, "batch": tensors(**batches[0]), "append": quantised}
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
    return 512 if cache.spec.latent.format >= pb.LATENT_FORMAT_BFLOAT16_512 else 576


def _latent_queries(cache):
    """Plain ones, and ones with every option."""
    q, scale = floats(ROWS, HEADS, _latent_dim(cache)), {"softmax_scale": 0.1}
    options = {"q_descale": 2, "return_lse": True}
    if cache.spec.latent.format == pb.LATENT_FORMAT_FP8_E4M3FN:
        options["kv_descale"] = 0.5
    return tensors(q=q) | scale, tensors(q=q.astype(FP8), sinks=floats(HEADS)) | scale | options


def _latent(cache):
    plain, rich = _latent_queries(cache)
    for call in _paged_calls(cache, BATCHES):
        yield pb.LatentAttendRequest(**call, **plain)
        yield pb.LatentAttendRequest(**call, **rich, window=9)
        yield pb.LatentAttendRequest(**call, **plain, **tensors(indices=np.int32(INDICES)))
        yield pb.LatentAttendRequest(**call, **rich, **tensors(indices=INDICES))


def _select_attend(cache, index):
    (plain, rich), q = _latent_queries(cache), floats(ROWS, HEADS, index.spec.index.head_dim)
    choice = {"index": {"handle": index.handle}, "k": 4, **tensors(weights=floats(ROWS, HEADS))}
    quantised = tensors(index_q=q.astype(FP8), index_q_scales=floats(ROWS, HEADS))
    for call in _paged_calls(cache, BATCHES):
        if "resident" in call["cache"]:
            yield pb.SelectAttendRequest(**call, **plain, **choice, **tensors(index_q=q))
            if "append" in call:
                call["append"] = call["append"] | {"index_keys": _tokens(index)["keys"]}
            yield pb.SelectAttendRequest(**call, **rich, **choice, **quantised, return_indices=True)


def _v4(caches):
    """Each kind of layer, for decode and prefill."""

    def layers(**names):
        return {field: {"handle": caches[name].handle} for field, name in names.items()}

    def projections(prefix, width):
        kv = floats(ROWS, width)
        return tensors(**{f"{prefix}_kv": kv, f"{prefix}_gates": -kv})

    window = tensors(q=floats(ROWS, HEADS, 512), norm_weight=floats(512), frequencies=floats(32))
    window |= {"cache": {"resident": layers(own="window")["own"]}, "softmax_scale": 0.1}
    entries = layers(entries="entries", entry_state="state")
    entries |= tensors(entry_norm_weight=floats(512), sinks=floats(HEADS)) | {"window": 9}
    indexer = layers(index="entry index", index_state="index state") | {"k": 3}
    indexer |= tensors(index_norm_weight=floats(128), index_q=floats(ROWS, HEADS, 128))
    indexer |= tensors(weights=floats(ROWS, HEADS)) | {"return_indices": True}
    listed = tensors(indices=[[3, -1], [-1, -1], [-1, 0], [0, -1], [-1, 0], [-1, -1]])
    compressed = projections("entry", 1024)
    both = compressed | projections("index", 256)
    kinds = [({}, {}), (entries, compressed), (entries | listed, compressed)]
    kinds += [(entries | indexer, both), (entries | indexer | {"hadamard": True}, both)]
    for batch, slots in [
        (BATCHES[0], [17, 18, 19, 52, 53, 54]),
        (BATCHES[2], [19, 51, 52, 53, 54, -1]),
    ]:
        step = tensors(**batch, entry_tables=[[2, 0], [1, -1]], state_ids=[3, 1])
        tokens = tensors(keys=floats(ROWS, 512), slots=slots)
        for fields, appended in kinds:
            yield pb.V4AttendRequest(**window, **fields, batch=step, append=tokens | appended)
