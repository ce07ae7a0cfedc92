"""Reuse of blocks by their token ids, and their eviction."""

import numpy as np
import pytest

from mqa_client import InvalidArgument, Sequences
from tests.sequences.support import Boom, append, assert_holds, kv_cache, layer_of, started

PROMPT = list(range(50))


def prefill(sequences, tokens, **options):
    sequence = sequences.new(tokens, **options)
    append(sequences, {sequence: tokens[sequences.length(sequence) :]})
    return sequence


def reused(sequences, tokens, **options):
    length = sequences.length(sequence := sequences.new(tokens, **options))
    sequences.free(sequence)
    return length


@pytest.fixture
def sequences(client):
    return Sequences(kv_cache(client))


@pytest.mark.parametrize(
    ("tokens", "length"),
    [
        pytest.param(PROMPT, 48, id="whole blocks"),
        pytest.param(np.array(PROMPT, np.uint8), 48, id="any integer type"),
        pytest.param(PROMPT[:48], 32, id="never the last token"),
        pytest.param([*PROMPT[:31], 60, *PROMPT[32:]], 16, id="up to a difference"),
        pytest.param(PROMPT[16:], 0, id="not at another position"),
        pytest.param([], 0, id="empty"),
    ],
)
def test_a_new_sequence_starts_with_the_cached_prefix(sequences, tokens, length):
    sequences.free(prefill(sequences, PROMPT))
    assert sequences.free_blocks == 8
    assert_holds(sequences, sequences.new(tokens), PROMPT[:length])


def test_only_the_same_salt_shares(sequences):
    child = sequences.fork(prefill(sequences, PROMPT[:20], salt="tenant"))
    append(sequences, {child: PROMPT[20:]})
    sequences.set_tokens(child, PROMPT)
    assert [reused(sequences, PROMPT, salt=salt) for salt in ("tenant", "other", "")] == [48, 0, 0]


def test_blocks_are_found_only_after_a_step_has_filled_them(sequences):
    a = sequences.new(PROMPT)
    append(sequences, {a: PROMPT[:20]})

    def fail():
        with sequences.step({a: 30}) as step:
            step.attend(**layer_of(PROMPT[20:]))
            assert reused(sequences, PROMPT) == 16
            raise Boom

    with pytest.raises(Boom):
        fail()
    assert reused(sequences, PROMPT) == 16
    append(sequences, {a: PROMPT[20:]})
    assert reused(sequences, PROMPT) == 48


def test_the_least_recent_prefix_is_evicted_first_and_from_its_end(sequences):
    old, recent = PROMPT, PROMPT[::-1]
    for tokens in recent, old:
        sequences.free(prefill(sequences, tokens))
    assert reused(sequences, recent) == 48
    started(sequences, [0] * 3 * 16)  # Two blocks are empty, so this evicts one.
    assert (reused(sequences, old), reused(sequences, recent)) == (32, 48)


def test_a_block_that_is_overwritten_is_no_longer_found(sequences):
    sequences.truncate(a := prefill(sequences, PROMPT), 20)
    append(sequences, {a: [60] * 30})
    assert_holds(sequences, sequences.new(PROMPT), PROMPT[:16])


@pytest.mark.parametrize("way", ["truncate", "fork", "free"])
def test_other_tokens_are_not_published_as_the_rest_of_a_prompt(sequences, way):
    append(sequences, {(a := sequences.new(PROMPT)): PROMPT[:20]})
    if way == "truncate":
        sequences.truncate(a, 20)
    elif way == "fork":
        a = sequences.fork(a)
    else:
        sequences.free(a)
        a = sequences.new()  # It takes the same row of the tables.
    append(sequences, {a: [60] * 50})
    assert reused(sequences, PROMPT) == 16


def test_a_second_turn_reuses_the_generated_tokens(sequences):
    append(sequences, {(a := prefill(sequences, PROMPT[:20])): PROMPT[20:40]})
    assert reused(sequences, PROMPT) == 16
    with pytest.raises(InvalidArgument, match=r"tokens\[:16\] differ from the ids given earlier"):
        sequences.set_tokens(a, PROMPT[1:])
    sequences.set_tokens(a, PROMPT[:40])
    sequences.free(a)
    assert_holds(sequences, sequences.new(PROMPT), PROMPT[:32])


def test_a_window_needs_only_the_end_of_a_prefix(client):
    kv = kv_cache(client, num_blocks=4)
    sequences = Sequences(kv, windows={kv: 8})
    sequences.free(prefill(sequences, PROMPT))
    sequences.free(started(sequences, [0] * 32))  # Evicts the first block.
    assert reused(sequences, PROMPT[:20]) == 0
    assert_holds(sequences, sequences.new(PROMPT), PROMPT[:48], window=8)


def test_a_prefix_ends_on_a_block_boundary_of_every_group(client):
    full, sliding = kv_cache(client), kv_cache(client, block_size=32)
    sequences = Sequences(full, sliding, windows={sliding: 8})
    with sequences.step({sequences.new(PROMPT): 50}):
        pass
    assert reused(sequences, PROMPT) == 32
