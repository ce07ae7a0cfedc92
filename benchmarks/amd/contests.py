"""The benchmarks' workloads, in the formats that engines use on AMD's cards."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks import attention, index_workloads, latent, latent_workloads
from benchmarks import logits as logits_benchmark
from benchmarks.amd import aiter_calls
from benchmarks.amd.aiter_calls import Find
from benchmarks.harness import Run, checked_error
from benchmarks.select import SELECT_WORKLOADS
from mqa_kernels import Backend, Device, IndexLayout
from mqa_kernels.backends import Layout
from mqa_kernels.formats.floats import E4M3FN


class Contest(NamedTuple):
    """One workload's data on the device."""

    layout: Layout
    ours: Callable[[Backend], Run]
    peers: Mapping[str, Callable[[Find], Run]]
    """By the name of the call in AITER. Some workloads have none."""
    error: Callable[[str, torch.Tensor, float], float]
    """From a contender, its result and a limit. Raises if the error is over the limit."""
    limit: float
    """Ours."""


class Entry(NamedTuple):
    description: str
    prepare: Callable[[], Contest]


def entries(device: Device, *, tiny: bool = False) -> dict[str, Entry]:
    """By name. `tiny` shrinks them to what a CPU does in a moment."""
    where, fp8 = str(device.torch_device), device.native_fp8 or E4M3FN
    found = {}

    def add(name: str, work: Any, prepare: Callable[..., Contest], *arguments: object) -> None:
        sized = _shrunk(work) if tiny else work
        found[name] = Entry(work.description, partial(prepare, sized, where, *arguments))

    for name, work in index_workloads.WORKLOADS.items():
        add(name, work, _logits, IndexLayout(format=fp8.name, shuffled=not work.ragged))
        if not work.ragged:
            add(f"{name}-fp4", work, _logits, IndexLayout(format="mxfp4", shuffled=True))
    for name, work in SELECT_WORKLOADS.items():
        add(f"{name}-select", work, _select, IndexLayout(format=fp8.name, shuffled=True))
    for name, work in (attention.DECODE | attention.PREFILL).items():
        add(
            name,
            replace(work, dtype=fp8.dtype) if work.dtype == attention.FP8 else work,
            _attention,
        )
    for name, work in (
        latent_workloads.DENSE | latent_workloads.SPARSE | latent_workloads.V4
    ).items():
        if work.format in ("fp8_e4m3fn", "fp8_656"):  # On ROCm both are a plain row of FP8.
            description = work.description.replace("656 bytes", "FP8")
            work = replace(work, format=fp8.name, description=description)
        add(name, work, _latent)
    return found


def _shrunk(work: Any) -> Any:
    if isinstance(work, latent_workloads.Workload):
        return latent.shrunk(work)
    if isinstance(work, attention.Workload):
        return replace(work, lens=[200, 70], new_tokens=work.new_tokens and [9, 1])
    return replace(work, lens=[index_workloads.K + 60, index_workloads.K + 64])


def _against(
    expected: torch.Tensor, rows: list[int]
) -> Callable[[str, torch.Tensor, float], float]:
    return lambda who, result, limit: checked_error(who, result[rows], expected, limit)


def _logits(work: index_workloads.Workload, device: str, layout: IndexLayout) -> Contest:
    batch = index_workloads.Batch(work, layout, device)
    return Contest(
        layout,
        lambda backend: batch.logits(schedule="balanced", backend=backend),
        {"logits": partial(aiter_calls.logits, batch)},
        _against(batch.expected(), batch.sample),
        logits_benchmark.ERROR_LIMIT,
    )


def _select(work: index_workloads.Workload, device: str, layout: IndexLayout) -> Contest:
    batch = index_workloads.Batch(work, layout, device)
    expected = batch.expected()

    def error(who: str, indices: torch.Tensor, limit: float) -> float:
        """Near ties may fall either way, so the chosen keys are judged by their scores."""
        scores = expected.gather(1, indices[batch.sample].long()).sort(descending=True).values
        return checked_error(who, scores, expected.topk(index_workloads.K).values, limit)

    return Contest(
        layout,
        lambda backend: batch.select(backend=backend),
        {"logits and top_k_per_row_decode": partial(aiter_calls.select, batch)},
        error,
        logits_benchmark.ERROR_LIMIT,
    )


def _attention(work: attention.Workload, device: str) -> Contest:
    batch = attention.Batch(work, device)
    cache = batch.cache("shuffled")
    peers = {"unified_attention": partial(aiter_calls.unified_attention, batch)}
    if not work.new_tokens:
        peers["pa_decode_gluon"] = partial(aiter_calls.paged_decode, batch)
    return Contest(
        cache.layout,
        lambda backend: batch.ours(cache, backend=backend),
        peers,
        _against(batch.expected(), batch.sample),
        attention.OUR_ERROR_LIMIT,
    )


def _latent(work: latent_workloads.Workload, device: str) -> Contest:
    batch = latent_workloads.Batch(work, device)
    peers = {"mla_decode_fwd": partial(aiter_calls.latent_attention, batch)}
    # It has no scales within a token, and refuses 64 heads of FP8 without a persistent schedule.
    is_refused = batch.layout.token.group or (batch.layout.fp8 and work.heads == 64)
    return Contest(
        batch.layout,
        batch.ours,
        {} if is_refused else peers,
        _against(batch.expected(), batch.sample),
        attention.OUR_ERROR_LIMIT,
    )
