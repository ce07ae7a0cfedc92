"""The caches of DeepSeek V3.2 and V4."""

import numpy as np
import pytest

from mqa_client import InvalidArgument, OutOfBlocks, Sequences, Unsupported
from tests.sequences.support import Boom, snapshot
from tests.service.v4 import WINDOW, Layer, compressor

DRAFTS = 2


def test_an_index_and_a_latent_cache_share_ids_and_are_copied_together(client):
    sizes = {"layers": 1, "num_blocks": 4, "block_size": 16}
    index = client.create_index_cache("index", **sizes)
    sequences = Sequences(index, client.create_latent_cache("latent", **sizes))

    def best_value(sequence, values):
        """A token's index logit is its value too, so the top 1 is the greatest."""
        tokens = np.array(values, np.float32)[:, None]
        with sequences.step({sequence: len(values)}) as step:
            ones = np.ones((len(values), 16, 576), np.float32)
            indexer = {"index_q": ones[..., :128], "weights": ones[..., 0], "k": 1}
            new = {"index_keys": tokens.repeat(128, 1), "keys": tokens.repeat(576, 1)}
            result = step.select_attend(index, layer=0, q=ones, softmax_scale=1.0, **indexer, **new)
            chosen = step.select(layer=0, q=ones[..., :128], weights=ones[..., 0], k=1)
        return result.output[-1, 0, 0], chosen.indices[-1, 0]

    assert best_value(a := sequences.new(), [1] * 17 + [4, 2]) == (4, 17)
    assert best_value(b := sequences.fork(a), [1]) == (4, 17)
    assert best_value(b, [8]) == (8, 20)
    assert best_value(a, [2, 2]) == (4, 17)


class V4:
    """Layers of ratio 4 and 128, with the projections of two sequences: 0 and 1."""

    def __init__(self, client):
        def latent(name, block_size, num_blocks=6):
            sizes = {"layers": 2, "num_blocks": num_blocks, "block_size": block_size}
            return client.create_latent_cache(name, format="bfloat16_512", **sizes)

        window = latent("window", 16, num_blocks=12)
        index = client.create_index_cache("index", layers=2, num_blocks=6, block_size=32)
        ratios = {latent("fours", 32): 4, index: 4, latent("many", 1): 128}
        self.compressors = [
            compressor(client, f"state {n}", cache, ratio, 0, speculative_tokens=DRAFTS)
            for n, (cache, ratio) in enumerate(ratios.items())
        ]
        self.layers = [Layer(0, *self.compressors[:2]), Layer(1, self.compressors[2])]
        self.caches = [window, *ratios, *(x.state for x in self.compressors)]
        self.options = {"windows": {window: WINDOW}, "ratios": ratios}
        self.sequences = Sequences(*self.caches, **self.options)
        self.ids = [self.sequences.new(), self.sequences.new()]

    def step(self, *counts, fails=False, is_judged=True):
        """The tokens are drawn anew, so they differ from any that were at their positions."""
        starts = map(self.sequences.length, self.ids)
        spans = [range(start, start + n) for start, n in zip(starts, counts, strict=True)]
        with self.sequences.step(dict(zip(self.ids, counts, strict=True))) as step:
            for layer in self.layers:
                layer.redraw(spans)
                result = step.v4_attend(**layer.call(spans))
                if is_judged:
                    layer.assert_right(result, spans)
            if fails:
                raise Boom

    def fork(self):
        """Sequence 1 becomes a fork of sequence 0."""
        self.sequences.free(self.ids[1])
        self.ids[1] = self.sequences.fork(self.ids[0])
        of_layers = (tensor for layer in self.layers for tensor in (layer.q, layer.keys))
        for tensor in *of_layers, *(y for x in self.compressors for y in (x.kv, x.gates)):
            tensor[1] = tensor[0]


@pytest.fixture
def v4(client):
    return V4(client)


def test_v4_forks_diverge_across_an_entry_of_each_ratio(v4):
    v4.step(126, 0, is_judged=False)
    v4.fork()
    v4.step(1, 3)
    v4.step(3, 1)
    assert len(v4.sequences.block_ids(v4.ids[0])) == 2
    for sequence in v4.ids:
        v4.sequences.free(sequence)
    assert [v4.sequences.free_blocks_in(x) for x in v4.caches] == [12, 6, 6, 6, 3, 3, 3]


@pytest.mark.parametrize("count", [DRAFTS + 1, DRAFTS + 2, 20])
def test_v4_continues_after_a_step_that_failed_when_its_state_had_moved(v4, count):
    v4.step(15, 3, is_judged=False)
    before = snapshot(v4.sequences, *v4.caches)
    with pytest.raises(Boom):
        v4.step(count, 1, fails=True, is_judged=False)
    assert snapshot(v4.sequences, *v4.caches) == before
    v4.step(2, 2)


def test_v4_drops_its_draft_tokens_but_no_more(v4):
    v4.step(14, 0, is_judged=False)
    v4.step(DRAFTS + 1, 0)
    v4.sequences.truncate(a := v4.ids[0], 16)
    before = snapshot(v4.sequences, *v4.caches)
    with pytest.raises(InvalidArgument, match=r"it must be 0, or from 15 to 16, because .*state 0"):
        v4.sequences.truncate(a, 14)
    assert snapshot(v4.sequences, *v4.caches) == before
    v4.sequences.truncate(a, 15)
    v4.step(2, 0)
    v4.sequences.truncate(a, 0)
    v4.step(5, 0)
    v4.sequences.truncate(a, 3)
    v4.step(1, 0)


@pytest.mark.parametrize(("count", "least"), [(1, 15), (DRAFTS + 1, 16), (DRAFTS + 2, 14)])
def test_a_failed_v4_step_limits_truncation_unless_it_worked_on_a_copy(v4, count, least):
    v4.step(16, 0, is_judged=False)
    with pytest.raises(Boom):
        v4.step(count, 0, fails=True, is_judged=False)
    v4.fork()
    for sequence in v4.ids:
        with pytest.raises(InvalidArgument, match=f"from {least} to 16"):
            v4.sequences.truncate(sequence, least - 1)
        v4.sequences.truncate(sequence, least)
    v4.step(1, 1)


def test_v4_needs_a_spare_state_for_each_long_step(v4):
    v4.step(1, 1, is_judged=False)
    with pytest.raises(OutOfBlocks, match="needs 2 more blocks of 'state 0'; 1 are free"):
        v4.step(DRAFTS + 2, DRAFTS + 2)


def test_v4_refuses_what_its_state_cannot_do(v4):
    with pytest.raises(Unsupported, match="fork a sequence to share its prefix"):
        v4.sequences.new([1, 2, 3])
    assert list(v4.sequences) == v4.ids
    with pytest.raises(InvalidArgument, match=r"speculative_tokens is 3; .* from 0 to 2"):
        Sequences(*v4.caches, **v4.options, speculative_tokens=DRAFTS + 1)
    with pytest.raises(InvalidArgument, match=r"ratios has \[\]; .* \[4, 128\]"):
        Sequences(*v4.caches)
