"""A V4 model of random projections, with its caches on a server and its reference."""

from dataclasses import dataclass, replace

import numpy as np
import torch

import mqa_kernels as mqa
from mqa_client import Compressor, Indexer
from mqa_kernels import LatentScoring, RMSNorm, Rotation
from tests.service.latent import HEADS, all_bytes
from tests.support import as_tensor, assert_attention

WINDOW, K, LONGEST = 6, 3, 272
BLOCK_TABLES = np.random.default_rng(0).permutation(2 * 17).reshape(2, 17)
ENTRY_TABLES = np.random.default_rng(1).permutation(2 * 9).reshape(2, 9)
STATE_IDS = [2, 0]
FREQUENCIES = 10_000 ** (-torch.arange(32) / 32)


def bfloat16s(*shape):
    return torch.randn(shape).bfloat16().float()


def spans(first, second, count=1):
    return range(first, first + count), range(second, second + count)


def batch_of(spans):
    """Each sequence's new tokens are a range of positions."""
    slots = [
        table[p // 16] * 16 + p % 16
        for table, span in zip(BLOCK_TABLES, spans, strict=True)
        for p in span
    ]
    first_blocks = np.array([[(span.start + 1 - WINDOW) // 16] for span in spans])
    tables = np.where(np.arange(17) < first_blocks, -1, BLOCK_TABLES)  # These have left the window.
    batch = {"block_tables": tables, "context_lens": [span.stop for span in spans]}
    if len(spans[0]) != len(spans[1]):
        batch["cu_seqlens_q"] = np.cumsum([0, *map(len, spans)])
    return batch | {"slots": slots, "entry_tables": ENTRY_TABLES, "state_ids": STATE_IDS}


def rotation(positions):
    return Rotation(torch.as_tensor(positions), FREQUENCIES)


def new_rows(tensor, spans):
    return torch.cat([own[span.start : span.stop] for own, span in zip(tensor, spans, strict=True)])


def compressor(client, name, cache, ratio, layer, **state):
    """It holds the projections of two whole sequences."""
    head_dim = cache.info.spec.head_dim
    state = client.create_compressor_cache(
        name, layers=cache.info.layers, num_blocks=3, ratio=ratio, head_dim=head_dim, **state
    )
    width = head_dim * (2 if ratio == 4 else 1)
    kv, gates = bfloat16s(2, 2, LONGEST, width)
    weights = {"norm_weight": torch.rand(head_dim) + 0.5, "ape": torch.randn(ratio, width)}
    return Compressor(cache=cache, state=state, layer=layer, kv=kv, gates=gates, **weights)


def entries_of(whole, sequence, length, eps, hadamard=False):
    return mqa.reference_compress(
        whole.kv[sequence, :length],
        whole.gates[sequence, :length],
        ratio=whole.state.info.spec.ratio,
        rotation=rotation(range(length)),
        norm=RMSNorm(whole.norm_weight, eps),
        ape=whole.ape,
        hadamard=hadamard,
    )


@dataclass
class Layer:
    """Its tensors are those of two whole sequences."""

    number: int
    compressor: Compressor | None = None
    indexer: Compressor | None = None
    hadamard: bool = False
    eps: float = 1e-6

    def __post_init__(self):
        self.q, self.keys = bfloat16s(2, LONGEST, HEADS, 512), bfloat16s(2, LONGEST, 512)
        self.index_q, self.weights = bfloat16s(2, LONGEST, 8, 128), torch.rand(2, LONGEST, 8)
        self.norm_weight, self.sinks = torch.rand(512) + 0.5, torch.randn(HEADS)

    def call(self, spans):
        def new(whole):
            return replace(whole, kv=new_rows(whole.kv, spans), gates=new_rows(whole.gates, spans))

        call = {"layer": self.number, "norm_weight": self.norm_weight, "sinks": self.sinks}
        call |= {"q": new_rows(self.q, spans), "keys": new_rows(self.keys, spans)}
        call |= {"frequencies": FREQUENCIES, "window": WINDOW, "return_lse": True}
        if self.eps != Layer.eps:
            call["norm_eps"] = self.eps
        if self.compressor:
            call["compressor"] = new(self.compressor)
        if self.indexer:
            q, weights = new_rows(self.index_q, spans), new_rows(self.weights, spans)
            call["indexer"] = Indexer(
                compressor=new(self.indexer), q=q, weights=weights, k=K, hadamard=self.hadamard
            )
            call["return_indices"] = True
        return call

    def redraw(self, spans):
        """Other tokens take the place of these, as after a draft is rejected."""
        tensors = [self.q, self.keys]
        for whole in filter(None, (self.compressor, self.indexer)):
            tensors += whole.kv, whole.gates
        for tensor in tensors:
            for own, span in zip(tensor, spans, strict=True):
                own[span.start : span.stop] = bfloat16s(len(span), *own.shape[1:])

    def assert_right(self, result, spans):
        rows = [(sequence, p) for sequence, span in enumerate(spans) for p in span]
        for row, (sequence, p) in enumerate(rows):
            recent = range(max(0, p + 1 - WINDOW), p + 1)
            keys = self.keys[sequence, recent]
            keys = mqa.reference_rotate(
                keys, rotation(recent), norm=RMSNorm(self.norm_weight, self.eps)
            )
            if self.compressor:
                entries = entries_of(self.compressor, sequence, p + 1, self.eps)
                if self.indexer:
                    chosen = np.asarray(result.indices[row])
                    self._assert_best(chosen, sequence, p)
                    entries = entries[chosen[chosen >= 0]]
                keys = torch.cat([keys, entries])
            q = mqa.reference_rotate(
                self.q[sequence, [p]], rotation([p]), norm=RMSNorm(eps=self.eps)
            )
            scoring = LatentScoring(softmax_scale=512**-0.5, sinks=self.sinks)
            right = mqa.reference_latent(q, [keys], scoring)
            output = mqa.reference_rotate(right.output, rotation([p]), inverse=True)
            # The cache rounds keys to bfloat16, which the reference does not.
            assert_attention(result.output[row], output[0], tolerance=1e-2)
            torch.testing.assert_close(as_tensor(result.lse[row]), right.lse[0], rtol=0, atol=2e-2)

    def _assert_best(self, chosen, sequence, p):
        """As far as FP8 can tell the entries apart."""
        keys = entries_of(self.indexer, sequence, p + 1, self.eps, self.hadamard)
        q = mqa.reference_rotate(self.index_q[sequence, [p]], rotation([p]), hadamard=self.hadamard)
        logits = self.weights[sequence, p].double() @ (q[0] @ keys.T).relu()
        assert (chosen >= 0).sum() == min(K, len(keys))
        if len(keys):
            least = logits.topk(min(K, len(keys))).values[-1]
            assert logits[chosen[chosen >= 0]].min() >= least - 0.05 * logits.max()


class Model:
    """Layers of ratio 0, 4, 128 and 4. No cache has the same layer number or size as another."""

    def __init__(self, client, hadamard=False, **state):
        def latent(name, layers, num_blocks, block_size):
            sizes = {"layers": layers, "num_blocks": num_blocks, "block_size": block_size}
            return client.create_latent_cache(name, format="bfloat16_512", **sizes)

        self.window = latent("window", 4, 34, 16)
        fours, many = latent("fours", 2, 18, 8), latent("many", 2, 19, 2)
        index = client.create_index_cache("index", layers=2, num_blocks=20, block_size=8)
        first = compressor(client, "fours state", fours, 4, 1, **state)
        first_index = compressor(client, "index state", index, 4, 0, **state)
        second, second_index = (
            replace(x, layer=1 - x.layer, kv=x.gates.clone(), gates=x.kv.clone(), ape=-x.ape)
            for x in (first, first_index)
        )
        heavy = compressor(client, "many state", many, 128, 1, **state)
        self.layers = [
            Layer(0),
            Layer(1, first, first_index, hadamard),
            Layer(2, heavy),
            Layer(3, second, second_index, hadamard),
        ]
        owners = first, first_index, heavy
        self.caches = [self.window, *(cache for x in owners for cache in (x.cache, x.state))]

    def run(self, spans, window=None, is_judged=True):
        with (window or self.window).step(**batch_of(spans)) as step:
            results = [step.v4_attend(**layer.call(spans)) for layer in self.layers]
        for layer, result in zip(self.layers * is_judged, results, strict=False):
            layer.assert_right(result, spans)
        return results

    def contents(self):
        return all_bytes(*self.caches)
