"""Warming compiles all that a shape needs, and changes nothing."""

import re

import numpy as np
import pytest
import torch

import mqa_kernels
from mqa_client import CallShape, InvalidArgument, StaleHandle
from mqa_client.wire import service_pb2 as pb
from mqa_server.caches.registry import Handle
from mqa_server.operations.attention import KVSpec
from mqa_server.operations.indexer import IndexSpec
from mqa_server.operations.warmup import check_shapes, warmup_calls
from mqa_server.transport.decode import decode_shapes
from tests.service.support import metric

# No other test has this many heads, so none can have compiled these kernels already.
HEADS = 22
POOL = {"layers": 2, "num_blocks": 17}
KV_POOL = POOL | {"kv_heads": 2, "head_dim": 64}
BATCHES = [
    # Each sequence's rows, the table's width and the split.
    ([1], 1, None),
    ([1] * 3, 15, 1),
    ([1] * 16, 16, 16),
    ([1] * 17, 3, 2),
    ([2] * 2, 17, None),
    ([4], 2, 3),
    ([33, 0, 1], 4, None),
    ([16, 48], 16, 2),
]

FP8 = IndexSpec()
FP4 = IndexSpec(format="mxfp4")
KV = KVSpec(kv_heads=2, head_dim=64)


def compiles(server):
    return metric(server, "mqa_kernel_compiles_total")


def batches():
    """The number of rows and the arguments of decode and prefill calls that append."""
    for number, (rows, width, split_kv) in enumerate(BATCHES):
        call = {
            "layer": number % 2,
            "block_tables": [range(width)] * len(rows),
            "context_lens": [64 * width - number] * len(rows),
            "slots": range(sum(rows)),
            "split_kv": split_kv,
        }
        if len(set(rows)) > 1:
            call["cu_seqlens_q"] = np.cumsum([0, *rows])
        yield sum(rows), call


def randn(dtype, *shape):
    return torch.randn(shape).to(dtype)


def index_queries(q_dtype, rows):
    if q_dtype == "uint8":
        codes = torch.randint(256, (rows, HEADS, 64), dtype=torch.uint8)
        return {"q": codes, "q_scales": torch.full((rows, HEADS, 4), 127, dtype=torch.uint8)}
    dtype = torch.bfloat16 if q_dtype == "bfloat16" else torch.float8_e4m3fn
    return {"q": randn(dtype, rows, HEADS, 128)}


@pytest.mark.parametrize(
    ("format", "q_dtype"),
    [("fp8_e4m3fn", "bfloat16"), ("fp8_e4m3fn", "fp8_e4m3fn"), ("mxfp4", "uint8")],
)
def test_no_indexer_call_compiles_after_creation(server, client, format, q_dtype):
    cold, shape = compiles(server), CallShape(heads=HEADS, q_dtype=q_dtype)
    cache = client.create_index_cache("index", **POOL, format=format, warm=[shape])
    warm = compiles(server)
    assert warm > cold or server.device.arch == "cpu"

    for rows, call in batches():
        call |= index_queries(q_dtype, rows)
        call |= {"weights": torch.rand(rows, HEADS), "keys": randn(torch.bfloat16, rows, 128)}
        cache.logits(**call)
        cache.select(**call, k=rows, return_slots=rows > 3, return_scores=rows < 17)
    # A row this long is selected in two rounds.
    call = {"layer": 0, "block_tables": [[0] * 1024], "context_lens": [65536]}
    cache.select(**call, **index_queries(q_dtype, 1), weights=torch.rand(1, HEADS), k=2048)
    assert compiles(server) == warm


@pytest.mark.parametrize("options", [False, True], ids=["defaults", "every option"])
def test_no_attention_call_compiles_after_warming(server, client, options):
    shape, dtype, scoring = CallShape(heads=HEADS), torch.bfloat16, {}
    if options:
        flags = dict.fromkeys(["sinks", "softcap", "alibi"], True)
        shape = CallShape(heads=HEADS, q_dtype="float16", tokens_dtype="float16", **flags)
        dtype = torch.float16
        scoring = {"sinks": torch.rand(HEADS), "alibi_slopes": torch.rand(HEADS), "softcap": 30.0}
    cache = client.create_kv_cache("kv", **KV_POOL)
    cold = compiles(server)
    cache.warm([shape])
    warm = compiles(server)
    assert warm > cold or server.device.arch == "cpu"

    for rows, call in batches():
        keys, values = randn(dtype, 2, rows, 2, 64)
        call |= {"q": randn(dtype, rows, HEADS, 64), "keys": keys, "values": values, **scoring}
        for kernel in ["unified"] if "cu_seqlens_q" in call else ["unified", "paged_decode"]:
            cache.attend(**call, kernel=kernel)
            cache.attend(**call, kernel=kernel, window=rows, softmax_scale=1.0, return_lse=True)
    assert compiles(server) == warm


