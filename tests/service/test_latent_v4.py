"""A whole layer of DeepSeek V4 through a real server."""

import asyncio
import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

import mqa_kernels as mqa
from mqa_client import AsyncClient, CallShape, Compressor, CompressorCacheSpec, InvalidArgument
from mqa_server.caches.registry import Registry
from tests.service.latent import stored
from tests.service.support import metric
from tests.service.v4 import BLOCK_TABLES, ENTRY_TABLES, Model, batch_of, spans
from tests.support import Golden, assert_attention


def effect_of_rounded_queries(g, window, entries):
    """A GPU rounds the rotated queries to bfloat16. The golden layer is all in float32."""
    rotation = mqa.Rotation(g.positions, cos=g.cos_cache, sin=g.sin_cache)
    q = mqa.reference_rotate(g.q, rotation, norm=mqa.RMSNorm())
    keys = [
        torch.cat([window[: p + 1][-g.window :], entries[chosen[chosen >= 0]]])
        for p, chosen in zip(g.positions, g.topk, strict=True)
    ]
    scoring = mqa.LatentScoring(softmax_scale=512**-0.5, sinks=g.attn_sink)
    rounded, exact = (mqa.reference_latent(x, keys, scoring).output for x in (q.bfloat16(), q))
    return mqa.reference_rotate(rounded - exact, rotation, inverse=True)


@pytest.mark.parametrize("chunks", [[21], [5, 1, 1, 9, 1, 4]])
def test_the_golden_layer(client, chunks):
    g, options = Golden("mla_v4_layer"), {"layers": 1, "num_blocks": 3}
    window, entries = (
        client.create_latent_cache(name, block_size=8, format="bfloat16_512", **options)
        for name in ("window", "entries")
    )
    state = client.create_compressor_cache("state", ratio=g.ratio, **options)
    q, indices = torch.zeros(21, 2, 512), torch.full((21, 3), -1).int()
    q[g.positions], indices[g.positions] = g.q.float(), g.topk
    outputs = []
    for new in torch.arange(21).split(chunks):
        projections = {"kv": g.kv[new], "gates": g.gate[new], "ape": g.ape}
        result = window.v4_attend(
            layer=0, q=q[new], keys=g.window_kv[new], norm_weight=g.window_norm_weight,
            frequencies=g.sin_cache[1].atan2(g.cos_cache[1]), sinks=g.attn_sink, window=g.window,
            compressor=Compressor(
                cache=entries, state=state, layer=0, norm_weight=g.norm_weight, **projections
            ),
            indices=indices[new], block_tables=[[0, 1, 2]], context_lens=new[-1:] + 1, slots=new,
            entry_tables=[[2]], state_ids=[1],
        )  # fmt: skip
        outputs.append(result.output)
    output, expected = np.concatenate(outputs)[g.positions], g.expected
    if result.backend != "torch":
        slots = torch.arange(24)
        keys = stored(window, 0).gather(slots), stored(entries, 0).gather(slots[16:])
        expected = expected + effect_of_rounded_queries(g, *keys)
    assert_attention(output.reshape(-1, 512), expected.flatten(0, 1))


def test_a_sequence_moves_with_its_exported_blocks(client):
    model = Model(client)
    model.run((range(127), range(10)), is_judged=False)
    saved = [
        (cache, layer, cache.export_blocks(layer=layer, block_ids=range(cache.info.num_blocks)))
        for cache in model.caches
        for layer in range(cache.info.layers)
    ]
    model.layers, layers = [replace(layer) for layer in model.layers], model.layers
    model.run((range(50), range(30)), is_judged=False)
    model.layers = layers
    for cache, layer, blocks in saved:
        cache.import_blocks(layer=layer, block_ids=range(len(blocks)), blocks=blocks)
    model.run(spans(127, 10))

    state, wider = model.caches[2], model.caches[6]
    assert state.info.spec == CompressorCacheSpec(ratio=4, head_dim=512, speculative_tokens=0)
    assert state.info.block_bytes == 2 * 8 * 1024 * 4
    with pytest.raises(InvalidArgument, match=r"ratio=4.*cannot be read as.*ratio=128"):
        wider.import_blocks(
            layer=0, block_ids=[0], blocks=state.export_blocks(layer=0, block_ids=[0])
        )


def test_a_step_of_padding_changes_nothing_and_warms_the_kernels(server, client):
    model = Model(client)
    before, one = model.contents(), spans(0, 0)
    padding = {"context_lens": [0, 0], "slots": [-1, -1], "state_ids": [-1, 99]}
    with model.window.step(**batch_of(one) | padding) as step:
        for layer in model.layers:
            assert not step.v4_attend(**layer.call(one)).output.any()
    assert model.contents() == before
    checks = metric(server, "mqa_backend_checks_total")
    model.run((range(9), range(2)))
    assert metric(server, "mqa_backend_checks_total") == checks


def test_lengths_row_by_row_submit_and_the_async_client(server, client):
    layer, given = (model := Model(client)).layers[1], spans(0, 0, 5)
    batch = batch_of(given) | {"context_lens": [[1, 2, 3, 4, 5]] * 2}
    with model.window.step(**batch) as step:
        layer.assert_right(step.submit.v4_attend(**layer.call(given)).result(), given)

    async def decode(given):
        async with AsyncClient(server.address) as own:
            window = await own.latent_cache("window")
            async with window.step(**batch_of(given)) as step:
                return await step.v4_attend(**layer.call(given))

    layer.assert_right(asyncio.run(decode(spans(5, 5, 3))), spans(5, 5, 3))


