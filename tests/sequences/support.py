"""Caches in which attention shows which tokens a row saw."""

from itertools import count

import numpy as np

BLOCK = 16
HEAD_DIM = 64
_NAMES = (f"cache-{n}" for n in count())


def kv_cache(client, num_blocks=8, block_size=BLOCK, layers=1):
    sizes = {"layers": layers, "num_blocks": num_blocks, "block_size": block_size}
    shape = {"kv_heads": 1, "head_dim": HEAD_DIM, "dtype": "float16"}
    return client.create_kv_cache(next(_NAMES), **sizes, **shape)


def layer_of(tokens):
    """With these arguments, a row's output is the mean of the one-hot tokens that it sees."""
    values = np.eye(HEAD_DIM, dtype=np.float32)[list(tokens), None]
    return {"layer": 0, "q": 0 * values, "keys": values, "values": values}


def assert_saw(result, contexts, window=None):
    """Each row saw the tokens of its context, or the last `window` of them."""
    seen = [context[-(window or 0) :] for context in map(list, contexts)]
    right = np.reshape([np.bincount(x, minlength=HEAD_DIM) / len(x) for x in seen], (-1, HEAD_DIM))
    # One wrong token in 100 would be off by 1e-2.
    np.testing.assert_allclose(result.output[:, 0], right, rtol=0, atol=1e-3)


def append(sequences, new_tokens):
    """Runs a step that adds these token ids to each sequence."""
    with sequences.step({sequence: len(x) for sequence, x in new_tokens.items()}) as step:
        return step.attend(**layer_of(token for x in new_tokens.values() for token in x))


def started(sequences, tokens):
    append(sequences, {(sequence := sequences.new()): tokens})
    return sequence


def assert_holds(sequences, sequence, tokens, window=None):
    """Looks through a fork, which needs a free block."""
    assert sequences.length(sequence) == len(tokens)
    probe = sequences.fork(sequence)
    assert_saw(append(sequences, {probe: [63]}), [[*tokens, 63]], window)
    sequences.free(probe)


def snapshot(sequences, *caches):
    """All that a refusal must leave as it was."""
    tables = {x: [sequences.block_ids(x, cache) for cache in caches] for x in sequences}
    lengths = {x: sequences.length(x) for x in sequences}
    return tables, lengths, [sequences.free_blocks_in(cache) for cache in caches]


class Boom(Exception):
    """A failure in the caller's own code."""
