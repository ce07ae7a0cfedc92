"""A bound call serves the next step too, for as long as the same launches can."""

import numpy as np
import pytest

from mqa_client import InvalidArgument, StaleHandle
from tests.service.binding import assert_same, layer_of, opened_with

BLOCKS = 24


@pytest.fixture(scope="module")
def server(lane_server):
    return lane_server


def filled(client, operation, name):
    """Each cache of a kind holds the same tokens."""
    random, slots = np.random.default_rng(0).standard_normal, range(BLOCKS * 64)
    if operation == "select":
        cache = client.create_index_cache(name, layers=1, num_blocks=BLOCKS)
        cache.write(layer=0, keys=random((len(slots), 128)), slots=slots)
        return cache
    cache = client.create_kv_cache(
        name, layers=1, num_blocks=BLOCKS, kv_heads=2, head_dim=64, block_size=64
    )
    keys, values = random((2, len(slots), 2, 64))
    cache.write(layer=0, keys=keys, values=values, slots=slots)
    return cache


def batch_of(*lengths, tables=None):
    tables = np.arange(BLOCKS).reshape(2, -1) if tables is None else tables
    slots = [
        t[(n - 1) // 64] * 64 + (n - 1) % 64 if n else -1
        for t, n in zip(tables, lengths, strict=True)
    ]
    return {"block_tables": tables, "context_lens": lengths, "slots": slots}


def call_of(operation):
    return (
        layer_of(operation, 0)
        | {"layer": 0}
        | ({"k_descale": None, "v_descale": None, "window": None} if operation == "attend" else {})
    )


@pytest.mark.parametrize("operation", ["select", "attend"])
def test_any_series_of_steps_gives_what_unary_calls_do(client, linked, messages, operation):
    cache = opened_with(linked, filled(client, operation, "stepped"))
    unary, random = filled(client, operation, "unary"), np.random.default_rng(1)
    lengths, steps = np.array([600, 90]), 24
    for number in range(steps):
        lengths = random.integers(0, 700, 2) if number % 6 == 5 else lengths + 1
        batch = batch_of(*lengths, tables=random.permutation(BLOCKS).reshape(2, -1))
        with cache.step(**batch) as step:
            for _ in range(2):
                call = call_of(operation)
                expected = getattr(unary, operation)(**call, **batch)
                assert_same(getattr(step, operation)(**call), expected)
    assert messages[operation.capitalize()] - 2 * steps < steps // 2


@pytest.fixture
def cache(client, linked):
    """Its `select` is bound, for a step that has ended."""
    cache = opened_with(linked, filled(client, "select", "stepped"))
    with cache.step(**batch_of(600, 90)) as step:
        step.select(**call_of("select"))
    return cache


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_tables": np.full((2, 12), BLOCKS)}, "block_tables"),
        ({"context_lens": [600, -1]}, "context_lens"),
        ({"context_lens": [600, 90, 5]}, "context_lens"),
        ({"slots": [5, BLOCKS * 64]}, "slots"),
        ({"slots": [5, 5]}, "slots"),
        ({"slots": [5]}, "keys has shape"),
        ({"slots": None}, "slots"),
    ],
)
def test_a_bad_step_is_refused_and_changes_nothing(client, cache, changes, message):
    before = cache.export_blocks(layer=0, block_ids=range(BLOCKS))
    with (
        cache.step(**batch_of(601, 91) | changes) as step,
        pytest.raises(InvalidArgument, match=message),
    ):
        step.select(**call_of("select"))
    np.testing.assert_array_equal(cache.export_blocks(layer=0, block_ids=range(BLOCKS)), before)


def test_a_step_takes_the_place_of_the_one_that_it_follows(cache):
    for grown in range(1, 4):
        with cache.step(**batch_of(600 + grown, 90)) as step:
            step.select(**call_of("select"))
    (link,) = cache._connection._idle
    assert len([known for known in link._steps if known is not None]) == 1


def test_a_decodes_binding_serves_other_rows_of_the_same_number(client, linked):
    cache = opened_with(linked, filled(client, "attend", "stepped"))
    call = call_of("attend") | {"keys": None, "values": None}
    for offsets in ([0, 1, 2], [0, 2, 2], [0, 0, 1], [0, 1, 2]):
        batch = batch_of(600, 90) | {"cu_seqlens_q": offsets, "slots": None}
        expected = client.kv_cache("stepped").attend(**call, **batch)
        with cache.step(**batch) as step:
            actual = step.attend(**call)
        np.testing.assert_allclose(actual.output, expected.output, atol=1e-2)


def test_a_step_of_a_deleted_cache_is_refused(client, cache):
    client.delete_cache("stepped")
    filled(client, "select", "stepped")
    with cache.step(**batch_of(601, 91)) as step, pytest.raises(StaleHandle):
        step.select(**call_of("select"))


def test_two_micro_batches_keep_a_binding_each(client, cache, messages):
    call = call_of("select") | {"keys": None}
    stepped, counts = client.index_cache("stepped"), []
    for grown in range(6):
        batches = [batch_of(n + grown, 9) | {"slots": None} for n in (600, 130)]
        expected = [stepped.select(**call, **batch) for batch in batches]
        before = messages["Select"]
        with cache.step(**batches[0]) as long, cache.step(**batches[1]) as short:
            for _ in range(2):
                pending = long.submit.select(**call), short.submit.select(**call)
                for each, result in zip(pending, expected, strict=True):
                    assert_same(each.result(), result)
        counts.append(messages["Select"] - before)
    assert counts[-2:] == [0, 0]
