import ml_dtypes
import numpy as np
import pytest
import torch

from mqa_client import InvalidArgument
from mqa_kernels import Device, legacy_split_kv
from tests.service.support import index_call, keys_with_logits, metric
from tests.support import FORMATS, Golden, assert_logits, golden_names

INF = np.inf


@pytest.fixture
def index(client):
    return client.create_index_cache("index", layers=2, num_blocks=2)


@pytest.fixture
def tolerance(server):
    return 1e-5 if server.device.arch == "cpu" else 1e-3


@pytest.mark.parametrize("name", golden_names("fp8_paged_*"))
def test_golden_on_a_resident_and_an_inline_cache(client, tolerance, name):
    g = Golden(name)
    kind = {"format": FORMATS[g.fp8_dtype], "layout": "shuffled" if g.preshuffle else "plain"}
    cache = client.create_index_cache(
        name, layers=2, num_blocks=len(g.kv_cache), block_size=g.block_size, **kind
    )
    cache.import_blocks(layer=1, block_ids=range(len(g.kv_cache)), blocks=g.kv_cache)
    call = {
        "q": g.q.view(g.fp8_dtype).flatten(0, 1),
        "weights": g.weights,
        "block_tables": g.block_tables,
        "context_lens": g.context_lens,
        "width": g.max_model_len,
    }
    resident = cache.logits(layer=1, **call).logits
    assert_logits(resident, g.expected, tolerance)
    np.testing.assert_array_equal(
        client.inline_index_cache(g.kv_cache, **kind).logits(**call).logits, resident
    )


@pytest.mark.parametrize("name", golden_names("fp8_ragged*"))
def test_ragged_golden(client, tolerance, name):
    g = Golden(name)
    keys = client.inline_keys(g.kv.view(g.fp8_dtype), g.kv_scales)
    call = {
        "q": g.q.view(g.fp8_dtype),
        "weights": g.weights,
        "row_starts": g.cu_starts,
        "row_ends": g.cu_ends,
    }
    logits = keys.logits(**call).logits
    assert_logits(logits, g.expected, tolerance)
    best = np.where(logits.max(axis=1) > -INF, logits.argmax(axis=1), -1)
    np.testing.assert_array_equal(keys.select(**call, k=1).indices[:, 0], best)


@pytest.mark.parametrize("layout", ["plain", "shuffled"])
def test_fp4_prefill_golden_imported_in_aiters_layout(client, layout):
    g = Golden("fp4_prefill")
    cache = client.create_index_cache("fp4", layers=1, num_blocks=16, format="mxfp4", layout=layout)
    blocks = torch.cat([g.kv_cache.flatten(1), g.kv_scale.flatten(1)], dim=1)
    cache.import_blocks(layer=0, block_ids=range(16), blocks=blocks, layout="shuffled")
    result = cache.logits(
        layer=0,
        q=g.q,
        q_scales=g.q_e8m0,
        weights=g.weights.float() * g.weight_scale,
        block_tables=g.block_tables,
        row_sequences=g.row_to_batch,
        row_starts=g.local_starts,
        row_ends=g.local_ends,
        width=g.max_seq_len,
    )
    assert_logits(result.logits, g.expected, 1e-5)
    deepgemms = torch.cat([g.k_codes.flatten(1), g.k_e8m0.flatten(1)], dim=1)
    np.testing.assert_array_equal(
        cache.export_blocks(layer=0, block_ids=range(16), layout="plain"), deepgemms
    )


@pytest.mark.parametrize("name", golden_names("write_indexer_*"))
def test_write_golden(client, name):
    g = Golden(name)
    ids, layout = range(len(g.cache_before)), "shuffled" if g.preshuffle else "plain"
    cache = client.create_index_cache(
        name,
        layers=1,
        num_blocks=len(ids),
        block_size=g.block_size,
        format=FORMATS[g.fp8_dtype],
        layout=layout,
    )
    cache.import_blocks(layer=0, block_ids=ids, blocks=g.cache_before)
    cache.write(layer=0, keys=g.k, slots=g.slot_mapping)
    np.testing.assert_array_equal(
        cache.export_blocks(layer=0, block_ids=ids), g.expected_cache.flatten(1)
    )


