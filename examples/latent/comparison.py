"""Judges a served run against transformers' own attention, layer by layer and by its logits."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from examples.latent.decoding import generate, served
from examples.latent.selections import Judge, Pin, Reporting, indexers
from mqa_client import Client

Trace = dict[Any, Tensor]
"""A sequence's rows: "tokens", "logits", and ("input" | "output" | "selected", layer)."""


@dataclass(frozen=True)
class Comparison:
    """Errors are ‖served − local‖ / ‖local‖, for each token of each sequence."""

    attention: Tensor
    """`[layers, tokens]`, before the output projection. Each layer gets the served input."""
    logits: Tensor
    """`[tokens]`. The local model runs on its own from the tokens, but for the selections."""
    selections: Counter[str]
    """How many of the served rows were the "same" as the local ones, a "tie" away, or "wrong"."""


@torch.no_grad()
def compare(
    client: Client, model: PreTrainedModel, prompts: list[Tensor], steps: int, format: str
) -> Comparison:
    attention, logits, selections = [], [], Counter()
    layers = range(len(model.model.layers))
    for trace in _served_traces(client, model, prompts, steps, format):
        judges = {at: Judge(trace["selected", at], selections) for at in indexers(model)}
        local = _local_trace(model, trace["tokens"], judges, inputs=trace)
        errors = [_errors(trace["output", at], local["output", at]) for at in layers]
        attention.append(torch.stack(errors))
        # Rounding in earlier layers would tip other near-ties, so this pass repeats those choices.
        pins = {at: Pin(judge.chosen) for at, judge in judges.items()}
        logits.append(
            _errors(trace["logits"], _local_trace(model, trace["tokens"], pins)["logits"])
        )
    return Comparison(torch.cat(attention, dim=1), torch.cat(logits), selections)


def _errors(served: Tensor, local: Tensor) -> Tensor:
    return (served - local).norm(dim=-1) / local.norm(dim=-1)


def _served_traces(
    client: Client, model: PreTrainedModel, prompts: list[Tensor], steps: int, format: str
) -> list[Trace]:
    parts: list[dict[Any, list[Tensor]]] = [defaultdict(list) for _ in prompts]
    rows: Trace = {}

    def report(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"step": Reporting(kwargs["step"], rows)}

    def traced(new: dict[int, Tensor]) -> dict[int, Tensor]:
        logits = forward(new)
        rows.update(tokens=torch.cat([*new.values()]), logits=torch.cat([*logits.values()]))
        for name, values in rows.items():
            for sequence, own in zip(new, values.split([*map(len, new.values())]), strict=True):
                parts[sequence][name].append(own)
        return logits

    lengths = [len(prompt) + steps for prompt in prompts]
    with (
        _recording(model, rows),
        model.register_forward_pre_hook(report, with_kwargs=True),
        served(client, model, lengths, format) as forward,
    ):
        generate(traced, prompts, steps)
    return [{name: torch.cat(values) for name, values in own.items()} for own in parts]


def _local_trace(
    model: PreTrainedModel, tokens: Tensor, modes: dict[int, Pin], inputs: Trace | None = None
) -> Trace:
    """One pass over a whole sequence, with no cache. Each indexer runs under its mode."""
    trace: Trace = {}
    with _recording(model, trace, inputs) as hooks:
        for at, indexer in indexers(model).items():
            hooks.enter_context(patch.object(indexer, "forward", modes[at].around(indexer.forward)))
        trace["logits"] = model(tokens[None], use_cache=False).logits[0]
    return trace


def _recording(model: PreTrainedModel, trace: Trace, inputs: Trace | None = None) -> ExitStack:
    """Hooks the modules on either side of each attention, which its adapter leaves in use."""

    def on_input(at: int, _module: nn.Module, _args: Any, normed: Tensor) -> Tensor:
        trace["input", at] = (inputs or {}).get(("input", at), normed.flatten(0, 1))
        return trace["input", at].view_as(normed)

    def on_output(at: int, _module: nn.Module, args: tuple[Tensor]) -> None:
        trace["output", at] = args[0].flatten(0, 1).flatten(1)

    hooks = ExitStack()
    for at, layer in enumerate(model.model.layers):
        projection = getattr(layer.self_attn, "o_proj", None) or layer.self_attn.o_a_proj
        hooks.enter_context(layer.input_layernorm.register_forward_hook(partial(on_input, at)))
        hooks.enter_context(projection.register_forward_pre_hook(partial(on_output, at)))
    return hooks
