"""Adapters for DeepSeek V3, and for V3.2 and GLM-5, which add an indexer to its attention."""

from typing import Any

import torch
from torch import Tensor, nn

from examples.latent.caches import Caches
from mqa_client import IndexCache, LatentStep

ROPE_DIM = 64

Angles = tuple[Tensor, Tensor]
"""The model's cosines and sines, `[rows, 1, 64]`. Their two halves are equal."""


def rotate(x: Tensor, angles: Angles, *, interleaved: bool) -> Tensor:
    """RoPE of `[rows, heads, 64]`. The result's order is free, as queries and keys share it."""
    cos, sin = (part[..., : ROPE_DIM // 2] for part in angles)
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


class V3Attention(nn.Module):
    """Absorbs W_UK into the queries, so that the cached latents are never expanded."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.original = original

    def forward(
        self, hidden_states: Tensor, position_embeddings: Angles, step: LatentStep, **_: Any
    ) -> tuple[Tensor | None, ...]:
        own, x, angles = self.original, hidden_states[:, 0], position_embeddings
        w_uk, w_uv = own.kv_b_proj.weight.unflatten(0, (own.num_heads, -1)).split(
            [own.qk_nope_head_dim, own.v_head_dim], dim=1
        )
        q_latent = own.q_a_layernorm(own.q_a_proj(x)) if own.q_lora_rank else x
        q = (own.q_b_proj if own.q_lora_rank else own.q_proj)(q_latent)
        q_nope, q_rope = q.unflatten(1, (own.num_heads, -1)).tensor_split([-ROPE_DIM], dim=-1)
        latent, k_rope = own.kv_a_proj_with_mqa(x).tensor_split([-ROPE_DIM], dim=-1)

        interleaved = getattr(own.config, "rope_interleave", True)
        q_rope = rotate(q_rope, angles, interleaved=interleaved)
        k_rope = rotate(k_rope[:, None], angles, interleaved=interleaved)[:, 0]
        attention = {
            "layer": own.layer_idx,
            "q": torch.cat([torch.einsum("rhn,hnl->rhl", q_nope, w_uk), q_rope], dim=-1),
            "keys": torch.cat([own.kv_a_layernorm(latent), k_rope], dim=-1),
            "softmax_scale": own.scaling,  # It includes YaRN's factor.
        }
        output = self.attend(step, attention, x, q_latent, angles)
        return own.o_proj(torch.einsum("rhl,hvl->rhv", output, w_uv).flatten(1)[:, None]), None

    def attend(self, step: LatentStep, attention: dict[str, Any], *_: Any) -> Tensor:
        return step.attend(**attention).output


class V32Attention(V3Attention):
    interleaved_indexer = False

    def __init__(self, original: nn.Module, index: IndexCache, index_layer: int) -> None:
        super().__init__(original)
        self.index, self.index_layer = index, index_layer

    def attend(
        self,
        step: LatentStep,
        attention: dict[str, Any],
        x: Tensor,
        q_latent: Tensor,
        angles: Angles,
    ) -> Tensor:
        indexer, k = self.original.indexer, self.original.config.index_topk
        if indexer is None:  # One of GLM's shared layers.
            return step.attend(**attention, reuse_top_k=k).output

        def rotated(vectors: Tensor) -> Tensor:
            rope, rest = vectors.tensor_split([ROPE_DIM], dim=-1)
            return torch.cat([rotate(rope, angles, interleaved=self.interleaved_indexer), rest], -1)

        # The model also multiplies the scores by positive constants, which change no selection.
        return step.select_attend(
            self.index,
            index_layer=self.index_layer,
            index_q=rotated(indexer.wq_b(q_latent).unflatten(1, (indexer.n_heads, -1))),
            index_keys=rotated(indexer.k_norm(indexer.wk(x))[:, None])[:, 0],
            weights=indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype)),
            k=k,
            **attention,
        ).output


class GlmAttention(V32Attention):
    interleaved_indexer = True

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
        """The third result would be the selection, which stays on the server."""
        return *super().forward(*args, **kwargs), None


def adapt_v3(model: nn.Module, caches: Caches) -> list[nn.Module]:
    return [V3Attention(layer.self_attn) for layer in model.layers]


def adapt_v32(
    model: nn.Module, caches: Caches, adapter: type[V32Attention] = V32Attention
) -> list[nn.Module]:
    originals = [layer.self_attn for layer in model.layers]
    selects = [original.indexer is not None for original in originals]
    index = caches.index(layers=sum(selects))
    return [adapter(original, index, sum(selects[:at])) for at, original in enumerate(originals)]


def adapt_glm(model: nn.Module, caches: Caches) -> list[nn.Module]:
    return adapt_v32(model, caches, GlmAttention)
