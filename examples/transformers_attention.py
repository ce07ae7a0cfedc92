"""Generates text with a Hugging Face model whose attention and KV cache are on the server."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
)

from mqa_client import AttendResult, AttentionKernel, Client, KVCache
from mqa_server import Config, Server

IMPLEMENTATION = "mqa_server"
BLOCK_SIZE = 64
HARMLESS_OPTIONS = {"use_cache", "output_router_logits"}
"""What transformers hands to every attention function, though it does not bear on the result."""


@dataclass(frozen=True)
class Step:
    """One forward pass. Every layer shares it."""

    attend: Callable[..., AttendResult]
    positions: Tensor
    """`[batch, new tokens]`"""
    kernel: AttentionKernel | None


@contextmanager
def served_step(
    cache: KVCache, block_tables: Tensor, positions: Tensor, kernel: AttentionKernel | None = None
) -> Iterator[Step]:
    """Tells the server, once for all layers, where the tokens at `positions` go."""
    blocks = block_tables.gather(1, positions // BLOCK_SIZE)
    slots = (blocks * BLOCK_SIZE + positions % BLOCK_SIZE).flatten()
    lens = positions[:, -1] + 1
    with cache.step(block_tables=block_tables, context_lens=lens, slots=slots) as step:
        yield Step(step.attend, positions, kernel)


def served_mask(
    *, attention_mask: Tensor | None, allow_is_causal_skip: bool, **options: Any
) -> int | None:
    """Reduces a mask to its window. Without a mask function, transformers drops padding unseen."""
    if attention_mask is not None and not attention_mask.all():
        raise NotImplementedError("served attention cannot honour a padded batch")
    if not allow_is_causal_skip:
        raise NotImplementedError("served attention cannot honour a mask that is not plain causal")
    return options.get("local_size")


def served_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | int | None,
    *,
    step: Step,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0.0,
    position_ids: Tensor | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    """Appends the new keys and values, `[batch, heads, tokens, head_dim]`, and attends."""
    given = {name for name, option in options.items() if option is not None and option is not False}
    unsupported = {
        "a custom mask": isinstance(attention_mask, Tensor) or attention_mask != sliding_window,
        "a local cache": key.shape[2] != query.shape[2],
        "other positions": position_ids is not None and (position_ids != step.positions).any(),
        "dropout": dropout > 0,
        "gradients": query.requires_grad,
    } | dict.fromkeys(given - HARMLESS_OPTIONS, True)
    if refused := [what for what, present in unsupported.items() if present]:
        raise NotImplementedError(f"served attention cannot honour {', '.join(refused)}")

    q, keys, values = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
    result = step.attend(
        layer=module.layer_idx,
        q=q,
        keys=keys,
        values=values,
        softmax_scale=scaling,
        window=sliding_window,
        softcap=softcap,
        sinks=s_aux,
        kernel=step.kernel,
    )
    # By way of float32, because torch cannot read NumPy's bfloat16.
    output = torch.from_numpy(result.output.astype("float32")).to(query)
    return output.unflatten(0, step.positions.shape), None


AttentionInterface.register(IMPLEMENTATION, served_attention)
AttentionMaskInterface.register(IMPLEMENTATION, served_mask)


@contextmanager
def served_cache(
    client: Client, model: PreTrainedModel, *, batch: int, length: int, dtype: str
) -> Iterator[tuple[KVCache, Tensor]]:
    """A cache with room for `batch` sequences of `length` tokens, and their block tables."""
    config, blocks = model.config, -(-length // BLOCK_SIZE)
    heads = config.num_attention_heads
    cache = client.create_kv_cache(
        f"transformers-{uuid4().hex}",
        layers=config.num_hidden_layers,
        num_blocks=batch * blocks,
        block_size=BLOCK_SIZE,
        kv_heads=getattr(config, "num_key_value_heads", heads),
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        dtype=dtype,
        layout="shuffled",
    )
    try:
        yield cache, torch.arange(batch * blocks).view(batch, blocks)
    finally:
        cache.delete()


@torch.no_grad()
def generate(
    client: Client,
    model: PreTrainedModel,
    prompts: Tensor,
    steps: int,
    *,
    kernel: AttentionKernel | None = None,
    dtype: str = "bfloat16",
) -> Tensor:
    """Decodes greedily through the server. Returns the logits, `[batch, steps, vocabulary]`."""
    model.set_attn_implementation(IMPLEMENTATION)
    batch, length = prompts.shape
    tokens, positions, logits = prompts, torch.arange(length).expand(batch, -1), []
    with served_cache(client, model, batch=batch, length=length + steps, dtype=dtype) as paged:
        for index in range(steps):
            # The paged kernel is for decode alone, so prefill leaves the choice to the server.
            with served_step(*paged, positions, kernel if index else None) as step:
                result = model(
                    tokens, position_ids=positions, use_cache=False, logits_to_keep=1, step=step
                )
            logits.append(result.logits)
            tokens, positions = result.logits.argmax(-1), positions[:, -1:] + 1
    return torch.cat(logits, dim=1)


@torch.no_grad()
def local_logits(
    model: PreTrainedModel, prompts: Tensor, tokens: Tensor, implementation: str = "eager"
) -> Tensor:
    """The logits before each of `tokens`. Given the tokens, a near-tie cannot fork the text."""
    model.set_attn_implementation(implementation)
    text = torch.cat([prompts, tokens[:, :-1]], dim=1)
    return model(text, use_cache=False, logits_to_keep=tokens.shape[1]).logits


def relative_errors(served: Tensor, local: Tensor) -> Tensor:
    """`[batch, steps]`. Logits are centred first, since softmax ignores a common offset."""
    served, local = (logits - logits.mean(-1, keepdim=True) for logits in (served, local))
    return (served - local).norm(dim=-1) / local.norm(dim=-1)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="of a running server; by default, one is started")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--steps", type=int, default=24, help="how many tokens to generate")
    parser.add_argument("--kernel", choices=["unified", "paged_decode"], default="unified")
    dtypes = ["bfloat16", "float16", "fp8_e4m3fn", "fp8_e4m3fnuz"]
    parser.add_argument("--dtype", choices=dtypes, default="bfloat16", help="of the cache")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}; it must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    text = args.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids

    with ExitStack() as stack:
        address = (
            args.address or stack.enter_context(Server(Config(port=0, metrics_port=0))).address
        )
        client = stack.enter_context(Client(address))
        device = client.info().device
        served = generate(client, model, prompt, args.steps, kernel=args.kernel, dtype=args.dtype)
    tokens = served.argmax(-1)
    local = local_logits(model, prompt, tokens)
    local_text = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=args.steps, do_sample=False
    )
    errors, choices = relative_errors(served, local)[0], local.argmax(-1)

    print(f"{args.model}, {prompt.shape[1]} prompt tokens")
    print(f"Server: {device}, {args.dtype} cache, {args.kernel} kernel\n")
    print(f"Step  {'Served':<16}{'Local':<16}Logit error")
    for index, error in enumerate(errors):
        ours, theirs = (tokenizer.decode(chosen[0, index]) for chosen in (tokens, choices))
        print(f"{index:>4}  {ours!r:<16}{theirs!r:<16}{error:.1e}")
    agreed = int((tokens == choices).sum())
    print(f"\nSame token at {agreed} of {args.steps} steps. Worst logit error: {errors.max():.1e}")
    print(f"Served: {tokenizer.decode(tokens[0])!r}")
    print(f"Local:  {tokenizer.decode(local_text[0, prompt.shape[1] :])!r}")


if __name__ == "__main__":
    main()
