"""A Llama-style model with random weights, in NumPy. Put your own in its place."""

import numpy as np


def rms_norm(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6)


class Model:
    """All but attention, which the server does between `before_attention` and `after_attention`."""

    vocabulary, heads, kv_heads, head_dim = 512, 4, 2, 64

    def __init__(self, layers: int) -> None:
        random, width = np.random.default_rng(0), self.heads * self.head_dim

        def weights(*shape: int) -> np.ndarray:
            return random.standard_normal(shape, np.float32) * shape[-2] ** -0.5

        self.layers = layers
        self.embeddings = rms_norm(weights(self.vocabulary, width))
        self.qkv = weights(layers, width, (self.heads + 2 * self.kv_heads) * self.head_dim)
        self.output = weights(layers, width, width)
        self.gate_up = weights(layers, width, 4 * width)
        self.down = weights(layers, 2 * width, width)
        self.lm_head = weights(width, self.vocabulary)

    def before_attention(
        self, layer: int, x: np.ndarray, positions: np.ndarray
    ) -> dict[str, np.ndarray]:
        projected = (rms_norm(x) @ self.qkv[layer]).reshape(len(x), -1, self.head_dim)
        q, keys, values = np.split(projected, [self.heads, self.heads + self.kv_heads], axis=1)
        # Sharp attention, as in a trained model: the next token then depends on single keys.
        q = 3 * q
        return {"q": rope(q, positions), "keys": rope(keys, positions), "values": values}

    def after_attention(self, layer: int, x: np.ndarray, attended: np.ndarray) -> np.ndarray:
        x = x + attended.reshape(x.shape) @ self.output[layer]
        gate, up = np.split(rms_norm(x) @ self.gate_up[layer], 2, axis=1)
        return x + (gate / (1 + np.exp(-gate)) * up) @ self.down[layer]

    def logits(self, x: np.ndarray) -> np.ndarray:
        return rms_norm(x) @ self.lm_head


def rope(x: np.ndarray, positions: np.ndarray) -> np.ndarray:
    first, second = np.split(x, 2, axis=-1)
    angles = positions[:, None, None] * 10_000 ** -np.linspace(0, 1, first.shape[-1], False)
    cos, sin = np.cos(angles, dtype=x.dtype), np.sin(angles, dtype=x.dtype)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
