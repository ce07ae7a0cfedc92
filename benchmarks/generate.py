"""Tokens a second of `generate`, local beside served: `python -m benchmarks.generate [G1 ...]`.

The model is Llama 3.1 8B with random weights. The server is another process on the same GPU.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, PreTrainedModel

from benchmarks.harness import checked_error, chosen, print_setup, print_table
from benchmarks.processes import ServerProcess
from mqa_client import Client
from mqa_client.transformers import attach

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
TINY = LLAMA_8B | {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}
CHECKED_STEPS, TIMED_STEPS = 4, 32
ERROR_LIMIT = 0.15
"""Of a row of logits. Over 32 layers, bfloat16 alone costs 0.05, and a scale 10% off costs 0.4."""


@dataclass(frozen=True)
class Workload:
    batch: int
    prompt: int


WORKLOADS = {"G1": Workload(1, 1024), "G2": Workload(32, 512), "G3": Workload(1, 16384)}


def random_llama(sizes: dict[str, int], device: str) -> PreTrainedModel:
    config = LlamaConfig(
        **sizes,
        max_position_embeddings=131072,
        initializer_range=sizes["hidden_size"] ** -0.5,  # So attention is far from uniform.
        pad_token_id=0,
        eos_token_id=None,
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def seconds(run: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - started


class Run:
    """Prefills a prompt, and decodes the text's next tokens, which also warms the decode path."""

    def __init__(self, model: PreTrainedModel, text: Tensor) -> None:
        self.model, self.text, self.cache = model, text, DynamicCache()
        prompt, rest = text[:, :-1].tensor_split([-CHECKED_STEPS], dim=1)
        self.prefill_rate = prompt.numel() / seconds(lambda: self.forward(prompt), model.device)
        self.logits = torch.cat([self.forward(token) for token in rest.split(1, dim=1)]).float()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, past_key_values=self.cache, logits_to_keep=1).logits

    def decode_rate(self) -> float:
        def generate() -> None:
            text = self.model.generate(
                self.text,
                attention_mask=torch.ones_like(self.text),
                past_key_values=self.cache,
                max_new_tokens=TIMED_STEPS,
                do_sample=False,
            )
            assert text.shape[1] == self.text.shape[1] + TIMED_STEPS

        return len(self.text) * TIMED_STEPS / seconds(generate, self.model.device)


@torch.inference_mode()
def measure(model: PreTrainedModel, client: Client, work: Workload) -> dict[str, Any]:
    shape = work.batch, work.prompt + CHECKED_STEPS + 1
    text = torch.randint(model.config.vocab_size, shape, device=model.device)
    local = Run(model, text)
    with attach(model, client, max_tokens=work.batch * (work.prompt + 128)):
        served = Run(model, text)
        error = checked_error("the served model", served.logits, local.logits, ERROR_LIMIT)
        served_rate = served.decode_rate()
    local_rate = local.decode_rate()
    return {
        "Batch × prompt": f"{work.batch} × {work.prompt}",
        "Decode: local": local_rate,
        "Decode: served": served_rate,
        "Served / local": f"{served_rate / local_rate:.2f}",
        "Prefill: local": round(local.prefill_rate),
        "Prefill: served": round(served.prefill_rate),
        "Logit error": f"{error:.1e}",
    }


def lines(names: Sequence[str], dry_run: bool) -> Iterator[dict[str, Any]]:
    device, shrink = ("cpu", 128) if dry_run else ("cuda:0", 1)
    with ServerProcess("--device", device) as server:
        model = random_llama(TINY if dry_run else LLAMA_8B, device)
        with Client(server.address, lane=True) as client:
            for name, work in chosen(WORKLOADS, names).items():
                sized = Workload(work.batch, work.prompt // shrink)
                if not dry_run:
                    measure(model, client, sized)  # Both sides compile, load and allocate here.
                yield {"Work": name} | measure(model, client, sized)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generate", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--dry-run", action="store_true", help="a tiny model, on the CPU")
    args = parser.parse_args(arguments)
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}")
    if not args.dry_run:
        print_setup()
        # cuDNN's attention plans anew for each length, which would slow only the local model.
        torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(0)
    title = f"Tokens a second, with transformers {transformers.__version__}"
    print_table(title, lines(args.workloads, args.dry_run))


if __name__ == "__main__":
    main()