def test_exact_scales_keep_what_powers_of_two_round(client, index):
    exact = client.create_index_cache("exact", layers=1, num_blocks=2, key_scales="exact")
    call = index_call(lens=[1], keys=keys_with_logits(17), slots=[0])
    assert index.logits(**call).logits[0, 0] == 16
    assert exact.logits(**call).logits[0, 0] == pytest.approx(17, rel=1e-6)


def test_the_reply_says_what_ran(client, server, index):
    call = index_call(lens=[128])
    results = [
        index.logits(**call),
        index.logits(**call, split_kv=np.int64(1000)),
        index.logits(**call, schedule="balanced"),
        index.select(**call, k=1),
        index.select(**call, k=1, split_kv=2),
    ]
    assert [r.schedule for r in results] == ["legacy", "legacy", "balanced", "balanced", "legacy"]
    assert results[0].split_kv == legacy_split_kv(Device.of(server.device.torch_device), 1)
    assert (results[1].split_kv, results[4].split_kv) == (1000, 2)
    assert {r.backend for r in results} == {client.info().forced_backend or "torch"}
    assert index.logits(**call, backend="torch").backend == "torch"
    assert all(seconds > 0 for seconds in vars(results[0].timings).values())


def test_select_appends_scores_and_selects_in_one_call(index):
    index.write(layer=1, keys=keys_with_logits(5, 1, 7), slots=[64, 65, 66])
    call = index_call(
        2, [5], layer=1, block_tables=[[1]], keys=keys_with_logits(6, 9), slots=[67, 68]
    )
    result = index.select(**call, k=2, return_scores=True, return_slots=True)
    assert result.indices.tolist() == [[2, 3], [2, 4]]
    assert result.scores.tolist() == [[7, 6], [7, 9]]
    assert result.slots.tolist() == [[66, 67], [66, 68]]
    bare = index.select(**call, k=2)
    assert (bare.scores, bare.slots) == (None, None)
    assert not index.export_blocks(layer=0, block_ids=[0, 1]).any()


def test_prefill_by_cu_seqlens_q(index):
    index.write(layer=0, keys=keys_with_logits(1, 2, 3), slots=range(3))
    logits = index.logits(**index_call(4, [3, 1], cu_seqlens_q=[0, 2, 3])).logits
    assert logits.tolist() == [[1, 2, -INF], [1, 2, 3], [1, -INF, -INF], [-INF] * 3]


def test_nan_scores_are_counted_and_never_selected(server, index):
    before = metric(server, "mqa_nan_scores_total")
    call = index_call(
        lens=[6], keys=keys_with_logits(np.nan, 1, np.nan, 2, np.nan, INF), slots=range(6)
    )
    result = index.select(**call, k=4)
    assert (result.indices.tolist(), result.nan_count) == ([[1, 3, -1, -1]], 4)
    assert metric(server, "mqa_nan_scores_total") == before + 4


def test_empty_batches(index):
    call = index_call(0, [], block_tables=np.zeros((0, 2), int), keys=np.zeros((0, 128)), slots=[])
    assert index.logits(**call, width=5).logits.shape == (0, 5)
    assert index.select(**call, k=3).indices.shape == (0, 3)
    assert index.select(**index_call(32, [0] * 32), k=3).indices.tolist() == [[-1] * 3] * 32


