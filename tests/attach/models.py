"""Small models with the real head sizes, and random weights under which a fault shows."""

from copy import deepcopy
from typing import Any

import pytest
import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedModel

SCORE_STD = 2.0
"""Of the attention's scores. As transformers initialises a model, its attention is uniform."""
VOCABULARY, WINDOW = 256, 6

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
_KV = {
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "tie_word_embeddings": False,  # Or a random model repeats its last token.
}
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
# Every token uses every expert, so that rounding cannot flip a routing decision.
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
KV_CONFIGS = {
    "llama": {},
    "granite": {"attention_multiplier": 0.15},
    "olmo2": {},
    "mistral": {"sliding_window": WINDOW},
    "mixtral": _EXPERTS,
    "phi3": {"sliding_window": WINDOW},
    "qwen2": _ALTERNATING | {"use_sliding_window": True},
    "qwen3": _ALTERNATING | {"use_sliding_window": True},
    "qwen3_moe": {
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
    },
    "gemma": {},
    "gemma2": _ALTERNATING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24},
    "gemma3_text": _ALTERNATING | {"query_pre_attn_scalar": 96},
    "gpt_oss": _ALTERNATING | _EXPERTS,
}

_LATENT = {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 16,
    "q_lora_rank": 32,
    # The first layers route by token or not at all, so rounding cannot change an expert.
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
}
_V3 = {"num_key_value_heads": 16, "intermediate_size": 64}
_V3_YARN = {
    "rope_type": "yarn",
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_V4_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536}
LATENT_CONFIGS = {
    "deepseek_v3": _V3 | {"rope_parameters": _V3_YARN},
    "deepseek_v32": _V3 | {"rope_parameters": _V3_YARN, "index_topk": 16},
    "glm_moe_dsa": _V3 | {"index_topk": 16, "index_topk_pattern": "FSF"},
    "deepseek_v4": {
        "rope_parameters": _V4_YARN,
        "index_topk": 16,
        "o_lora_rank": 16,
        "compress_ratios": [0, 4, 128],
    },
}


def random_model(model_type: str, **changes: Any) -> PreTrainedModel:
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {model_type}")
    is_kv = model_type in KV_CONFIGS
    own = _KV | KV_CONFIGS[model_type] if is_kv else _LATENT | LATENT_CONFIGS[model_type]
    settings = deepcopy(_TOKENS | own | changes)  # A config edits its dicts.
    config = AutoConfig.for_model(model_type, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    embedding = model.eval().requires_grad_(False).model.embed_tokens
    embedding.weight.normal_(std=1 / float(getattr(embedding, "embed_scale", 1)))  # Gemma has one.
    for layer in model.model.layers:
        _sharpen(layer.self_attn)
    return model


def left_padded(*lengths: int) -> dict[str, torch.Tensor]:
    """Random prompts, as a tokenizer returns them."""
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    tokens = torch.randint(1, VOCABULARY, mask.shape) * mask
    return {"input_ids": tokens, "attention_mask": mask.long()}


def _sharpen(attention: nn.Module) -> None:
    """Gives every projection outputs of about unit size, and leaves no weight at 0 or 1."""
    for name, weight in attention.named_parameters():
        if name == "sinks":
            weight.uniform_(*(3, 6) if hasattr(attention, "compressor") else (1, 4))
        elif name.endswith("bias"):
            weight.normal_(std=0.5)
        elif weight.ndim == 1:
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(std=weight.shape[1] ** -0.5)
    if hasattr(attention, "kv_b_proj"):
        q_proj = attention.q_b_proj if attention.q_lora_rank else attention.q_proj
        q_proj.weight *= SCORE_STD / (attention.scaling * attention.qk_head_dim**0.5)
    elif hasattr(attention, "compressor"):
        # V4 norms its queries, so the size of the scores comes from the keys.
        for module in filter(None, (attention, attention.compressor)):
            module.kv_norm.weight *= SCORE_STD
        attention.o_b_proj.weight /= SCORE_STD