def test_a_bad_call_changes_no_cache(client):
    model, given = Model(client), spans(7, 3)
    call = model.layers[1].call(given) | batch_of(given)
    own, indexer, heavy = call["compressor"], call["indexer"], model.layers[2].compressor
    wide = client.create_latent_cache("wide", layers=2, num_blocks=34, block_size=16)
    other_ratio = client.create_compressor_cache(
        "s", layers=1, num_blocks=3, ratio=128, head_dim=128
    )
    two = model.layers[1].call(spans(0, 0, 2)) | batch_of(spans(0, 0, 2))
    before = model.contents()

    def indexing(**changes):
        return {"indexer": replace(indexer, compressor=replace(indexer.compressor, **changes))}

    for changes, message in [
        ({"state_ids": [1, 1]}, "state_ids holds 1 more than once"),
        ({"state_ids": [0, 3]}, r"state_ids\[1\] is 3; it must be from 0 to 2"),
        ({"state_ids": [-1, 0]}, r"state_ids\[0\] is -1"),
        ({"state_ids": None}, "state_ids is missing"),
        ({"entry_tables": None}, "entry_tables is missing"),
        ({"entry_tables": ENTRY_TABLES[:1]}, r"entry_tables has shape \[1, 9\]"),
        ({"entry_tables": ENTRY_TABLES[:, :0]}, "entry_tables covers 0 entries"),
        ({"entry_tables": [[18], [0]]}, r"entry_tables\[0, 0\] is 18; it must be from 0 to 17"),
        ({"entry_tables": [[-1], [0]]}, r"entry_tables\[0, 0\] is -1"),
        (batch_of(spans(7, 7)) | {"entry_tables": [[0], [0]]}, "the new entries' slots holds 1 "),
        (two | {"context_lens": [[1, 3], [1, 2]]}, "new tokens must be consecutive"),
        ({"slots": [0]}, r"slots has shape \[1\]; it must be \[2\]"),
        ({"keys": None, "slots": None}, "keys is missing"),
        ({"frequencies": torch.ones(64)}, r"frequencies has shape \[64\]"),
        ({"norm_weight": torch.ones(448)}, r"^norm_weight has shape \[448\]"),
        ({"q": call["q"].to(torch.float8_e4m3fn)}, "the dtype of q"),
        ({"window": 0}, "window is 0"),
        ({"norm_eps": 0}, "norm_eps is 0.0; it must be from 1e-30"),
        ({"norm_eps": "small"}, "norm_eps is 'small'; it must be a number"),
        ({"compressor": None}, "index is set; it needs entries, which is missing"),
        ({"compressor": "four"}, "compressor is a str; it must be a Compressor"),
        ({"indices": [[0], [0]]}, "index and indices are set"),
        ({"indexer": None}, "return_indices is set; it needs index"),
        (
            {"indexer": None, "return_indices": False, "indices": [[1], [1]]},
            r"indices\[1, 0\] is 1; it must be -1, or from 0 to 0",
        ),
        ({"compressor": replace(own, layer=2)}, "entries_layer is 2; it must be .* from 0 to 1"),
        ({"compressor": replace(own, cache=wide)}, "the head_dim of entries is 576"),
        ({"compressor": replace(own, state=own.cache)}, "entry_state is a latent cache"),
        ({"compressor": replace(own, kv=own.kv[:, :512])}, r"entry_kv has shape \[2, 512\]"),
        ({"compressor": replace(own, ape=own.ape[:3])}, r"ape has shape \[3, 1024\]"),
        ({"compressor": replace(own, cache=heavy.cache)}, "the block size of index is 8"),
        (indexing(state=own.state, ape=None), "the head_dim of index_state is 512"),
        (indexing(state=other_ratio, ape=None), "the ratio of index_state is 128"),
        (indexing(cache=own.cache), "index is a latent cache; it must be an index cache"),
        ({"indexer": replace(indexer, k=0)}, "k is 0"),
        ({"indexer": replace(indexer, q=indexer.q[..., :64])}, r"index_q has shape \[2, 8, 64\]"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            model.window.v4_attend(**call | changes)
    with pytest.raises(InvalidArgument, match="the head_dim of cache is 576"):
        wide.v4_attend(**call | {"q": torch.zeros(2, 4, 576)})
    ranges = {"row_sequences": [0, 1], "row_starts": [0, 0], "row_ends": [8, 4]}
    step = model.window.step(block_tables=BLOCK_TABLES, **ranges)
    with pytest.raises(InvalidArgument, match="this call needs context_lens"):
        step.v4_attend(**model.layers[0].call(given))
    with pytest.raises(InvalidArgument, match="cache is a compressor cache"):
        own.state.warm([CallShape(heads=4)])
    with pytest.raises(InvalidArgument, match="ratio is 8; it must be one of 4, 128"):
        client.create_compressor_cache("eight", layers=1, num_blocks=1, ratio=8)
    assert model.contents() == before


def test_no_step_keeps_the_memory_of_a_deleted_cache(server, client, monkeypatch):
    pools, create = [], Registry.create

    def remembering(*arguments):
        pools.append(weakref.ref((cache := create(*arguments)).padded_pool))
        return cache

    monkeypatch.setattr(Registry, "create", remembering)
    model = Model(client)
    model.run(spans(0, 0, 2), is_judged=False)
    for cache in model.caches:
        cache.delete()
    gc.collect()
    assert [pool() is None for pool in pools] == [True] * 7
