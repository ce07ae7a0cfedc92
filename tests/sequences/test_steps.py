"""A step is a transaction, on every kind of link."""

import asyncio
import os

import numpy as np
import pytest

from mqa_client import AsyncClient, Client, InvalidArgument, MqaError, Sequences, StaleHandle
from tests.sequences.support import (
    Boom,
    append,
    assert_holds,
    assert_saw,
    kv_cache,
    layer_of,
    snapshot,
    started,
)


@pytest.fixture(params=[False, True, "tcp"], ids=lambda lane: f"lane={lane}")
def linked_kv(request, server, client):
    with Client(server.address, lane=request.param) as linked:
        yield kv_cache(linked)


def run(sequences, counts, body):
    with sequences.step(counts) as step:
        return body(step)


def test_a_failed_step_leaves_forks_of_different_lengths_as_they_were(client):
    sequences = Sequences(kv := kv_cache(client))
    short = sequences.fork(long := started(sequences, range(10)))
    sequences.truncate(short, 5)
    before = snapshot(sequences, kv)

    def fail_in_the_second_layer(step):
        step.attend(**layer_of([40] * 40))
        step.attend(**layer_of([40] * 40) | {"layer": 1})

    with pytest.raises(InvalidArgument, match="layer is 1"):
        run(sequences, {short: 20, long: 20}, fail_in_the_second_layer)
    assert snapshot(sequences, kv) == before
    assert_holds(sequences, long, range(10))
    assert_holds(sequences, short, range(5))


def test_a_failed_copy_rolls_the_step_back(client):
    sequences = Sequences(kv := kv_cache(client))
    b = sequences.fork(started(sequences, range(10)))
    before = snapshot(sequences, kv)
    kv.delete()
    with pytest.raises(StaleHandle):
        append(sequences, {b: [1]})
    assert snapshot(sequences, kv) == before
    sequences.free(b)


def test_two_micro_batches_overlap(linked_kv):
    sequences = Sequences(linked_kv)
    b = sequences.fork(a := started(sequences, range(14)))
    for n in range(1, 5):
        with sequences.step({a: 1}) as first, sequences.step({b: 1}) as second:
            pending = first.submit.attend(**layer_of([20])), second.submit.attend(**layer_of([30]))
        assert_saw(pending[0].result(), [[*range(14)] + [20] * n])
        assert_saw(pending[1].result(), [[*range(14)] + [30] * n])
    assert sequences.free_blocks == 4


def test_a_submitted_call_that_fails_uncollected_fails_its_step(linked_kv):
    sequences = Sequences(linked_kv)
    a = started(sequences, range(3))
    with pytest.raises(InvalidArgument, match="softcap"):
        run(sequences, {a: 1}, lambda step: step.submit.attend(**layer_of([9]), softcap=-1.0))
    assert_holds(sequences, a, range(3))


def test_a_failed_step_cancels_its_submitted_calls(linked_kv):
    sequences = Sequences(linked_kv)
    a, pending = started(sequences, range(3)), []

    def submit_and_fail(step):
        pending.append(step.submit.attend(**layer_of([9])))
        raise Boom

    with pytest.raises(Boom):
        run(sequences, {a: 1}, submit_and_fail)
    append(sequences, {a: [5]})
    with pytest.raises(MqaError, match="cancelled, because its step failed"):
        pending[0].result()
    assert_holds(sequences, a, [0, 1, 2, 5])


def test_a_sequence_in_an_open_step_cannot_be_changed(client):
    sequences = Sequences(kv_cache(client))
    with sequences.step({(a := sequences.new()): 3}):
        for change in (
            sequences.fork,
            sequences.free,
            lambda a: sequences.truncate(a, 0),
            lambda a: sequences.set_tokens(a, [1]),
            lambda a: append(sequences, {a: [1]}),
        ):
            with pytest.raises(InvalidArgument, match=f"sequence {a} is in an open step"):
                change(a)
        assert sequences.length(a) == 0
    assert sequences.length(a) == 3


def test_a_step_works_only_inside_its_one_with_block(client):
    sequences = Sequences(kv_cache(client))
    step = sequences.step({sequences.new(): 1})
    with pytest.raises(MqaError, match="not open"):
        step.attend(**layer_of([1]))
    assert sequences.free_blocks == 8
    with step:
        step.attend(**layer_of([1]))
    with pytest.raises(MqaError, match="has ended"):
        step.attend(**layer_of([1]))
    with pytest.raises(MqaError, match="opened before"), step:
        pass


def test_the_arrays_of_a_step_are_the_callers_to_keep_or_change(client):
    sequences = Sequences(kv := kv_cache(client))
    with sequences.step({(a := started(sequences, range(16))): 1}) as step:
        for array in step.positions, *step.batch().values():
            array += 1
        assert_saw(kv.attend(**layer_of([16]), **step.batch()), [range(17)])
    assert_holds(sequences, a, range(17))


