"""Swaps a model's attention for its adapter, and decodes in steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from examples.latent.caches import Caches
from examples.latent.v3 import adapt_glm, adapt_v3, adapt_v32
from examples.latent.v4 import adapt_v4
from mqa_client import Client

ADAPTERS = {
    "deepseek_v3": adapt_v3,
    "deepseek_v32": adapt_v32,
    "glm_moe_dsa": adapt_glm,
    "deepseek_v4": adapt_v4,
}

Forward = Callable[[dict[int, Tensor]], dict[int, Tensor]]
"""From some sequences' new tokens to their logits, `[new tokens, vocabulary]`."""


@contextmanager
def served(
    client: Client, model: PreTrainedModel, lengths: list[int], format: str
) -> Iterator[Forward]:
    """Serves sequences of up to `lengths` tokens. The client needs `tensors="torch"`."""
    with Caches(client, lengths, format) as caches:
        layers = model.model.layers
        keys = caches.latent(layers=len(layers))
        adapters = ADAPTERS[model.config.model_type](model.model, caches)
        for layer, adapter in zip(layers, adapters, strict=True):
            caches.callback(setattr, layer, "self_attn", layer.self_attn)
            layer.self_attn = adapter

        @torch.no_grad()
        def forward(new: dict[int, Tensor]) -> dict[int, Tensor]:
            counts = {sequence: len(tokens) for sequence, tokens in new.items()}
            batch, positions = caches.append(counts)
            # Only attention mixes tokens, so the model can take each as a sequence of its own.
            # Then nothing is padded, and the masks that it builds are 1 × 1.
            tokens = torch.cat(list(new.values()))[:, None]
            position_ids = tokens.new_tensor(positions)[:, None]
            with keys.step(**batch) as step:
                logits = model(tokens, position_ids=position_ids, use_cache=False, step=step).logits
            return dict(zip(new, logits[:, 0].split(list(counts.values())), strict=True))

        yield forward


def generate(forward: Forward, prompts: list[Tensor], steps: int, chunk: int = 96) -> list[Tensor]:
    """`steps` greedy tokens for each prompt. Short ones decode while long ones still prefill."""
    waiting, generated = dict(enumerate(prompts)), [prompt[:0] for prompt in prompts]
    while waiting:
        new = {sequence: tokens[:chunk] for sequence, tokens in waiting.items()}
        for sequence, logits in forward(new).items():
            if len(waiting[sequence]) > chunk:
                waiting[sequence] = waiting[sequence][chunk:]
                continue
            waiting[sequence] = logits[-1:].argmax(-1)
            generated[sequence] = torch.cat([generated[sequence], waiting[sequence]])
            if len(generated[sequence]) >= steps:
                del waiting[sequence]
    return generated
