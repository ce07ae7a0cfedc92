"""Which blocks sequences hold, and what they read from them."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from mqa_client import InvalidArgument, OutOfBlocks, ResourceExhausted, Sequences
from tests.sequences.support import (
    append,
    assert_holds,
    assert_saw,
    kv_cache,
    layer_of,
    snapshot,
    started,
)


def test_rows_come_in_the_order_of_the_mapping(client):
    sequences = Sequences(kv_cache(client))
    a, idle, b = started(sequences, [1] * 15), sequences.new(), sequences.new()
    with sequences.step({b: 1, idle: 0, a: 2}) as step:
        assert step.positions.tolist() == [0, 15, 16]
        assert step.cu_seqlens_q.tolist() == [0, 1, 1, 3]
        result = step.attend(**layer_of([7, 8, 9]))
    assert_saw(result, [[7], [1] * 15 + [8], [1] * 15 + [8, 9]])
    assert [sequences.length(x) for x in sequences] == [17, 0, 1]
    assert (len(sequences), sequences.free_blocks) == (3, 5)


def test_a_fork_takes_no_block_until_it_writes_and_then_copies_every_layer(client):
    sequences = Sequences(kv := kv_cache(client, layers=2))
    with sequences.step({(a := sequences.new()): 20}) as step:
        step.attend(**layer_of(range(20)) | {"layer": 1})
    b = sequences.fork(a)
    assert sequences.free_blocks == kv.info.num_blocks - 2
    for sequence, token in (b, 40), (a, 50):
        with sequences.step({sequence: 1}) as step:
            assert_saw(step.attend(**layer_of([token]) | {"layer": 1}), [[*range(20), token]])
    assert sequences.block_ids(a) == [0, 1]
    assert sequences.block_ids(b) == [0, 2]


def test_beams_that_step_together_copy_one_block_fewer_than_there_are_beams(client):
    sequences = Sequences(kv_cache(client, num_blocks=3))
    first = started(sequences, range(5))
    beams = [first, sequences.fork(first), sequences.fork(first)]
    result = append(sequences, {beam: [10 + n] for n, beam in enumerate(beams)})
    assert_saw(result, [[*range(5), 10 + n] for n in range(3)])


def test_truncating_a_fork_leaves_its_parent_whole(client):
    sequences = Sequences(kv_cache(client))
    b = sequences.fork(a := started(sequences, range(37)))
    sequences.truncate(b, 30)
    append(sequences, {b: [50] * 10})
    assert_holds(sequences, a, range(37))
    assert_holds(sequences, b, [*range(30)] + [50] * 10)


@pytest.mark.parametrize(("count", "needed"), [(45, 3), (2**30, 2**26)])
def test_running_out_of_blocks_says_how_many_and_changes_nothing(client, count, needed):
    sequences = Sequences(kv := kv_cache(client, num_blocks=4))
    a, b = started(sequences, range(5)), started(sequences, range(3))
    before = snapshot(sequences, kv)
    assert sequences.fits({b: 1, a: 43})
    assert not sequences.fits({b: 1, a: count})
    with pytest.raises(ResourceExhausted) as caught, sequences.step({b: 1, a: count}):
        pass
    assert snapshot(sequences, kv) == before
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), error.needed, error.free) == (OutOfBlocks, needed, 2)
    assert str(error) == f"the step needs {needed} more blocks of {kv.info.name!r}; 2 are free"


def test_a_group_that_has_room_takes_nothing_when_another_has_none(client):
    full, sliding = kv_cache(client), kv_cache(client, num_blocks=1)
    sequences = Sequences(full, sliding, windows={sliding: 4})
    with pytest.raises(OutOfBlocks) as caught, sequences.step({sequences.new(): 17}):
        pass
    assert caught.value.cache == sliding.info.name
    assert sequences.free_blocks == 8


def test_caches_that_share_ids_have_the_blocks_of_the_smallest(client):
    assert Sequences(kv_cache(client, 8), kv_cache(client, 3)).free_blocks == 3


def test_a_window_runs_for_ever_in_a_few_blocks(client):
    kv = kv_cache(client, num_blocks=3)
    sequences = Sequences(kv, windows={kv: 17})
    a, tokens = sequences.new(), [n % 61 for n in range(200)]
    for start in range(0, 200, 10):
        result = append(sequences, {a: tokens[start : start + 10]})
        assert_saw(result, [tokens[: start + n + 1] for n in range(10)], window=17)
    assert sequences.free_blocks == 1


@pytest.mark.parametrize(("speculative_tokens", "least"), [(0, 39), (1, 39), (2, 23)])
def test_truncation_stops_where_the_window_has_given_blocks_back(client, speculative_tokens, least):
    kv = kv_cache(client)
    sequences = Sequences(kv, windows={kv: 8}, speculative_tokens=speculative_tokens)
    a = started(sequences, range(40))
    message = f"length is {least - 1}; it must be 0, or from {least} to 40"
    with pytest.raises(InvalidArgument, match=message):
        sequences.truncate(a, least - 1)
    assert_holds(sequences, a, range(40), window=8)
    sequences.truncate(a, least)
    assert_holds(sequences, a, range(least), window=8)
    sequences.truncate(a, 0)
    assert_holds(sequences, a, [])


def test_a_call_may_narrow_its_window_but_not_widen_it(client):
    kv = kv_cache(client)
    sequences = Sequences(kv, windows={kv: 8})
    with sequences.step({started(sequences, range(9)): 1}) as step:
        with pytest.raises(InvalidArgument, match=r"window is 9; .* from 1 to 8"):
            step.attend(**layer_of([9]), window=9)
        assert_saw(step.attend(**layer_of([9]), window=2), [[8, 9]])


@pytest.mark.parametrize("window", [None, 12])
def test_a_sequence_moves_through_a_snapshot(client, tmp_path, window):
    source, target = kv_cache(client), kv_cache(client)
    here, there = (Sequences(x, windows=window and {x: window}) for x in (source, target))
    started(there, [0])
    source.save(tmp_path / "a", block_ids=(saved := here.block_ids(started(here, range(40)))))
    with there.step({(moved := there.new()): 40}):
        target.load(tmp_path / "a", block_ids=there.block_ids(moved)[-len(saved) :])
    assert_holds(there, moved, range(40), window)


def test_threads_share_one_pool(client):
    sequences = Sequences(kv_cache(client, num_blocks=16))
    forks = [sequences.fork(root) for root in [started(sequences, [60] * 20)] for _ in range(4)]

    def decode(n):
        for length in range(1, 15):
            assert_saw(append(sequences, {forks[n]: [n]}), [[60] * 20 + [n] * length])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(decode, range(4)))
    for sequence in sequences:
        sequences.free(sequence)
    assert sequences.free_blocks == 16
