"""Refuses the settings under which an attached model would differ from the local one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mqa_client.errors import InvalidArgument
from mqa_client.wire.tensors import Array

_LENGTH_DEPENDENT_ROPE = {"dynamic", "longrope"}
"""Their frequencies follow the longest position of a pass, so chunking would change them."""
_HARMLESS_OPTIONS = {"num_items_in_batch", "shift_labels", "ignore_index", "token_type_ids"}
"""transformers hands these to the decoder, which does not read them."""


def check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        allowed = " or ".join(map(repr, choices))
        raise InvalidArgument(f"{name} is {value!r}; for this model it must be {allowed}")


def check_config(config: Any, **required: object) -> None:
    for name, wanted in required.items():
        if (value := getattr(config, name)) != wanted:
            raise NotImplementedError(f"config.{name} is {value}; it must be {wanted}")


def check_decoder(decoder: Any) -> None:
    is_causal = all(layer.self_attn.is_causal for layer in decoder.layers)
    if not (is_causal and getattr(decoder.config, "is_causal", True)):
        raise NotImplementedError("the model's attention is bidirectional; it must be causal")
    rope = decoder.rotary_emb.rope_type
    for kind in rope.values() if isinstance(rope, dict) else [rope]:
        if kind in _LENGTH_DEPENDENT_ROPE:
            raise NotImplementedError(f"rope_type is {kind!r}; it must not depend on the length")


def check_pass(decoder: nn.Module, inputs: Tensor, options: dict[str, Any]) -> None:
    config: Any = decoder.config
    if torch.is_grad_enabled() and any(x.requires_grad for x in (inputs, *decoder.parameters())):
        raise NotImplementedError("served attention has no gradients; use torch.no_grad()")
    if decoder.training and config.attention_dropout:
        raise NotImplementedError("served attention has no dropout; call model.eval()")
    if options.pop("is_causal", None) is False:
        raise NotImplementedError("is_causal is False; served attention is always causal")
    for name, value in ({"output_attentions": config.output_attentions} | options).items():
        if value is not None and value is not False and name not in _HARMLESS_OPTIONS:
            raise NotImplementedError(f"{name} is set; an attached model cannot honour it")


def check_positions(position_ids: Tensor | None, positions: Array, is_real: Array) -> None:
    if position_ids is None:
        return
    given = np.broadcast_to(position_ids.cpu().numpy(), positions.shape)
    if (is_wrong := (given != positions) & is_real).any():
        row, column = np.argwhere(is_wrong)[0]
        raise NotImplementedError(
            f"position_ids[{row}, {column}] is {given[row, column]}; it must be "
            f"{positions[row, column]}, the number of real tokens before it. "
            "Pad on the left to generate, and do not pack sequences"
        )
