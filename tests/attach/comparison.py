"""Judges a served run against transformers' own attention, layer by layer and by its logits."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from mqa_client import Client, LatentStep
from mqa_client.transformers import attach
from tests.attach.selections import Judge, Pin, indexers

CHUNK = 96

Trace = dict[Any, Tensor]
"""A sequence's rows: "tokens", "logits", and ("input" | "output" | "selected", layer)."""
Rows = dict[Any, list[Tensor]]
"""The same, in the parts that each step added."""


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
    client: Client, model: PreTrainedModel, prompts: dict[str, Tensor], steps: int, format: str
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
    client: Client, model: PreTrainedModel, prompts: dict[str, Tensor], steps: int, format: str
) -> list[Trace]:
    """Decodes greedily. A pass's rows are its real tokens, sequence after sequence."""
    rows: Rows = defaultdict(list)
    tokens, mask = prompts["input_ids"], prompts["attention_mask"].bool()
    cache, owners = DynamicCache(), []
    with (
        _recording(model, rows),
        _reporting(rows),
        attach(model, client, format=format, max_tokens=2048, max_sequences=4, chunk_tokens=CHUNK),
    ):
        for _ in range(steps):
            logits = model(tokens, attention_mask=mask, past_key_values=cache).logits
            is_real = mask[:, -tokens.shape[1] :]
            owners.append(is_real.nonzero()[:, 0])
            rows["tokens"].append(tokens[is_real])
            rows["logits"].append(logits[is_real])
            tokens, mask = logits[:, -1:].argmax(-1), nn.functional.pad(mask, (0, 1), value=True)
    trace, owner = _joined(rows), torch.cat(owners)
    return [{name: x[owner == at] for name, x in trace.items()} for at in range(len(mask))]


def _joined(rows: Rows) -> Trace:
    return {name: torch.cat(parts) for name, parts in rows.items()}


def _reporting(rows: Rows) -> Any:
    """Asks the server for each selection."""

    def reported(method: Any) -> Any:
        def call(step: LatentStep, *index: Any, **arguments: Any) -> Any:
            selects = bool(index or arguments["indexer"])
            result = method(step, *index, **arguments, return_indices=selects)
            if selects:
                rows["selected", arguments["layer"]].append(torch.as_tensor(result.indices))
            return result

        return call

    methods = {name: reported(getattr(LatentStep, name)) for name in ("select_attend", "v4_attend")}
    return patch.multiple(LatentStep, **methods)


def _local_trace(
    model: PreTrainedModel, tokens: Tensor, modes: dict[int, Pin], inputs: Trace | None = None
) -> Trace:
    """One pass over a whole sequence, with no cache. Each indexer runs under its mode."""
    rows: Rows = defaultdict(list)
    with _recording(model, rows, inputs) as hooks:
        for at, indexer in indexers(model).items():
            hooks.enter_context(patch.object(indexer, "forward", modes[at].around(indexer.forward)))
        rows["logits"].append(model(tokens[None], use_cache=False).logits[0])
    return _joined(rows)


def _recording(model: PreTrainedModel, rows: Rows, inputs: Trace | None = None) -> ExitStack:
    """Hooks the modules on either side of each attention, which `attach` leaves in use."""

    def on_input(at: int, _module: nn.Module, _args: Any, normed: Tensor) -> Tensor:
        rows["input", at].append(given := (inputs or {}).get(("input", at), normed.flatten(0, 1)))
        return given.view_as(normed)

    def on_output(at: int, _module: nn.Module, args: tuple[Tensor]) -> None:
        rows["output", at].append(args[0].flatten(0, 1).flatten(1))

    hooks = ExitStack()
    for at, layer in enumerate(model.model.layers):
        projection = getattr(layer.self_attn, "o_proj", None) or layer.self_attn.o_a_proj
        hooks.enter_context(layer.input_layernorm.register_forward_hook(partial(on_input, at)))
        hooks.enter_context(projection.register_forward_pre_hook(partial(on_output, at)))
    return hooks