def test_a_call_that_two_caches_have_needs_a_choice(client):
    full, sliding, other = kv_cache(client), kv_cache(client), kv_cache(client)
    sequences = Sequences(full, sliding, windows={sliding: 2})
    with sequences.step({sequences.new(): 3}) as step:
        with pytest.raises(InvalidArgument, match=r"choose one with step\[cache\].attend"):
            step.attend(**layer_of(range(3)))
        with pytest.raises(InvalidArgument, match=f"cache is {other!r}; it must be one of"):
            step[other]
        assert not hasattr(step, "select")
        result = step[sliding].submit.attend(**layer_of(range(3))).result()
    assert_saw(result, [[0], [0, 1], [1, 2]])


def test_async_steps_copy_commit_and_roll_back_when_cancelled(server, client):
    name = kv_cache(client).info.name

    async def extend(sequences, sequence, tokens, is_cancelled=False):
        async with sequences.step({sequence: len(tokens)}) as step:
            if is_cancelled:
                asyncio.current_task().cancel()
            return await step.attend(**layer_of(tokens))

    async def main():
        async with AsyncClient(server.address) as linked:
            sequences = Sequences(await linked.kv_cache(name))
            await extend(sequences, a := sequences.new(), range(5))
            b = sequences.fork(a)
            with pytest.raises(asyncio.CancelledError):
                await asyncio.create_task(extend(sequences, b, [1] * 20, is_cancelled=True))
            assert sequences.free_blocks == 7
            with pytest.raises(MqaError, match="`async with`"):
                append(sequences, {a: [1]})
            return await asyncio.gather(extend(sequences, a, [8]), extend(sequences, b, [9]))

    for result, token in zip(asyncio.run(main()), (8, 9), strict=True):
        assert_saw(result, [[*range(5), token]])


def test_another_process_may_not_take_the_same_blocks(client, monkeypatch):
    sequences = Sequences(kv_cache(client))
    with monkeypatch.context() as patch:
        # A real fork would disturb the gRPC server that runs in this process.
        patch.setattr("mqa_client.sequences.ledger.os", type("os", (), {"getpid": os.getppid}))
        with pytest.raises(MqaError, match="made before a fork"):
            started(sequences, [1])
    assert sequences.free_blocks == 8


BAD_CALLS = {
    r"new_tokens is \[1\]; it must map": lambda s, a: run(s, [1], id),
    r"new_tokens\[\d+\] is -1; .* from 0 to": lambda s, a: run(s, {a: -1}, id),
    r"new_tokens\[\d+\] is 1.5": lambda s, a: run(s, {a: 1.5}, id),
    r"is 2147483647; .* from 0 to 2147483644": lambda s, a: run(s, {a: 2**31 - 1}, id),
    r"is 18446744073709551616": lambda s, a: s.fits({a: 2**64}),
    r"sequence is -1; it must be from this": lambda s, a: run(s, {a: 1, -1: 1}, id),
    r"sequence is \[\]": lambda s, a: s.fork([]),
    r"length is 4; .* from 0 to 3": lambda s, a: s.truncate(a, 4),
    r"length is -1": lambda s, a: s.truncate(a, -1),
    r"length is True": lambda s, a: s.truncate(a, True),
    r"tokens is float\d+ \[1\]; it must be integers \[n\]": lambda s, a: s.new([0.5]),
    r"tokens is int64 \[1, 2\]": lambda s, a: s.set_tokens(a, np.array([[1, 2]])),
    r"salt is 1; it must be text": lambda s, a: s.new([1], salt=1),
    r"cache is 'kv'; it must be one of": lambda s, a: s.block_ids(a, "kv"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_named_and_change_nothing(client, message):
    sequences = Sequences(kv := kv_cache(client))
    a = started(sequences, range(3))
    before = snapshot(sequences, kv)
    with pytest.raises(InvalidArgument, match=message):
        BAD_CALLS[message](sequences, a)
    assert snapshot(sequences, kv) == before
    assert_holds(sequences, a, range(3))


def test_an_id_that_was_freed_or_is_another_managers_is_refused(client):
    ours, theirs = Sequences(kv_cache(client)), Sequences(kv_cache(client))
    ours.free(freed := ours.new())
    ours.new()
    for sequence in freed, theirs.new():
        with pytest.raises(InvalidArgument, match=f"sequence is {sequence};"):
            ours.free(sequence)


def test_bad_caches_and_options_are_named(client):
    kv, wide = kv_cache(client), kv_cache(client, block_size=32)
    for message, make in {
        "caches is empty": Sequences,
        r"caches\[0\] is 'kv'; it must be a cache": lambda: Sequences("kv"),
        "each cache may appear once": lambda: Sequences(kv, client.kv_cache(kv.info.name)),
        "covers 32 tokens; it must cover 16": lambda: Sequences(kv, wide),
        "windows is 128; it must map caches": lambda: Sequences(kv, windows=128),
        f"a key of windows is {wide!r}": lambda: Sequences(kv, windows={wide: 4}),
        r"windows\[.*\] is 0; .* from 1 to": lambda: Sequences(kv, windows={kv: 0}),
        r"ratios has \[4\]; .* compressor caches, \[\]": lambda: Sequences(kv, ratios={kv: 4}),
        "speculative_tokens is -1": lambda: Sequences(kv, speculative_tokens=-1),
    }.items():
        with pytest.raises(InvalidArgument, match=message):
            make()
