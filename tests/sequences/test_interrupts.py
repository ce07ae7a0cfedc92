"""Ctrl-C can come at any moment. It may cost blocks, but never gives one block two owners."""

import re
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count

import pytest

from mqa_client import MqaError, Sequences
from tests.sequences.support import BLOCK, kv_cache

BLOCKS = 12


@contextmanager
def interrupted_at(moment):
    """Python runs signal handlers as a function starts, and when a built-in one returns."""
    moments = count()

    def profile(frame, event, _):
        is_ours = frame.f_globals["__name__"].startswith("mqa_client.sequences")
        if is_ours and event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def step(sequences, counts):
    with sequences.step(counts):
        pass


def two_steps(sequences, a, b):
    with sequences.step({a: BLOCK}), sequences.step({b: 1}):
        pass


CHANGES = {
    "new": lambda sequences, a, b: sequences.new(range(3 * BLOCK)),
    "fork": lambda sequences, a, b: sequences.fork(a),
    "truncate": lambda sequences, a, b: sequences.truncate(b, BLOCK),
    "free": lambda sequences, a, b: sequences.free(b),
    "steps": two_steps,
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_an_interrupt_the_blocks_are_right_or_changes_are_refused(client, change):
    kv, outcomes = kv_cache(client, BLOCKS), Counter()
    for moment in count():
        sequences = Sequences(kv)
        step(sequences, {(a := sequences.new(range(2 * BLOCK))): 2 * BLOCK})
        b = sequences.fork(a)
        with suppress(KeyboardInterrupt), interrupted_at(moment):
            CHANGES[change](sequences, a, b)
            break
        try:
            for other in set(sequences) - {a}:
                sequences.free(other)
            sequences.fork(a)
        except MqaError as error:
            outcomes[re.findall("half changed|in an open step", str(error))[0]] += 1
            continue
        outcomes["usable"] += 1
        assert sequences.free_blocks == BLOCKS - len(sequences.block_ids(a)), moment
        assert len(sequences.block_ids(a)) * BLOCK == sequences.length(a), moment
        sequences.free(a)
        assert sequences.free_blocks == BLOCKS - len(sequences.block_ids(*sequences)), moment
    assert outcomes["usable"]
    assert outcomes["half changed"]
