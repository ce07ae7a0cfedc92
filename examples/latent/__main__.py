"""Decodes with small random models through the server, and compares each with transformers."""

import argparse
from contextlib import ExitStack

import torch

from examples.latent.comparison import compare
from examples.latent.random_models import CONFIGS, random_model
from mqa_client import Client
from mqa_server import Config, Server

FORMATS = dict.fromkeys(CONFIGS, ("bfloat16", "fp8_656")) | {
    "deepseek_v4": ("bfloat16_512", "fp8_584")
}
PROMPTS, STEPS = (252, 124, 12), 8
"""While they decode, the sequences pass two blocks, V4's window and k."""


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.latent", description=__doc__)
    parser.add_argument("--address", help="of a running server; by default, one is started")
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--fp8", action="store_true", help="store fp8_656, or for V4 fp8_584")
    args = parser.parse_args(arguments)

    with ExitStack() as stack:
        address = (
            args.address or stack.enter_context(Server(Config(port=0, metrics_port=0))).address
        )
        client = stack.enter_context(Client(address, tensors="torch"))
        print(f"Server: {client.info().device}. Prompts of {list(PROMPTS)}, {STEPS} new tokens.\n")
        print(f"{'Model':<14}{'Format':<14}Attention   Logits  Selections: same  tie  wrong")
        for name in args.models:
            torch.manual_seed(0)
            model, format = random_model(name), FORMATS[name][args.fp8]
            prompts = [torch.randint(model.config.vocab_size, (length,)) for length in PROMPTS]
            found = compare(client, model, prompts, STEPS, format)
            same, tie, wrong = (found.selections[verdict] for verdict in ("same", "tie", "wrong"))
            print(
                f"{name:<14}{format:<14}{found.attention.max():>9.1e}{found.logits.max():>9.1e}"
                f"{same:>18}{tie:>5}{wrong:>7}"
            )


if __name__ == "__main__":
    main()
