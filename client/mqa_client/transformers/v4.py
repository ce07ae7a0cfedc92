"""DeepSeek V4's attention. The model projects, and the server norms, rotates and compresses."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from mqa_client.calls.v4 import Compressor, Indexer
from mqa_client.handles import Resident
from mqa_client.results import AttentionKernel
from mqa_client.sequences import SequenceStep
from mqa_client.transformers.checks import check_choice, check_config
from mqa_client.transformers.kv import on_host
from mqa_client.transformers.pool import Pool

MODEL_TYPES = ("deepseek_v4",)
_FORMATS = ("bfloat16_512", "fp8_584", "fp8_584_fnuz")
_HEAD_DIM, _INDEX_HEAD_DIM, _ROPE_DIM = 512, 128, 64
_BLOCK_TOKENS = 256
"""A block of entries covers this many tokens at every ratio, so that they share one table."""


class _Compression:
    """The compressor of a layer, or of its indexer, and where it stores its entries."""

    def __init__(self, module: Any, cache: Resident, state: Resident, layer: int) -> None:
        self.module, self.cache, self.state, self.layer = module, cache, state, layer
        self.norm_weight = on_host(module.kv_norm.weight)

    def project(self, x: Tensor) -> Compressor:
        return Compressor(
            cache=self.cache,
            state=self.state,
            layer=self.layer,
            kv=self.module.kv_proj(x),
            gates=self.module.gate_proj(x),
            ape=self.module.position_bias,
            norm_weight=self.norm_weight,
        )


class _V4Attention:
    def __init__(self, module: Any, rotary: nn.Module) -> None:
        rope = module.rope_layer_type
        if (factor := getattr(rotary, f"{rope}_attention_scaling")) != 1:
            raise NotImplementedError(f"RoPE's attention_factor is {factor}; it must be 1")
        self.module = module
        self.entries: _Compression | None = None
        self.index: _Compression | None = None
        self.constants = {
            "layer": module.layer_idx,
            "norm_weight": on_host(module.kv_norm.weight),
            "frequencies": on_host(getattr(rotary, f"{rope}_inv_freq")),
            "sinks": on_host(module.sinks),
            "softmax_scale": module.scaling,
            "norm_eps": module.config.rms_norm_eps,
        }

    def __call__(
        self, hidden_states: Tensor, served_step: SequenceStep, **_: Any
    ) -> tuple[Tensor, None]:
        own, x = self.module, hidden_states[:, 0]
        q_latent = own.q_a_norm(own.q_a_proj(x))
        q = own.q_b_proj(q_latent).unflatten(1, (own.num_heads, -1))
        output = served_step.v4_attend(
            q=q,
            keys=own.kv_proj(x),
            compressor=self.entries and self.entries.project(x),
            indexer=self.index and _indexer(self.index, x, q_latent),
            out=q.new_empty(q.shape),
            **self.constants,
        ).output
        groups = output.reshape(len(x), 1, own.config.o_groups, -1)
        return own.o_b_proj(own.o_a_proj(groups).flatten(2)), None


def _indexer(index: _Compression, x: Tensor, q_latent: Tensor) -> Indexer:
    own = index.module
    return Indexer(
        compressor=index.project(x),
        q=own.q_b_proj(q_latent).unflatten(1, (own.num_heads, -1)),
        weights=own.scorer.weights_proj(x),
        k=own.index_topk,
    )


def adapt(
    decoder: Any, pool: Pool, format: str | None, kernel: AttentionKernel | None
) -> dict[nn.Module, Callable[..., Any]]:
    """Creates the window's cache and each ratio's, and returns each attention's `forward`."""
    format, config, client = format or "bfloat16_512", decoder.config, pool.client
    check_choice("format", format, _FORMATS)
    check_choice("kernel", kernel, (None,))
    check_config(
        config, head_dim=_HEAD_DIM, index_head_dim=_INDEX_HEAD_DIM, qk_rope_head_dim=_ROPE_DIM
    )
    layers = [_V4Attention(layer.self_attn, decoder.rotary_emb) for layer in decoder.layers]
    pool.add_cache(
        client.create_latent_cache, layers=len(layers), window=config.sliding_window, format=format
    )

    by_ratio = defaultdict(list)
    for layer in layers:
        if layer.module.compressor is not None:
            by_ratio[layer.module.compressor.compress_rate].append(layer)
    for ratio, group in by_ratio.items():
        size: dict[str, Any] = {"layers": len(group), "ratio": ratio}
        paged = size | {"block_tokens": _BLOCK_TOKENS}
        entries = pool.add_cache(client.create_latent_cache, **paged, format=format)
        state = pool.add_state(**size, head_dim=_HEAD_DIM)
        for at, layer in enumerate(group):
            layer.entries = _Compression(layer.module.compressor, entries, state, at)
        if ratio == 4:
            index = pool.add_cache(client.create_index_cache, **paged)
            state = pool.add_state(**size, head_dim=_INDEX_HEAD_DIM)
            for at, layer in enumerate(group):
                layer.index = _Compression(layer.module.compressor.indexer, index, state, at)
    return {layer.module: layer for layer in layers}
