"""Small models with the real head sizes, and random weights under which a fault shows."""

from copy import deepcopy
from typing import Any

from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

SCORE_STD = 2.0
"""Of the attention's scores. As transformers initialises a model, its attention is uniform."""

_COMMON = {
    "vocab_size": 256,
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
CONFIGS = {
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
    settings = deepcopy(_COMMON | CONFIGS[model_type] | changes)  # A config edits its dicts.
    config = AutoConfig.for_model(model_type, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.eval().requires_grad_(False).model.embed_tokens.weight.normal_()
    for layer in model.model.layers:
        _sharpen(layer.self_attn)
    return model


def _sharpen(attention: nn.Module) -> None:
    """Gives every projection outputs of about unit size, and leaves no weight at 0 or 1."""
    for name, weight in attention.named_parameters():
        if name == "sinks":
            weight.uniform_(3, 6)
        elif name.endswith("bias"):
            weight.normal_(std=0.5)
        elif weight.ndim == 1:
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(std=weight.shape[1] ** -0.5)
    if hasattr(attention, "kv_b_proj"):
        q_proj = attention.q_b_proj if attention.q_lora_rank else attention.q_proj
        q_proj.weight *= SCORE_STD / (attention.scaling * attention.qk_head_dim**0.5)
    else:  # V4 norms its queries, so the size of the scores comes from the keys.
        for module in filter(None, (attention, attention.compressor)):
            module.kv_norm.weight *= SCORE_STD
        attention.o_b_proj.weight /= SCORE_STD
