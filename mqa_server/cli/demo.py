"""`mqa-server demo`"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import rich
import torch
import typer
from rich.table import Table

import mqa_kernels as kernels
from mqa_client import Client, MqaError
from mqa_client.results import IndexFormat, KernelResult, LatentResult
from mqa_server.cli.common import DeviceOption, exit_on
from mqa_server.config.settings import Config
from mqa_server.server import Server

LENS = [4096, 3000, 700, 1]
BLOCK_SIZE = 64
NUM_BLOCKS = len(LENS) * max(LENS) // BLOCK_SIZE
K = 512
SOFTMAX_SCALE = 0.135234


class Check(NamedTuple):
    name: str
    result: KernelResult
    error: float
    limit: float


def demo(device: DeviceOption = Config.device) -> None:
    """Start a server, call it, and check its answers against the reference."""
    with exit_on(kernels.InvalidArgument):
        server = Server(Config(port=0, metrics_port=0, device=device))
    torch.manual_seed(0)
    with exit_on(MqaError), server, Client(server.address) as client:
        typer.echo(f"Serving {server.device.name} on {server.address}. Contexts: {LENS}.")
        tables = torch.randperm(NUM_BLOCKS).view(len(LENS), -1)
        fp8: Any = client.info().native_fp8 or "fp8_e4m3fn"
        checks = [
            *_indexer(client, tables, fp8),
            *_indexer(client, tables, "mxfp4"),
            *_deepseek_layer(client, tables, fp8),
            *_attention(client, tables),
        ]

    table = Table("Call", "Back end", "SplitKV", "On device, µs", "Error", "Check")
    for name, result, error, limit in checks:
        cells = (result.split_kv, f"{result.timings.kernel * 1e6:.0f}", f"{error:.0e}")
        table.add_row(name, result.backend, *map(str, cells), "ok" if error <= limit else "WRONG")
    rich.print(table)
    if not all(check.error <= check.limit for check in checks):
        raise typer.Exit(1)


def _indexer(client: Client, tables: torch.Tensor, format: IndexFormat) -> Iterator[Check]:
    index = client.create_index_cache(
        format, layers=1, num_blocks=NUM_BLOCKS, format=format, layout="shuffled"
    )
    layout = kernels.IndexLayout(format=format, shuffled=True)
    local = kernels.IndexCache.zeros(layout, NUM_BLOCKS)
    keys, slots = torch.randn(local.num_slots, 128), np.arange(local.num_slots)
    index.write(layer=0, keys=keys, slots=slots)
    kernels.write_index_keys(local, keys, slots)

    q, weights = torch.randn(len(LENS), 64, 128), torch.randn(len(LENS), 64)
    rows = kernels.Rows.decode(tables, LENS)
    codes, q_scales = kernels.quantize_queries(q, layout)
    expected = kernels.reference_logits(codes, weights, local, rows, q_scales=q_scales)
    call: Any = {
        "layer": 0,
        "q": q,
        "weights": weights,
        "block_tables": tables,
        "context_lens": LENS,
    }

    label = "FP4" if layout.fp4 else "FP8"
    for split_kv in (None,) if layout.fp4 else (None, 2):
        scored = _warm(index.logits, **call, split_kv=split_kv)
        yield Check(f"{label} logits", scored, _error(scored.logits, expected), 1e-3)
    chosen = _warm(index.select, **call, k=K)
    best = kernels.reference_top_k(torch.from_numpy(scored.logits), rows, K)
    yield Check(f"{label} top {K}", chosen, float(np.mean(chosen.indices != best.numpy())), 0)


def _deepseek_layer(client: Client, tables: torch.Tensor, fp8: IndexFormat) -> Iterator[Check]:
    """V3.2's, in one call: it stores each sequence's new token, selects keys and attends."""
    sizes: Any = {"layers": 1, "num_blocks": NUM_BLOCKS}
    latent = client.create_latent_cache("latent", format="fp8_656", **sizes)
    index = client.create_index_cache("latent index", format=fp8, **sizes)
    local = kernels.LatentCache.zeros(kernels.LatentLayout(format="fp8_656"), NUM_BLOCKS)
    rows, count = kernels.Rows.decode(tables, LENS), len(LENS)
    slots = [rows.slots(row, BLOCK_SIZE) for row in range(count)]
    old, new = np.concatenate([own[:-1] for own in slots]), np.array([own[-1] for own in slots])
    keys, index_keys = (torch.randn(local.num_slots, size).bfloat16() for size in (576, 128))
    latent.write(layer=0, keys=keys[old], slots=old)
    index.write(layer=0, keys=index_keys[old], slots=old)
    kernels.write_latent(local, keys, np.arange(local.num_slots))

    q, index_q = torch.randn(count, 16, 576).bfloat16() / 2, torch.randn(count, 64, 128)
    weights, scoring = torch.randn(count, 64), kernels.LatentScoring(softmax_scale=SOFTMAX_SCALE)
    batch: Any = {"layer": 0, "block_tables": tables, "context_lens": LENS}
    call = {**batch, "q": q, "softmax_scale": SOFTMAX_SCALE}
    choice = {"index": index, "index_q": index_q, "weights": weights, "k": K}
    tokens = {"keys": keys[new], "index_keys": index_keys[new], "slots": new}
    layer = _warm(latent.select_attend, **call, **choice, **tokens)

    def error(result: LatentResult, seen: list[np.ndarray]) -> float:
        own_keys = (local.gather(torch.from_numpy(own)) for own in seen)
        return _error(result.output, kernels.reference_latent(q, own_keys, scoring).output)

    # A GPU's logits differ from the reference's in their last bits, which can change a selection.
    logits = index.logits(**batch, q=index_q, weights=weights).logits
    best = kernels.reference_top_k(torch.from_numpy(logits), rows, K).numpy()
    chosen = [own[row[row >= 0]] for own, row in zip(slots, best, strict=True)]
    yield Check("DeepSeek V3.2 layer", layer, error(layer, chosen), 5e-3)
    dense = _warm(latent.attend, **call)
    yield Check("dense latent", dense, error(dense, slots), 5e-3)


def _attention(client: Client, tables: torch.Tensor) -> Iterator[Check]:
    kv = client.create_kv_cache(
        "kv", layers=1, num_blocks=NUM_BLOCKS, kv_heads=2, head_dim=64, layout="shuffled"
    )
    local = kernels.KVCache.zeros(
        kernels.KVLayout(kv_heads=2, head_dim=64, block_size=BLOCK_SIZE), NUM_BLOCKS
    )
    (keys, values), slots = (
        torch.randn(2, local.num_slots, 2, 64).bfloat16(),
        np.arange(local.num_slots),
    )
    kv.write(layer=0, keys=keys, values=values, slots=slots)
    kernels.write_kv(local, keys, values, slots)

    q, sinks = torch.randn(len(LENS), 16, 64).bfloat16(), torch.randn(16)
    rows, scoring = kernels.Rows.decode(tables, LENS), kernels.Scoring(sinks=sinks)
    call = {"layer": 0, "q": q, "sinks": sinks, "block_tables": tables, "context_lens": LENS}
    for name, kernel, window in (
        ("attention", "unified", None),
        ("paged, window 128", "paged_decode", 128),
    ):
        attended = _warm(kv.attend, **call, kernel=kernel, window=window)
        expected = kernels.reference_attention(q, local, rows, scoring, window=window).output
        yield Check(name, attended, _error(attended.output, expected), 5e-3)


def _warm(call: Callable[..., Any], **arguments: object) -> Any:
    """Calls twice and returns the second result, because the first call compiles."""
    call(**arguments)
    return call(**arguments)


def _error(actual: np.ndarray, expected: torch.Tensor) -> float:
    """The worst row's relative error. Where one has -inf, the other must too."""
    values = torch.from_numpy(actual.astype(np.float64))
    errors = torch.where(values == expected, 0, values - expected).flatten(1).norm(dim=1)
    return float((errors / expected.nan_to_num(neginf=0).flatten(1).norm(dim=1)).max())
