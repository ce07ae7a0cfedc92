"""Scores a real model with local attention and served: `python -m benchmarks.accuracy`.

Each passage of a text is prefilled, and its last tokens are then decoded one at a time, so that
they go through the decode kernel. Only those are scored.
"""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, PreTrainedModel

from benchmarks.harness import print_table
from mqa_client import Client
from mqa_client.transformers import attach
from mqa_server import Config, Server

FORMATS, KERNELS = ("bfloat16", "fp8_e4m3fn"), ("unified", "paged_decode")
Line = dict[str, str]


def passages(tokenizer: Any, text: str, count: int, length: int) -> Tensor:
    """`[count, length + 1]`, spread evenly over the text. The last token is only predicted."""
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    if len(tokens) < (needed := count * (length + 1)):
        raise SystemExit(f"the text has {len(tokens)} tokens; these passages need {needed}")
    chosen = tokens.unfold(0, length + 1, len(tokens) // count)[:count].clone()
    if tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]:
        chosen[:, 0] = tokenizer.bos_token_id
    return chosen


@torch.inference_mode()
def log_probabilities(model: PreTrainedModel, tokens: Tensor, steps: int) -> Tensor:
    """`[passages, steps, vocabulary]`. It follows the text, so one other token changes no later."""
    prompt, rest = tokens[:, :-1].tensor_split([-steps], dim=1)
    model(prompt, past_key_values=(cache := DynamicCache()), logits_to_keep=1)
    logits = [model(token, past_key_values=cache).logits for token in rest.split(1, dim=1)]
    return torch.cat(logits, dim=1).float().log_softmax(-1)


def text_scores(found: Tensor, local: Tensor, tokens: Tensor) -> Line:
    targets = tokens[:, -found.shape[1] :, None]
    same = found.argmax(-1) == local.argmax(-1)
    divergence = (local.exp() * (local - found)).sum(-1, dtype=torch.float64)
    return {
        "Perplexity": f"{found.gather(-1, targets).mean().neg().exp():.3f}",
        "Same greedy token": f"{int(same.sum())} of {same.numel()}",
        "KL from local": f"{divergence.mean():.1e}",
    }


def task_scores(model: PreTrainedModel, tokenizer: Any, args: argparse.Namespace) -> Line:
    """lm-eval calls the model as it always does, whether or not that is attached."""
    if not args.tasks:
        return {}
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    wrapped = HFLM(model, tokenizer=tokenizer, batch_size=args.batch, max_length=args.context)
    results = simple_evaluate(wrapped, tasks=args.tasks, limit=args.limit)["results"]
    return {
        f"{task} {metric}": f"{score:.4f}"
        for task, scores in results.items()
        for metric, score in scores.items()
        if "," in metric and "stderr" not in metric  # A score's name is "metric,filter".
    }


def attentions(
    model: PreTrainedModel, client: Client, args: argparse.Namespace
) -> Iterator[tuple[Line, AbstractContextManager[Any]]]:
    """The local attention comes first."""
    yield {"Cache": "local", "Decode kernel": ""}, nullcontext()
    size = {"max_tokens": args.batch * (args.context + 128), "max_sequences": args.batch}
    for format, kernel in product(args.formats, args.kernels):
        attachment = attach(model, client, format=format, kernel=kernel, **size)
        yield {"Cache": format, "Decode kernel": kernel}, attachment


def lines(client: Client, device: str, args: argparse.Namespace) -> Iterator[Line]:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(device)
    text = args.text.read_text() if args.text else "\n".join(map(topics.get, sorted(topics)))
    tokens, local = passages(tokenizer, text, args.batch, args.context).to(device), None
    for label, attention in attentions(model, client, args):
        with attention:
            found = log_probabilities(model, tokens, args.steps)
            local = found if local is None else local
            yield label | text_scores(found, local, tokens) | task_scores(model, tokenizer, args)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--dtype", default="float32", help="of the model, and so of the local cache")
    add("--text", type=Path, help="by default, the language reference that comes with Python")
    add("--batch", type=int, default=4, help="the number of passages, and lm-eval's batch size")
    add("--context", type=int, default=2048, help="the tokens in a passage, and lm-eval's limit")
    add("--steps", type=int, default=128, help="how many of each passage's tokens are decoded")
    add("--formats", nargs="+", default=FORMATS)
    add("--kernels", nargs="+", default=KERNELS, choices=KERNELS)
    add("--device", default="auto", help="of the server and the model")
    add("--backend", default="auto", help="the server's")
    add("--tasks", nargs="+", help="also run these tasks of lm-eval, such as gsm8k")
    add("--limit", type=int, help="the most examples of each task")
    args = parser.parse_args(arguments)
    if not (args.batch > 0 and 0 < args.steps < args.context):
        parser.error("--batch and --steps must be at least 1, and --steps below --context")
    return args


def main(arguments: Sequence[str] | None = None) -> None:
    args = parse(arguments)
    config = Config(port=0, metrics_port=0, device=args.device, backend=args.backend)
    with Server(config) as server, Client(server.address) as client:
        info = client.info()
        title = (
            f"{args.model} in {args.dtype}: the last {args.steps} of {args.context} tokens, in "
            f"{args.batch} passages. {info.device_name}, "
            f"back end {info.forced_backend or ' or '.join(info.backends)}"
        )
        print_table(title, lines(client, info.device, args))


if __name__ == "__main__":
    main()