@pytest.mark.parametrize("kind", ["index", "kv"])
def test_warming_leaves_every_byte_alone(client, kind):
    if kind == "index":
        cache = client.create_index_cache(kind, **POOL)
    else:
        cache = client.create_kv_cache(kind, **KV_POOL)
    where = {"layer": 0, "block_ids": range(POOL["num_blocks"])}
    blocks = np.random.default_rng(0).integers(1, 256, cache.export_blocks(**where).shape, np.uint8)
    cache.import_blocks(**where, blocks=blocks)
    cache.warm([CallShape(heads=HEADS)])
    np.testing.assert_array_equal(cache.export_blocks(**where), blocks)


def test_a_bad_shape_creates_no_cache(client):
    with pytest.raises(InvalidArgument, match=r"warm\[1\]: heads is 3"):
        client.create_kv_cache("kv", **KV_POOL, warm=[CallShape(heads=2), CallShape(heads=3)])
    assert client.list_caches() == []


def test_a_deleted_cache_cannot_be_warmed(client):
    cache = client.create_index_cache("index", **POOL)
    cache.delete()
    with pytest.raises(StaleHandle):
        cache.warm([CallShape(heads=HEADS)])


@pytest.mark.parametrize(
    ("spec", "fields", "message"),
    [
        (FP8, {"heads": 0}, "heads is 0"),
        (FP8, {"heads": 129}, "heads is 129"),
        (FP8, {"q_dtype": pb.DTYPE_UINT8}, "q_dtype is 'uint8'"),
        (FP4, {"q_dtype": pb.DTYPE_FP8_E4M3FN}, "q_dtype is 'fp8_e4m3fn'"),
        (FP8, {"q_dtype": 99}, "q_dtype is 99"),
        (FP8, {"weights_dtype": pb.DTYPE_INT32}, "weights_dtype is 'int32'"),
        (FP8, {"q_scales": True}, "q_scales is set; it is for quantised queries"),
        (FP8, {"sinks": True}, "sinks is set; it is for a KV cache"),
        (FP8, {"softcap": True}, "softcap is set; it is for a KV cache"),
        (FP8, {"alibi": True}, "alibi is set; it is for a KV cache"),
        (KV, {"heads": 130}, "heads is 130; it must be a multiple of 2 from 2 to 128"),
        (KV, {"q_dtype": pb.DTYPE_UINT8}, "q_dtype is 'uint8'"),
        (KV, {"tokens_dtype": pb.DTYPE_FP8_E4M3FN}, "tokens_dtype is 'fp8_e4m3fn'"),
        (KV, {"weights_dtype": pb.DTYPE_FLOAT16}, "weights_dtype is set; it is for an index cache"),
        (KV, {"q_scales": True}, "q_scales is set; it is for an index cache"),
    ],
)
def test_a_shape_that_no_call_could_have_is_refused(spec, fields, message):
    with pytest.raises(mqa_kernels.InvalidArgument, match=re.escape(f"warm[0]: {message}")):
        check_shapes(spec, decode_shapes([pb.CallShape(**{"heads": 8} | fields)]))


def test_sixteen_shapes_are_the_most():
    check_shapes(KV, decode_shapes([pb.CallShape(heads=8)]) * 16)
    with pytest.raises(mqa_kernels.InvalidArgument, match="shapes to warm is 17"):
        check_shapes(KV, decode_shapes([pb.CallShape(heads=8)]) * 17)


@pytest.mark.parametrize("spec", [FP8, KV], ids=["index", "kv"])
def test_without_shapes_only_the_default_write_is_warmed(spec):
    (call,) = warmup_calls(Handle("a", 1), spec, [])
    assert (type(call.operation).__name__, call.meta("keys").dtype) == ("Write", torch.bfloat16)


def test_the_calls_have_the_shapes_types_and_share_their_write():
    scaled = pb.CallShape(
        heads=8, q_dtype=pb.DTYPE_FP8_E4M3FN, q_scales=True, weights_dtype=pb.DTYPE_FLOAT16
    )
    calls = [*warmup_calls(Handle("a", 1), FP8, decode_shapes([pb.CallShape(heads=4), scaled]))]
    names = tuple(type(call.operation).__name__ for call in calls)
    assert names == ("Write", "Logits", "Select", "Logits", "Select")
    dtypes = [calls[-1].meta(name).dtype for name in ("q", "weights", "q_scales")]
    assert dtypes == [torch.float8_e4m3fn, torch.float16, torch.float32]
