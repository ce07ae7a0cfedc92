"""Models with a KV cache. They keep their attention modules, which call the function below."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from mqa_client.errors import MqaError
from mqa_client.families.attention import KVCache
from mqa_client.results import AttentionKernel
from mqa_client.sequences import SequenceStep
from mqa_client.transformers.checks import check_choice
from mqa_client.transformers.pool import Pool
from mqa_client.wire.tensors import Array

IMPLEMENTATION = "mqa_server"
"""It has no mask function, so transformers builds no masks for it."""

_WINDOW_IN_CONFIG = ("mistral", "mixtral", "phi3")
MODEL_TYPES = (
    *("llama", "granite", "olmo2", *_WINDOW_IN_CONFIG),
    *("qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text", "gpt_oss"),
)
"""A list, because no flag says that a model mixes its tokens nowhere but in attention."""
_FORMATS = ("bfloat16", "float16", "fp8_e4m3fn", "fp8_e4m3fnuz")


@dataclass(frozen=True)
class _Layer:
    cache: KVCache
    index: int
    """In its cache."""
    decode_kernel: AttentionKernel | None
    sinks: Array | None


def adapt(
    decoder: Any, pool: Pool, format: str | None, kernel: AttentionKernel | None
) -> dict[nn.Module, Callable[..., Any]]:
    """Creates a cache for each size of window, and returns each attention module's `forward`."""
    format = format or ("float16" if decoder.dtype == torch.float16 else "bfloat16")
    check_choice("format", format, _FORMATS)
    check_choice("kernel", kernel, (None, *get_args(AttentionKernel)))
    config, is_fp8 = decoder.config, format.startswith("fp8")
    by_window = defaultdict(list)
    for layer in decoder.layers:
        owner = config if config.model_type in _WINDOW_IN_CONFIG else layer.self_attn
        by_window[getattr(owner, "sliding_window", None)].append(layer.self_attn)

    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for window, modules in by_window.items():
        cache = pool.add_cache(
            pool.client.create_kv_cache,
            layers=len(modules),
            window=window,
            block_tokens=128 if is_fp8 else 64,
            kv_heads=config.num_key_value_heads,
            head_dim=modules[0].head_dim,
            dtype=format,
            layout="shuffled",
            token_scales=is_fp8,  # They need no calibration, and no key saturates.
        )
        for index, module in enumerate(modules):
            sinks = on_host(module.sinks) if hasattr(module, "sinks") else None
            served_layer = _Layer(cache, index, kernel, sinks)
            forwards[module] = partial(module.forward, served_layer=served_layer)
    return forwards


def on_host(weight: Tensor) -> Array:
    """A weight that travels with each call is copied from the GPU only once."""
    return weight.detach().float().cpu().numpy()


def _attend(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    scaling: float,
    softcap: float | None = None,
    served_layer: _Layer | None = None,
    served_step: SequenceStep | None = None,
    is_decode: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes `[rows, heads, 1, head_dim]`, and returns `[rows, 1, heads, head_dim]`."""
    if served_layer is None or served_step is None:
        raise MqaError("this model shares its config with an attached one; give it a copy")
    q = query.squeeze(2)
    result = served_step[served_layer.cache].attend(
        layer=served_layer.index,
        q=q,
        keys=key.squeeze(2),
        values=value.squeeze(2),
        softmax_scale=scaling,
        softcap=softcap,
        sinks=served_layer.sinks,
        kernel=served_layer.decode_kernel if is_decode else "unified",
        out=q.new_empty(q.shape),  # So the result is a tensor, whatever the client's `tensors`.
    )
    return result.output.unsqueeze(1), None


AttentionInterface.register(IMPLEMENTATION, _attend)
