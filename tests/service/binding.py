"""Steps and layers for the tests of bound calls, with twin caches to compare them with."""

from dataclasses import fields

import numpy as np
import torch

LAYERS = 6
LINKS = [False, True, "tcp"]


def normal(*shape):
    return torch.randn(shape).numpy()


def twins(create, **options):
    return [create(name, layers=LAYERS, num_blocks=8, **options) for name in ("bound", "unary")]


BINDINGS = {"logits": 5, "select": 3, "attend": 2}
"""The most that `steps` needs: logits grow wider at each, and select on a GPU gains tiles."""


def steps():
    """Two sequences grow past a block's end. The second is padding at first."""
    for length in (62, 63, 64, 65, 66):
        other = max(0, length - 63)
        slots = [
            [3, 1][(length - 1) // 64] * 64 + (length - 1) % 64,
            5 * 64 + other - 1 if other else -1,
        ]
        yield {"block_tables": [[3, 1], [5, -1]], "context_lens": [length, other], "slots": slots}


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    for field in fields(expected):
        if field.name != "timings":
            values = getattr(actual, field.name), getattr(expected, field.name)
            np.testing.assert_array_equal(*values, strict=True, err_msg=field.name)
    assert actual.timings.kernel > 0


def layer_of(operation, layer):
    if operation == "attend":
        tensors = {"q": normal(2, 8, 64), "keys": normal(2, 2, 64), "values": normal(2, 2, 64)}
        scales = {
            "k_descale": 0.1 * (layer + 1),
            "v_descale": np.float32(layer + 0.5),
            "softcap": 9,
        }
        return tensors | scales | {"sinks": normal(8), "return_lse": True, "window": 40}
    call = {
        "q": torch.randn(2, 8, 128).bfloat16(),
        "weights": normal(8, 2).T,
        "keys": normal(2, 128),
    }
    call["weights"][0, 0] = np.nan if layer == 3 else 1
    return call | (
        {"k": 5, "return_scores": True, "return_slots": True} if operation == "select" else {}
    )


def caches_for(client, operation):
    if operation == "attend":
        return twins(
            client.create_kv_cache, kv_heads=2, head_dim=64, block_size=64, dtype="fp8_e4m3fn"
        )
    return twins(client.create_index_cache)


def opened_with(client, cache):
    is_kv = hasattr(cache, "attend")
    return (client.kv_cache if is_kv else client.index_cache)(cache.info.name)


def forget_bindings(step):
    """Gives the step's bound calls numbers that the server does not know."""
    for bound in (bound for same in step._bound.values() for bound in same):
        bound.link.bindings[bound.number + 5] = bound
        bound.number += 5
