"""An engine's decode loop, in one captured graph: `python -m examples.decode_graph`.

Each layer writes a token's keys, selects with the indexer and attends. Sequences grow, finish and
arrive while the graph stays the same: a step only copies new values into the graph's tensors.
On a CPU the same code runs without a graph.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

import mqa_kernels as mqa

BATCH, LAYERS, BLOCK, MAX_BLOCKS, HEADS, K = 8, 3, 64, 32, 16, 128
INDEX = mqa.IndexLayout(block_size=BLOCK)
KV = mqa.KVLayout(kv_heads=2, head_dim=64, block_size=BLOCK, dtype=torch.float8_e4m3fn)
NUM_BLOCKS = BATCH * MAX_BLOCKS


class Layer(NamedTuple):
    index: mqa.IndexCache
    kv: mqa.KVCache
    # What the model's projections would produce, for one token of each sequence.
    index_q: torch.Tensor
    weights: torch.Tensor
    index_keys: torch.Tensor
    q: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    descale: torch.Tensor

    @classmethod
    def on(cls, device: str) -> "Layer":
        shapes = [(HEADS, 128), (HEADS,), (128,), (HEADS, 64), (2, 64), (2, 64)]
        caches = (
            mqa.IndexCache.zeros(INDEX, NUM_BLOCKS, device),
            mqa.KVCache.zeros(KV, NUM_BLOCKS, device),
        )
        inputs = [torch.zeros(BATCH, *shape, device=device) for shape in shapes]
        return cls(*caches, *inputs, torch.ones((), device=device))  # type: ignore[call-arg]


class Engine:
    def __init__(self, device: str) -> None:
        self.layers = [Layer.on(device) for _ in range(LAYERS)]
        self.tables = torch.full((BATCH, MAX_BLOCKS), -1, dtype=torch.int32, device=device)
        self.lens = torch.zeros(BATCH, dtype=torch.int32, device=device)
        self.slots = torch.full((BATCH,), -1, dtype=torch.int64, device=device)
        rows = mqa.DeviceRows.decode(self.tables, self.lens)
        self.select_plan = mqa.plan_select(self.layers[0].index, rows, heads=HEADS, k=K)
        self.attention_plan = mqa.plan_attention(self.layers[0].kv, rows, heads=HEADS)
        self.results: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each layer's chosen keys and attention output."""
        self.step: Callable[[], None] = self._forward
        self._forward()  # Kernels must compile before the capture.
        if device != "cpu":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self._forward()
            self.step = graph.replay

    def _forward(self) -> None:
        self.select_plan.update()
        self.attention_plan.update()
        slots, self.results = mqa.DeviceSlots(self.slots), []
        for layer in self.layers:
            scale = layer.descale
            mqa.write_index_keys(layer.index, layer.index_keys, slots)
            mqa.write_kv(
                layer.kv, layer.keys, layer.values, slots, k_descale=scale, v_descale=scale
            )
            chosen = mqa.select(layer.index_q, layer.weights, layer.index, self.select_plan)
            scoring = mqa.Scoring(k_descale=scale, v_descale=scale)
            attended = mqa.attend(layer.q, layer.kv, self.attention_plan, scoring)
            self.results.append((chosen.indices, attended.output))


def decode(engine: Engine, steps: int) -> Iterator[None]:
    """Plays the scheduler, and yields after each step. A free place in the batch has length 0."""
    dice = np.random.default_rng(0)
    tables, lens = np.full((BATCH, MAX_BLOCKS), -1), np.zeros(BATCH, int)
    for _ in range(steps):
        finished = (dice.random(BATCH) < 0.04) | (lens == MAX_BLOCKS * BLOCK)
        tables[finished], lens[finished] = -1, 0
        lens += lens > 0
        for place in np.flatnonzero((lens == 0) & (dice.random(BATCH) < 0.3)):
            lens[place] = dice.choice([1, 60, 1900])
        missing = (np.arange(MAX_BLOCKS) * BLOCK < lens[:, None]) & (tables < 0)
        tables[missing] = dice.permutation(np.setdiff1d(range(NUM_BLOCKS), tables))[: missing.sum()]
        block, token = np.divmod(lens - 1, BLOCK)
        slots = np.where(lens > 0, tables[range(BATCH), block] * BLOCK + token, -1)

        for tensor, values in ((engine.tables, tables), (engine.lens, lens), (engine.slots, slots)):
            tensor.copy_(torch.from_numpy(values))
        for layer in engine.layers:
            for tensor in (
                layer.index_q,
                layer.weights,
                layer.index_keys,
                layer.q,
                layer.keys,
                layer.values,
            ):
                tensor.normal_()
            layer.descale.uniform_(0.5, 2)
        engine.step()
        yield


def fill_with_prompts(engine: Engine) -> None:
    """Random keys everywhere stand for the prompts that new sequences arrive with."""
    slots = range(NUM_BLOCKS * BLOCK)
    for layer in engine.layers:
        keys = torch.randn(len(slots), 2, 64, device=engine.lens.device)
        mqa.write_index_keys(layer.index, keys.flatten(1), slots)
        mqa.write_kv(layer.kv, keys, torch.randn_like(keys), slots)


if __name__ == "__main__":
    engine = Engine("cuda" if torch.cuda.is_available() else "cpu")
    fill_with_prompts(engine)
    for _ in decode(engine, steps=20):
        print("lengths", engine.lens.tolist())
    engine.attention_plan.check()  # The only call here that waits in order to validate.
