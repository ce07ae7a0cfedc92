"""Runs prefill and decode through `select` on an FP8 and an FP4 cache, and compares their top k."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from uuid import uuid4

import numpy as np

from mqa_client import CallShape, Client, IndexFormat
from mqa_server import Config, Server

BLOCK_SIZE = 64
HEADS = 32
HEAD_DIM = 128


class Workload:
    """Gaussian stand-ins for a model's projections, `[layers, tokens, ...]`.

    Tokens are numbered sequence by sequence: each prompt, then its decoded tokens.
    """

    def __init__(self, prompts: Sequence[int], decode_steps: int, layers: int) -> None:
        self.prompts, self.decode_steps, self.layers = np.array(prompts), decode_steps, layers
        self.lens = self.prompts + decode_steps
        self.sequences = np.repeat(np.arange(len(prompts)), self.lens)
        self.positions = np.concatenate([np.arange(length) for length in self.lens])
        self.decoded = self.positions >= self.prompts[self.sequences]

        normal, tokens = np.random.default_rng(0).standard_normal, len(self.positions)
        self.q = normal((layers, tokens, HEADS, HEAD_DIM), np.float32)
        self.weights = normal((layers, tokens, HEADS), np.float32)
        self.keys = normal((layers, tokens, HEAD_DIM), np.float32)


@dataclass(frozen=True)
class Batch:
    """One forward pass: its tokens, and where they go. Every layer shares it."""

    tokens: np.ndarray
    slots: np.ndarray
    block_tables: np.ndarray
    context_lens: np.ndarray
    cu_seqlens_q: np.ndarray


def allocate_blocks(lens: np.ndarray) -> np.ndarray:
    """Block tables, padded with -1. The ids are scattered, as in a pool that has seen some use."""
    needed = np.arange(0, lens.max(), BLOCK_SIZE) < lens[:, None]
    tables = np.full(needed.shape, -1)
    tables[needed] = np.random.default_rng(0).permutation(needed.sum())
    return tables


def schedule(work: Workload, tables: np.ndarray, chunk: int) -> Iterator[Batch]:
    """Prefills `chunk` tokens a step, across prompts, then decodes one token of each sequence."""
    prompt_tokens = np.flatnonzero(~work.decoded)
    prefill = np.split(prompt_tokens, range(chunk, len(prompt_tokens), chunk))
    decode = np.flatnonzero(work.decoded).reshape(len(work.prompts), work.decode_steps).T
    for tokens in (*prefill, *decode):
        sequences, positions = work.sequences[tokens], work.positions[tokens]
        batch, rows = np.unique(sequences, return_counts=True)
        ends = rows.cumsum()
        yield Batch(
            tokens=tokens,
            slots=tables[sequences, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
            block_tables=tables[batch],
            context_lens=positions[ends - 1] + 1,
            cu_seqlens_q=np.append(0, ends),
        )


def run(client: Client, work: Workload, *, k: int, chunk: int) -> dict[IndexFormat, np.ndarray]:
    """The positions that each token selects, `[layers, tokens, k]`, by cache format."""
    formats: list[IndexFormat] = ["fp8_e4m3fn", "mxfp4"]
    tables = allocate_blocks(work.lens)
    selected = {format: np.empty((*work.keys.shape[:2], k), np.int32) for format in formats}
    with ExitStack() as cleanup:
        caches = {}
        for format in formats:
            caches[format] = client.create_index_cache(
                f"indexer-loop-{uuid4().hex}",
                layers=work.layers,
                num_blocks=tables.max() + 1,
                block_size=BLOCK_SIZE,
                head_dim=HEAD_DIM,
                format=format,
                warm=[CallShape(heads=HEADS, q_dtype="float32", tokens_dtype="float32")],
            )
            cleanup.callback(caches[format].delete)

        for batch in schedule(work, tables, chunk):
            for format, cache in caches.items():
                with cache.step(
                    block_tables=batch.block_tables,
                    context_lens=batch.context_lens,
                    cu_seqlens_q=batch.cu_seqlens_q,
                    slots=batch.slots,
                ) as step:
                    for layer in range(work.layers):
                        selected[format][layer, batch.tokens] = step.select(
                            layer=layer,
                            q=work.q[layer, batch.tokens],
                            weights=work.weights[layer, batch.tokens],
                            keys=work.keys[layer, batch.tokens],
                            k=k,
                        ).indices
    return selected


def recall(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The share of each row of `wanted` that is in the same row of `found`. -1 is padding."""
    both = np.sort(np.concatenate([found, wanted], axis=-1))
    shared = (both[..., 1:] == both[..., :-1]) & (both[..., 1:] >= 0)
    return shared.sum(-1) / (wanted >= 0).sum(-1)


def report(work: Workload, fp4: np.ndarray, fp8: np.ndarray) -> None:
    k, contexts, recalls = fp8.shape[-1], work.positions + 1, recall(fp4, fp8)
    print(f"FP4's recall of FP8's top {k}, over rows with more than {k} keys:")
    print(f"{'Phase':<8}{'Rows':>6}{'Mean':>8}{'Worst':>8}{'Chance':>8}")
    for phase, tokens in (("prefill", ~work.decoded), ("decode", work.decoded)):
        # A shorter row selects all its keys in any format, which would flatter FP4.
        counted = tokens & (contexts > k)
        rows, chance = recalls[:, counted], np.mean(k / contexts[counted])
        print(f"{phase:<8}{rows.size:>6}{rows.mean():>8.1%}{rows.min():>8.1%}{chance:>8.1%}")
    print("\nThe data is synthetic (independent Gaussians). A real model's recall will differ.")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="of a running server; by default, one is started")
    parser.add_argument("--prompts", type=int, nargs="+", default=[1000, 600, 200], help="lengths")
    parser.add_argument("--steps", type=int, default=16, help="how many tokens to decode")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--chunk", type=int, default=512, help="tokens in a prefill step")
    parser.add_argument("--k", type=int, default=128)
    args = parser.parse_args(argv)
    if min(*args.prompts, args.steps, args.layers, args.chunk, args.k) < 1:
        parser.error("every number must be at least 1")
    if max(args.prompts) <= args.k:
        parser.error(f"--k is {args.k}; it must be below the longest prompt, {max(args.prompts)}")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    work = Workload(args.prompts, args.steps, args.layers)
    with ExitStack() as stack:
        address = (
            args.address or stack.enter_context(Server(Config(port=0, metrics_port=0))).address
        )
        client = stack.enter_context(Client(address))
        print(f"Server: {client.info().device}. {args.layers} layers of {HEADS} heads.")
        print(f"Prompts of {args.prompts} in chunks of {args.chunk}, {args.steps} decode steps.\n")
        selected = run(client, work, k=args.k, chunk=args.chunk)
    report(work, selected["mxfp4"], selected["fp8_e4m3fn"])


if __name__ == "__main__":
    main()
