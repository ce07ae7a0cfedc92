"""The adapter for DeepSeek V4. The server norms, rotates and compresses what it projects."""

from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from examples.latent.caches import Caches
from mqa_client import Compressor, Indexer, LatentStep


def projected(module: nn.Module, x: Tensor, place: dict[str, Any]) -> Compressor:
    """The inputs of a layer's compressor, or of its indexer's."""
    return Compressor(
        **place,
        kv=module.kv_proj(x),
        gates=module.gate_proj(x),
        ape=module.position_bias,
        norm_weight=module.kv_norm.weight,
    )


class V4Attention(nn.Module):
    def __init__(self, original: nn.Module, frequencies: Tensor) -> None:
        super().__init__()
        self.original, self.frequencies = original, frequencies
        self.entries: dict[str, Any] = {}
        """The `cache`, `state` and `layer` of its compressor, if it has one."""
        self.index: dict[str, Any] = {}
        """The same for its indexer."""

    def forward(self, hidden_states: Tensor, step: LatentStep, **_: Any) -> tuple[Tensor, None]:
        own, x = self.original, hidden_states[:, 0]
        q_latent = own.q_a_norm(own.q_a_proj(x))
        output = step.v4_attend(
            layer=own.layer_idx,
            q=own.q_b_proj(q_latent).unflatten(1, (own.num_heads, -1)),
            keys=own.kv_proj(x),
            norm_weight=own.kv_norm.weight,
            frequencies=self.frequencies,
            sinks=own.sinks,
            window=own.sliding_window,
            softmax_scale=own.scaling,
            norm_eps=own.config.rms_norm_eps,
            compressor=projected(own.compressor, x, self.entries) if self.entries else None,
            indexer=self.indexer(x, q_latent) if self.index else None,
        ).output
        groups = output.reshape(len(x), 1, own.config.o_groups, -1)
        return own.o_b_proj(own.o_a_proj(groups).flatten(2)), None

    def indexer(self, x: Tensor, q_latent: Tensor) -> Indexer:
        own = self.original.compressor.indexer
        return Indexer(
            compressor=projected(own, x, self.index),
            q=own.q_b_proj(q_latent).unflatten(1, (own.num_heads, -1)),
            weights=own.scorer.weights_proj(x),
            k=own.index_topk,
        )


def adapt_v4(model: nn.Module, caches: Caches) -> list[nn.Module]:
    adapters, by_ratio = [], defaultdict(list)
    for layer in model.layers:
        original, rope = layer.self_attn, layer.self_attn.rope_layer_type
        if (factor := getattr(model.rotary_emb, f"{rope}_attention_scaling")) != 1:
            raise NotImplementedError(f"RoPE's attention_factor is {factor}; it must be 1")
        adapters.append(V4Attention(original, getattr(model.rotary_emb, f"{rope}_inv_freq")))
        if original.compressor is not None:
            by_ratio[original.compressor.compress_rate].append(adapters[-1])

    for ratio, group in by_ratio.items():
        size = {"layers": len(group), "ratio": ratio}
        entries = {"cache": caches.latent(**size), "state": caches.state(**size, head_dim=512)}
        for layer, adapter in enumerate(group):
            adapter.entries = entries | {"layer": layer}
        if ratio == 4:
            index = {"cache": caches.index(**size), "state": caches.state(**size, head_dim=128)}
            for layer, adapter in enumerate(group):
                adapter.index = index | {"layer": layer}
    return adapters