@pytest.mark.parametrize(
    "dtype", [np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
)
@pytest.mark.parametrize("integer", [np.uint8, np.int16, np.uint64, ">i4"])
def test_any_dtype_and_stride(index, dtype, integer):
    index.write(
        layer=0,
        keys=keys_with_logits(1, 2, 3).bfloat16().requires_grad_(),
        slots=np.arange(3, dtype=integer),
    )
    call = index_call()
    call["q"] = np.asfortranarray(call["q"].numpy().astype(dtype))
    call["weights"] = call["weights"].repeat_interleave(2, dim=1)[:, ::2]
    call["block_tables"] = np.array([[1, 0]], integer)[:, ::-1]
    assert index.logits(**call).logits.tolist() == [[1, 2, 3]]


def test_a_reply_above_grpcs_default_limit_arrives(index):
    logits = index.logits(**index_call(8, [3] * 8), width=131_072).logits
    assert logits.shape == (8, 131_072)
    assert logits.flags.writeable


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({"split_kv": bad}, f"split_kv is {bad}") for bad in (0, -1, True, 2.0, 4097, 2**40)),
        (
            {"split_kv": 2, "schedule": "balanced", "q": "no tensor"},
            "cannot be set with the balanced",
        ),
        ({"schedule": "fast"}, "schedule is 'fast'; it must be one of 'legacy', 'balanced'"),
        ({"layer": 2}, "layer is 2; it must be an integer from 0 to 1"),
        ({"layer": -1}, "layer is -1"),
        ({"layer": None}, "layer is missing"),
        ({"context_lens": [129]}, "ends at key 129, but block_tables covers 128"),
        ({"context_lens": [-1]}, r"context_lens\[0\] is -1"),
        ({"context_lens": [3.0]}, "the dtype of context_lens is float32"),
        ({"context_lens": None}, r"the batch has \['block_tables'\]"),
        ({"block_tables": [[2]]}, r"block_tables\[0, 0\] is 2; it must be from 0 to 1"),
        ({"block_tables": [[2**32]]}, r"block_tables\[0, 0\] is 4294967296"),
        ({"block_tables": [0, [0, 1]]}, "block_tables is not an array"),
        ({"cu_seqlens_q": [0, 2]}, r"cu_seqlens_q\[1\] is 2"),
        ({"q": np.zeros((1, 8, 64))}, r"q has shape \[1, 8, 64\]; it must be \[1, 8, 128\]"),
        ({"q": np.zeros(128)}, r"q has shape \[128\]"),
        ({"q": np.zeros((1, 8, 128), np.uint8)}, "the dtype of q is torch.uint8"),
        ({"q": np.zeros((1, 129, 128)), "weights": np.zeros((1, 129))}, "query heads is 129"),
        ({"weights": np.zeros((1, 4))}, r"weights has shape \[1, 4\]"),
        ({"weights": None}, "weights is missing"),
        ({"slots": [1, 1]}, "slots holds 1 more than once"),
        ({"slots": [1, 128]}, r"slots\[1\] is 128"),
        ({"slots": None}, "slots is missing"),
    ],
)
def test_a_refused_call_names_the_field_and_appends_nothing(index, change, message):
    call = index_call(keys=keys_with_logits(1, 2), slots=[0, 1]) | change
    with pytest.raises(InvalidArgument, match=message):
        index.logits(**call)
    with pytest.raises(ValueError, match=message):
        index.select(**call, k=2)
    assert not index.export_blocks(layer=0, block_ids=[0, 1]).any()


def test_refusals_of_one_call_alone(index):
    with pytest.raises(InvalidArgument, match="width is 2; it must be an integer from 3"):
        index.logits(**index_call(), width=2)
    with pytest.raises(InvalidArgument, match="k is 4097; it must be an integer from 1 to 4096"):
        index.select(**index_call(), k=4097)
    with pytest.raises(TypeError, match="unexpected keyword argument 'splitkv'"):
        index.logits(**index_call(), splitkv=2)


def test_no_batch_compiles_after_warm_up(server, client):
    cache = client.create_index_cache("warm", layers=3, num_blocks=17)

    def call(layer, batch, blocks, split_kv):
        arguments = index_call(
            batch, [blocks * 64] * batch, layer=layer, block_tables=[range(blocks)] * batch
        )
        arguments |= {"keys": torch.ones(batch, 128), "slots": range(batch), "split_kv": split_kv}
        cache.logits(**arguments)
        cache.select(**arguments, k=batch, return_slots=batch > 3)

    call(0, 2, 2, None)
    compiled = metric(server, "mqa_kernel_compiles_total")
    for batch in (1, 3, 16, 17):
        for layer, (blocks, split_kv) in enumerate([(1, 1), (15, 2), (16, 16)]):
            call(layer, batch, blocks, split_kv)
    assert metric(server, "mqa_kernel_compiles_total") == compiled
    assert compiled > 0 or server.device.arch == "cpu"
