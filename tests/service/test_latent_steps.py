"""`select_attend`, and latent calls in steps: on every link, with and without graphs."""

import asyncio

import numpy as np
import pytest
import torch

from mqa_client import AsyncClient, Client, InvalidArgument, StaleHandle
from mqa_kernels.conformance.indexer.variants import IndexWriteVariant
from mqa_server.engine.backends import Backends
from mqa_server.engine.selections import Selections, StepId
from mqa_server.operations.latent import indices as listed
from tests.service.latent import (
    HEADS,
    all_bytes,
    assert_right,
    attend_call,
    batch_of,
    fill,
    index_part,
    normal,
    selected,
    sparse_caches,
)
from tests.service.support import metric


@pytest.fixture(scope="module")
def server(graph_server):
    return graph_server


@pytest.fixture
def caches(client):
    return sparse_caches(client)


def has_graphs(server):
    return metric(server, "mqa_graph_replay_enabled")


def layer_call(layer, index_layer=0, **changes):
    return attend_call(layer) | index_part() | {"index_layer": index_layer} | changes


def test_a_model_whose_layers_share_selections(server, caches, linked, messages):
    """As GLM-5.2: layers 0 and 2 select, each in its own layer of a smaller index cache."""
    latent, index = caches
    stepped, replays = linked.latent_cache("latent"), metric(server, "mqa_graph_replays_total")
    for length in (15, 16, 17):
        batch, done = batch_of(length, length - 12), []
        with stepped.step(**batch) as step:
            for layer in range(4):
                call = attend_call(layer, softmax_scale=0.1 + layer / 50, sinks=normal(HEADS))
                if layer % 2:
                    result = step.attend(**call, reuse_top_k=5)
                else:
                    choice = index_part() | {"index_layer": 1 - layer // 2}
                    result = step.select_attend(index, **call, **choice)
                    assert (result.indices, result.nan_count) == (None, 0)
                done.append((call, choice, result))
        for call, choice, result in done:
            assert_right(result, latent, batch, **call, indices=selected(index, batch, **choice))
            assert_appended(latent, index, batch, call, choice)
    assert (messages["SelectAttend"], messages["LatentAttend"]) == (1, 1)
    if has_graphs(server):
        # All but the first of each shape. `selected` adds its own.
        assert metric(server, "mqa_graph_replays_total") - replays >= 10


def assert_appended(latent, index, batch, call, choice):
    """Writing the same tokens again changes nothing."""
    before = all_bytes(latent, index)
    latent.write(layer=call["layer"], keys=call["keys"], slots=batch["slots"])
    index.write(layer=choice["index_layer"], keys=choice["index_keys"], slots=batch["slots"])
    assert all_bytes(latent, index) == before


def test_a_prefill_outside_a_step_returns_its_indices_on_request(caches):
    latent, index = caches
    batch = {"block_tables": [[3, 1, 0]], "context_lens": [9], "cu_seqlens_q": [0, 9]}
    call = attend_call(1, rows=9, return_lse=True) | index_part(rows=9)
    call["weights"][8, 0] = np.nan
    result = latent.select_attend(index, **call, **batch, slots=range(48, 57), return_indices=True)
    np.testing.assert_array_equal(result.indices, selected(index, batch, **call, index_layer=1))
    assert (result.indices >= 0).sum(1).tolist() == [1, 2, 3, 4, 5, 5, 5, 5, 0]
    assert result.nan_count == 9
    assert_right(result, latent, batch, **call, indices=result.indices)


def test_steps_that_take_turns_each_keep_their_own_selection(server, caches):
    """Two micro-batches share a link and its graphs, and another client runs between them."""
    latent, index = caches
    batches = [batch_of(*lengths) | {"slots": None} for lengths in ((40, 20), (33, 47), (45, 9))]
    reads = {"keys": None, "index_keys": None}
    with Client(server.address) as other:
        owners = latent, latent, other.latent_cache("latent")
        steps = [owner.step(**batch) for owner, batch in zip(owners, batches, strict=True)]
        for _ in range(2):
            calls = [layer_call(0, **reads) for _ in steps]
            for step, call in zip(steps, calls, strict=True):
                step.select_attend(index, **call)
            for step, batch, choice in zip(steps, batches, calls, strict=True):
                call = attend_call(1, keys=None)
                result = step.attend(**call, reuse_top_k=5)
                indices = selected(index, batch, **choice)
                assert_right(result, latent, batch, **call, indices=indices)


def test_submitted_calls_find_the_selection_on_any_link(caches):
    latent, index = caches
    batch, choice, out = batch_of(40, 20), layer_call(0), torch.empty(2, HEADS, 512)
    calls = [attend_call(layer) for layer in (1, 2)]
    with latent.step(**batch) as step:
        assert step.submit.select_attend(index, **choice, out=out).result().output is out
        pending = [step.submit.attend(**call, reuse_top_k=5) for call in calls]
        results = [each.result() for each in pending]
    for call, result in zip(calls, results, strict=True):
        assert_right(result, latent, batch, **call, indices=selected(index, batch, **choice))


def test_the_async_client(server, caches):
    batch, choices, call = batch_of(40, 20), [layer_call(n, n) for n in (0, 1)], attend_call(2)

    async def run():
        async with AsyncClient(server.address) as client:
            latent, index = await client.latent_cache("latent"), await client.index_cache("index")
            results = [await latent.select_attend(index, **choices[0], **batch)]
            async with latent.step(**batch) as step:
                results += [await step.select_attend(index, **choice) for choice in choices]
                return [*results, await step.attend(**call, reuse_top_k=5)]

    first, second = choices
    cases = (first, first), (first, first), (second, second), (call, second)
    for result, (own, choice) in zip(asyncio.run(run()), cases, strict=True):
        assert_right(result, caches[0], batch, **own, indices=selected(caches[1], batch, **choice))


def test_a_selection_serves_only_its_own_step_and_rows(caches):
    latent, index = caches
    with latent.step(**batch_of(40, 20)) as step:
        with pytest.raises(
            InvalidArgument, match="reuse_top_k is 5, but the step has no selection"
        ):
            step.attend(**attend_call(1), reuse_top_k=5)
        step.select_attend(index, **layer_call(0))
        with pytest.raises(InvalidArgument, match="last selection has k = 5 and 2 rows"):
            step.attend(**attend_call(1), reuse_top_k=4)
        with pytest.raises(InvalidArgument, match="q has 4 rows; the step's last selection"):
            step.attend(**attend_call(1, rows=4, keys=None), reuse_top_k=5)
        for _ in range(4):
            step.attend(**attend_call(1), reuse_top_k=5)
    before = all_bytes(latent)
    with (
        latent.step(**batch_of(41, 21)) as step,
        pytest.raises(InvalidArgument, match="has no sel"),
    ):
        step.attend(**attend_call(1), reuse_top_k=5)
    assert all_bytes(latent) == before


def test_another_layer_s_selection_is_not_reused(caches, linked):
    """Here a call fails. One that is overtaken on another link looks the same to the server."""
    latent, index = linked.latent_cache("latent"), caches[1]
    with latent.step(**(batch := batch_of(40, 20))) as step:
        step.select_attend(index, **layer_call(0))
        for _ in range(4):
            step.attend(**attend_call(1), reuse_top_k=5)
        with pytest.raises(InvalidArgument, match="index_layer is 2"):
            step.select_attend(index, **layer_call(2, index_layer=2))
        before, message = (
            all_bytes(latent),
            "of layer 2 of 'latent', but the step's last is of layer 0",
        )
        for lse in (False, True):  # The second is a new shape, and so is not bound.
            with pytest.raises(InvalidArgument, match=message):
                step.attend(**attend_call(3), reuse_top_k=5, return_lse=lse)
        assert all_bytes(latent) == before
        step.select_attend(index, **(choice := layer_call(2, index_layer=1)))
        result = step.attend(**(call := attend_call(3)), reuse_top_k=5)
    assert_right(result, latent, batch, **call, indices=selected(index, batch, **choice))


def test_a_call_whose_write_falls_to_torch_gets_no_graph(server, caches, monkeypatch):
    """As on a GPU where the write's kernel has failed its self-check."""
    if not has_graphs(server):
        pytest.skip("needs graphs")
    choose = Backends.choose

    def falling(backends, variant, requested):
        return choose(
            backends, variant, "torch" if type(variant) is IndexWriteVariant else requested
        )

    monkeypatch.setattr(Backends, "choose", falling)
    monkeypatch.setattr("mqa_server.engine.job.UNCAPTURABLE", frozenset({"torch"}))
    latent, index = caches
    for appended, replays in (({"keys": None}, 0), ({"keys": None, "index_keys": None}, 2)):
        before = metric(server, "mqa_graph_replays_total")
        with latent.step(**batch_of(40, 20)) as step:
            for _ in range(3):
                step.select_attend(index, **layer_call(0) | appended)
        assert metric(server, "mqa_graph_replays_total") - before == replays


def test_a_bound_call_s_indices_are_checked_against_its_own_step(caches, linked, messages):
    latent, stepped, indices = caches[0], linked.latent_cache("latent"), [[39, 2], [-1, 19]]
    with stepped.step(**batch_of(40, 20)) as step:
        for layer in range(4):
            result = step.attend(**(call := attend_call(layer, indices=indices)))
            assert_right(result, latent, batch_of(40, 20), **call)
    before = all_bytes(latent)
    message = r"indices\[1, 1\] is 19; it must be -1, or from 0 to 18"
    with stepped.step(**batch_of(40, 19)) as step, pytest.raises(InvalidArgument, match=message):
        step.attend(**attend_call(0, indices=indices))
    assert messages["LatentAttend"] == 1
    assert all_bytes(latent) == before


def test_indices_that_change_after_a_check_do_not_reach_the_kernel(server, caches, monkeypatch):
    batch, check, call = batch_of(40, 20), listed._check_indices, attend_call(0, indices=[[9], [7]])
    with Client(server.address, lane=True) as client:
        step = client.latent_cache("latent").step(**batch)
        for _ in range(3):
            step.attend(**call)
        ((bound,),) = step._bound.values()
        shared = dict(bound._inputs)["indices"]
        monkeypatch.setattr(listed, "_check_indices", lambda *a: (check(*a), shared.fill(40)))
        if has_graphs(server):
            assert_right(step.attend(**call), caches[0], batch, **call)
        else:  # A plain launch takes another copy, and checks that too.
            with pytest.raises(InvalidArgument, match=r"indices\[0, 0\] is 40"):
                step.attend(**call)
        assert (shared == 40).all()


def test_dense_layers_have_their_own_scales(client, messages):
    options = {"layers": 4, "num_blocks": 6, "block_size": 16, "format": "fp8_e4m3fn"}
    latent = fill(client.create_latent_cache("dense", **options))
    with latent.step(**(batch := batch_of(40, 20))) as step:
        for layer in range(4):
            call = attend_call(layer, kv_descale=0.25 * (layer + 1), return_lse=True)
            assert_right(step.attend(**call), latent, batch, **call)
    assert messages["LatentAttend"] == 1


def test_a_bound_call_checks_its_second_cache(client, caches):
    latent, index = caches
    with latent.step(**batch_of(40, 20)) as step:
        for fault, error, message in (
            ({"index_layer": 2}, InvalidArgument, "index_layer is 2; .* from 0 to 1"),
            ({}, StaleHandle, "the cache 'index' is gone"),
        ):
            for _ in range(4):
                step.select_attend(index, **layer_call(0))
            if not fault:
                index.delete()
            before = all_bytes(latent)
            with pytest.raises(error, match=message):
                step.select_attend(index, **layer_call(0) | fault)
            assert all_bytes(latent) == before


def test_a_bad_call_changes_neither_cache(client, caches):
    latent, index = caches
    wide = client.create_index_cache("wide", layers=1, num_blocks=7)
    small = client.create_index_cache("small", layers=1, num_blocks=5, block_size=16)
    before = all_bytes(*caches)
    for changes, message in [
        ({"index_q": normal(2, 8, 64)}, r"index_q has shape \[2, 8, 64\]"),
        ({"index_q": normal(4, 8, 128)}, "it must have the 2 rows of q"),
        ({"index_q": None}, "index_q is missing"),
        ({"weights": normal(2, 7)}, r"weights has shape \[2, 7\]"),
        ({"index_keys": normal(3, 128)}, r"index_keys has shape \[3, 128\]"),
        ({"keys": normal(3, 576)}, r"^keys has shape \[3, 576\]"),
        ({"keys": None, "index_keys": None}, "^keys is missing"),
        ({"k": 0}, "k is 0"),
        ({"softmax_scale": -1.0}, "softmax_scale is -1.0"),
        ({"index_layer": None, "layer": 3}, "index_layer is 3; it must be .* from 0 to 1"),
        ({"index_layer": "0"}, "index_layer is '0'"),
        ({"index": wide}, "the block size of index is 64; it must be 16"),
        ({"index": small}, r"block_tables\[1, 0\] is 5; it must be from 0 to 4"),
        ({"index": latent}, "index is a latent cache; it must be an index cache"),
        ({"index": "index"}, "index is 'index'; it must be a cache on the server"),
        ({"index": None}, "index is missing"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            latent.select_attend(**layer_call(0, index=index) | batch_of(40, 20) | changes)
    assert all_bytes(*caches) == before


def test_a_busy_client_s_steps_do_not_evict_another_s_selection(serve):
    with serve(max_scratch_bytes=3 << 15) as server, Client(server.address) as client:
        latent, index = sparse_caches(client, layers=1, index_layers=1)
        call, busy = layer_call(0, k=4096), client.latent_cache("latent")
        with latent.step(**batch_of(40, 20)) as slow:
            slow.select_attend(index, **call)
            for length in range(1, 6):
                with busy.step(**batch_of(length, 1)) as step:
                    step.select_attend(index, **call)
            slow.attend(**attend_call(0), reuse_top_k=4096)


def test_selections_are_bounded_and_go_with_their_cache():
    selections, steps = Selections(max_bytes=100), [StepId(n, n) for n in (1, 2, 3)]
    for step, cache in zip(steps, "aab", strict=True):
        selections.keep(step, cache, 0, torch.full((2, 5), step.id).int())
        assert selections.find(steps[0], (2, 5)).indices[0, 0] == 1
    selections.forget("b")
    for step in steps[1:]:
        with pytest.raises(ValueError, match="has no selection"):
            selections.find(step, (2, 5))
