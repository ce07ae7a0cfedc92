"""DeepSeek V3's latent attention, and that of V3.2 and GLM-5, which add an indexer to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mqa_client.families.indexer import IndexCache
from mqa_client.results import AttentionKernel
from mqa_client.sequences import SequenceStep
from mqa_client.transformers.checks import check_choice, check_config
from mqa_client.transformers.pool import Pool

_FORMATS = ("bfloat16", "fp8_656", "fp8_e4m3fn", "fp8_e4m3fnuz")
_LATENT_DIM, _ROPE_DIM = 512, 64

Angles = tuple[Tensor, Tensor]
"""The model's cosines and sines, `[rows, 1, 64]`. Their two halves are equal."""


def _rotate(x: Tensor, angles: Angles, *, interleaved: bool) -> Tensor:
    """RoPE of `[rows, heads, 64]`. The result's order is free, as queries and keys share it."""
    cos, sin = (part[..., : _ROPE_DIM // 2] for part in angles)
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def _matrix(projection: nn.Module, like: Tensor) -> Tensor:
    """The `weight` of a quantised or LoRA projection is not what it multiplies by."""
    if type(projection) is nn.Linear:
        return projection.weight.detach()
    with torch.no_grad():
        matrix: Tensor = projection(torch.eye(_LATENT_DIM).to(like)).T.contiguous()
    return matrix


class _V3Attention:
    """Absorbs W_UK into the queries, so that the cached latents are never expanded."""

    def __init__(self, module: Any) -> None:
        self.module = module
        up = _matrix(module.kv_b_proj, like=module.kv_a_layernorm.weight)
        self.w_uk, w_uv = up.unflatten(0, (module.num_heads, -1)).split(
            [module.qk_nope_head_dim, module.v_head_dim], dim=1
        )
        self.w_uv = w_uv.mT
        self.interleaved = getattr(module.config, "rope_interleave", True)

    def __call__(
        self,
        hidden_states: Tensor,
        position_embeddings: Angles,
        served_step: SequenceStep,
        **_: Any,
    ) -> tuple[Tensor | None, ...]:
        own, x, angles = self.module, hidden_states[:, 0], position_embeddings
        q_latent = own.q_a_layernorm(own.q_a_proj(x)) if own.q_lora_rank else x
        q = (own.q_b_proj if own.q_lora_rank else own.q_proj)(q_latent)
        q_nope, q_rope = q.unflatten(1, (own.num_heads, -1)).tensor_split([-_ROPE_DIM], dim=-1)
        latent, k_rope = own.kv_a_proj_with_mqa(x).tensor_split([-_ROPE_DIM], dim=-1)
        # The key goes as one more head, so that one rotation does both.
        rope = _rotate(
            torch.cat([q_rope, k_rope[:, None]], 1), angles, interleaved=self.interleaved
        )

        q = torch.cat([_by_head(q_nope, self.w_uk), rope[:, :-1]], dim=-1)
        output = q.new_empty(len(q), own.num_heads, _LATENT_DIM)
        call = {
            "layer": own.layer_idx,
            "q": q,
            "keys": torch.cat([own.kv_a_layernorm(latent), rope[:, -1]], dim=-1),
            "softmax_scale": own.scaling,  # It includes YaRN's factor.
            "out": output,
        }
        self.attend(served_step, call, x, q_latent, angles)
        return own.o_proj(_by_head(output, self.w_uv).flatten(1)[:, None]), None

    def attend(
        self, step: SequenceStep, call: dict[str, Any], x: Tensor, q_latent: Tensor, angles: Angles
    ) -> None:
        step.attend(**call)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """`[rows, heads, m]` times `[heads, m, n]`."""
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)


class _V32Attention(_V3Attention):
    interleaved_indexer = False

    def __init__(self, module: Any, index: IndexCache, index_layer: int) -> None:
        super().__init__(module)
        self.index, self.index_layer, self.k = index, index_layer, module.config.index_topk

    def attend(
        self, step: SequenceStep, call: dict[str, Any], x: Tensor, q_latent: Tensor, angles: Angles
    ) -> None:
        if (indexer := self.module.indexer) is None:  # One of GLM's shared layers.
            step.attend(**call, reuse_top_k=self.k)
            return
        q = indexer.wq_b(q_latent).unflatten(1, (indexer.n_heads, -1))
        both = torch.cat([q, indexer.k_norm(indexer.wk(x))[:, None]], dim=1)
        rope = both[..., :_ROPE_DIM]
        rope.copy_(_rotate(rope, angles, interleaved=self.interleaved_indexer))
        # The model also multiplies the scores by positive constants, which change no selection.
        step.select_attend(
            self.index,
            index_layer=self.index_layer,
            index_q=both[:, :-1],
            index_keys=both[:, -1],
            weights=indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype)),
            k=self.k,
            **call,
        )


class _GlmAttention(_V32Attention):
    interleaved_indexer = True

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
        """The third result would be the selection, which stays on the server."""
        return *super().__call__(*args, **kwargs), None


_SPARSE = {"deepseek_v32": _V32Attention, "glm_moe_dsa": _GlmAttention}
MODEL_TYPES = ("deepseek_v3", *_SPARSE)


def adapt(
    decoder: Any, pool: Pool, format: str | None, kernel: AttentionKernel | None
) -> dict[nn.Module, Callable[..., Any]]:
    """Creates the latent cache and any index cache, and returns each attention's `forward`."""
    format, config = format or "bfloat16", decoder.config
    check_choice("format", format, _FORMATS)
    check_choice("kernel", kernel, (None,))
    check_config(config, kv_lora_rank=_LATENT_DIM, qk_rope_head_dim=_ROPE_DIM)
    modules = [layer.self_attn for layer in decoder.layers]
    pool.add_cache(pool.client.create_latent_cache, layers=len(modules), format=format)
    if (sparse := _SPARSE.get(config.model_type)) is None:
        return {module: _V3Attention(module) for module in modules}

    selects = [module.indexer is not None for module in modules]
    index = pool.add_cache(
        pool.client.create_index_cache, layers=sum(selects), head_dim=config.index_head_dim
    )
    return {module: sparse(module, index, sum(selects[:at])) for at, module in enumerate(modules)}
