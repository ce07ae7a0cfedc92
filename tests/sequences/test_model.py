"""Random histories of `Sequences` on a real server, against plain lists of token ids."""

from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from mqa_client import InvalidArgument, OutOfBlocks, Sequences
from tests.sequences.support import BLOCK, Boom, assert_saw, kv_cache, layer_of, snapshot

BLOCKS = 9
PROMPTS = [[1] * 16 + [2] * 16 + [3] * 5, [1] * 16 + [4] * 17, [2] * 16 + [2] * 16]
COUNTS = st.sampled_from([1, 1, 1, 0, 2, 5, 15, 16, 17, 37, BLOCKS * BLOCK + 1])
PICK = st.integers(0, 5)
with_sequences = precondition(lambda self: self.tokens)


class History(RuleBasedStateMachine):
    def __init__(self, windows, speculative_tokens, events):
        super().__init__()
        self.windows, self.speculative_tokens, self.events = windows, speculative_tokens, events
        self.sequences = Sequences(
            *windows,
            windows={cache: window for cache, window in windows.items() if window},
            speculative_tokens=speculative_tokens,
        )
        self.tokens = {}
        self.unread = {}
        """The rest of each prompt."""
        self.safe_cut = {}
        """The least length that `truncate` has promised to accept."""
        self.last_token = 0

    def pick(self, n):
        return list(self.tokens)[n % len(self.tokens)]

    def state(self):
        return snapshot(self.sequences, *self.windows)

    def next_tokens(self, sequence, count):
        """After the prompt, each step has another token, so that a stale key shows."""
        self.last_token = (self.last_token + 1) % 59
        return (self.unread[sequence] + [5 + self.last_token] * count)[:count]

    @initialize()
    def start(self):
        self.new(PROMPTS[0])
        self.step({0: 37}, fails=False)

    @rule(prompt=st.none() | st.sampled_from(PROMPTS))
    def new(self, prompt):
        sequence = self.sequences.new(prompt)
        prompt, reused = prompt or [], self.sequences.length(sequence)
        assert reused % BLOCK == 0
        assert reused < max(len(prompt), 1)
        self.tokens[sequence], self.unread[sequence] = prompt[:reused], prompt[reused:]
        self.safe_cut[sequence] = reused
        self.events["reuse"] += reused > 0

    @with_sequences
    @rule(counts=st.dictionaries(PICK, COUNTS, min_size=1, max_size=4), fails=st.booleans())
    def step(self, counts, fails):
        counts = {self.pick(n): count for n, count in counts.items()}
        new = {sequence: self.next_tokens(sequence, count) for sequence, count in counts.items()}
        before, fits = self.state(), self.sequences.fits(counts)

        def run():
            with self.sequences.step(counts) as step:
                self.attend(step, new)
                if fails:
                    raise Boom

        if fails or not fits:
            with pytest.raises(Boom if fits else OutOfBlocks) as caught:
                run()
            assert self.state() == before
            self.events[caught.typename] += 1
            return
        run()
        for sequence, tokens in new.items():
            self.tokens[sequence] += tokens
            del self.unread[sequence][: len(tokens)]
            cut = len(self.tokens[sequence]) - self.speculative_tokens
            self.safe_cut[sequence] = max(self.safe_cut[sequence], cut)

    def attend(self, step, new):
        rows = [self.tokens[x] + new[x][: n + 1] for x in new for n in range(len(new[x]))]
        assert step.positions.tolist() == [len(context) - 1 for context in rows]
        for cache, window in self.windows.items():
            assert_saw(step[cache].attend(**layer_of(row[-1] for row in rows)), rows, window)

    @with_sequences
    @rule(n=PICK)
    def fork(self, n):
        child = self.sequences.fork(parent := self.pick(n))
        self.tokens[child], self.unread[child] = list(self.tokens[parent]), []
        self.safe_cut[child] = self.safe_cut[parent]

    @with_sequences
    @rule(n=PICK, dropped=COUNTS)
    def truncate(self, n, dropped):
        sequence, before = self.pick(n), self.state()
        length = max(len(self.tokens[sequence]) - dropped, 0)
        try:
            self.sequences.truncate(sequence, length)
        except InvalidArgument:
            assert any(self.windows.values())
            assert 0 < length < self.safe_cut[sequence]
            assert self.state() == before
            return
        self.tokens[sequence], self.unread[sequence] = self.tokens[sequence][:length], []
        self.safe_cut[sequence] = min(self.safe_cut[sequence], length)
        self.events["truncate"] += dropped > 0

    @with_sequences
    @rule(n=PICK)
    def set_tokens(self, n):
        sequence = self.pick(n)
        self.sequences.set_tokens(sequence, self.tokens[sequence] + self.unread[sequence])

    @with_sequences
    @rule(n=PICK)
    def resume(self, n):
        """As after a preemption."""
        prompt = self.tokens[self.pick(n)]
        self.set_tokens(n)
        self.free(n)
        self.new(prompt)

    @with_sequences
    @rule(n=PICK)
    def free(self, n):
        self.sequences.free(sequence := self.pick(n))
        del self.tokens[sequence]

    @invariant()
    def lengths_are_those_of_the_lists(self):
        lengths = {sequence: self.sequences.length(sequence) for sequence in self.sequences}
        assert lengths == {sequence: len(tokens) for sequence, tokens in self.tokens.items()}

    @invariant()
    def each_block_is_held_or_free(self):
        for cache in self.windows:
            held = {block for x in self.tokens for block in self.sequences.block_ids(x, cache)}
            assert len(held) + self.sequences.free_blocks_in(cache) == BLOCKS

    @invariant()
    def a_sequence_holds_only_the_blocks_that_it_needs(self):
        for cache, window in self.windows.items():
            for sequence, tokens in self.tokens.items():
                first = len(tokens) - self.speculative_tokens - window + 1 if window else 0
                needed = -(-len(tokens) // BLOCK) - max(first, 0) // BLOCK
                assert len(self.sequences.block_ids(sequence, cache)) <= needed

    def teardown(self):
        """Reads every survivor. Each is then freed, which leaves room to read the next."""
        while self.tokens:
            with suppress(OutOfBlocks), self.sequences.step({self.pick(0): 1}) as step:
                self.attend(step, {self.pick(0): [0]})
            self.free(0)
        assert {self.sequences.free_blocks_in(cache) for cache in self.windows} == {BLOCKS}


@pytest.mark.parametrize(
    ("windows", "speculative_tokens"), [([None], 0), ([None, 20], 5), ([1], 0)], ids=str
)
def test_sequences_behave_as_lists(client, windows, speculative_tokens):
    caches, events = {kv_cache(client, BLOCKS): window for window in windows}, Counter()
    run_state_machine_as_test(
        lambda: History(caches, speculative_tokens, events),
        settings=settings(max_examples=20, stateful_step_count=40),
    )
    assert set(+events) == {"reuse", "truncate", "Boom", "OutOfBlocks"}
