"""AITER's call on each workload's data. Copies into the shapes that it takes are not timed."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeAlias

import torch

from benchmarks import attention, index_workloads, latent_workloads
from benchmarks.harness import Run
from mqa_kernels.formats.latent_layout import VALUE_DIM

Find: TypeAlias = Callable[[str], Any]
"""From a function's name to the function: AITER's, or ours of that name."""

MODULES = {
    "deepgemm_fp8_paged_mqa_logits": "aiter.ops.triton.attention.pa_mqa_logits",
    "fp8_mqa_logits": "aiter.ops.triton.attention.fp8_mqa_logits",
    "flydsl_pa_mqa_logits_fp4": "aiter.ops.flydsl.kernels.mqa_logits.pa_mqa_logits_fp4",
    "compute_varctx_schedule": "aiter.ops.flydsl.kernels.mqa_logits.pa_mqa_logits_fp4",
    "top_k_per_row_decode": "aiter.ops.topk",
    "unified_attention": "aiter.ops.triton.attention.unified_attention",
    "pa_decode_gluon": "aiter.ops.triton.gluon.pa_decode_gluon",
    "get_recommended_splits": "aiter.ops.triton.gluon.pa_decode_gluon",
    "mla_decode_fwd": "aiter.mla",
}

_FP4_CHUNK = 256
_DECODE_BLOCK = 16
"""ATOM's, for `pa_decode_gluon`. That does not support our FP8 caches' blocks of 128."""


def in_aiter(name: str) -> Any:
    return getattr(import_module(MODULES[name]), name)


def _ints(values: Any, like: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(values, dtype=torch.int32).to(like.device)


def _filling(out: torch.Tensor, function: Any, /, *arguments: object, **options: object) -> Run:
    def run() -> torch.Tensor:
        function(*arguments, **options)
        return out

    return run


def logits(batch: index_workloads.Batch, find: Find) -> Run:
    work, q, layout, width = batch.workload, batch.q, batch.cache.layout, batch.rows.longest
    if work.ragged:
        function, bounds = find("fp8_mqa_logits"), (batch.rows.starts, batch.rows.ends)
        arguments = (q, *batch.contiguous, batch.weights, *(_ints(x, q) for x in bounds))
        return lambda: function(*arguments, clean_logits=False)
    lens, tables = _ints(work.lens, q), _ints(batch.tables, q)
    q, out = q.unflatten(0, (-1, work.next_n)), q.new_empty(len(q), width, dtype=torch.float32)
    if not layout.fp4:
        cache = batch.blocks.view(len(batch.blocks), layout.block_size, 1, -1)
        return _filling(
            out, find("deepgemm_fp8_paged_mqa_logits"), q, cache, batch.weights, out, lens, tables,
            width, Preshuffle=True, KVBlockSize=layout.block_size,
        )  # fmt: skip
    # From head // 16, head % 16, group.
    q_scales = batch.q_scales.view(*q.shape[:2], 1, 4, 16, 4).transpose(3, 5).contiguous()
    values = batch.cache.values.contiguous().view(-1, 1, 4, layout.block_size, 16)
    scales = batch.cache.scales.contiguous().view(values.shape[:-1])
    # Without a schedule, each call would make one and clear `out`. Our timed calls do neither.
    _, schedule, count = find("compute_varctx_schedule")(lens, _FP4_CHUNK, None, width, work.next_n)
    return _filling(
        out, find("flydsl_pa_mqa_logits_fp4"), q, q_scales, values, scales, tables,
        batch.weights.bfloat16(), lens, width, next_n=work.next_n, block_k=_FP4_CHUNK, out=out,
        cta_info=schedule, total_ctas=count,
    )  # fmt: skip


def select(batch: index_workloads.Batch, find: Find) -> Run:
    score, top_k = logits(batch, find), find("top_k_per_row_decode")
    next_n, lens = batch.workload.next_n, _ints(batch.workload.lens, batch.q)
    indices = lens.new_empty(len(batch.rows), index_workloads.K)

    def run() -> torch.Tensor:
        scores = score()
        top_k(scores, next_n, lens, indices, len(scores), *scores.stride(), index_workloads.K)
        return indices

    return run


def unified_attention(batch: attention.Batch, find: Find) -> Run:
    work, q, out = batch.workload, batch.q, torch.empty_like(batch.q)
    window = (work.window - 1, 0) if work.window else (-1, -1)
    descale = torch.ones(1, device=q.device) if work.dtype.itemsize == 1 else None
    return _filling(
        out, find("unified_attention"), q, batch.keys, batch.values, out,
        _ints(batch.cu_seqlens_q, q), max(work.new_tokens or [1]), _ints(work.lens, q),
        max(work.lens), work.head_dim**-0.5, True, window, _ints(batch.tables, q), 0, None,
        descale, descale,
    )  # fmt: skip


def paged_decode(batch: attention.Batch, find: Find) -> Run:
    work, q, out = batch.workload, batch.q, torch.empty_like(batch.q)
    size, pack = _DECODE_BLOCK, 16 // work.dtype.itemsize
    keys = batch.keys.view(-1, size, work.kv_heads, work.head_dim // pack, pack)
    values = batch.values.view(-1, size // pack, pack, work.kv_heads, work.head_dim)
    cache = keys.permute(0, 2, 3, 1, 4).contiguous(), values.permute(0, 3, 1, 4, 2).contiguous()
    parts = batch.block_size // size
    tables = (batch.tables[:, :, None] * parts + torch.arange(parts)).flatten(1)
    scale = torch.ones(1, device=q.device) if work.dtype.itemsize == 1 else None
    # ATOM's choice of partitions. AITER's window leaves out the query's own key.
    splits = find("get_recommended_splits")(len(work.lens), work.kv_heads)
    partitions, window = ((1, 128), work.window + 1) if work.window else ((splits, 256), 0)
    return _filling(
        out, find("pa_decode_gluon"), out, q, *cache, _ints(work.lens, q),
        _ints(tables, q), work.head_dim**-0.5, 1, *partitions,
        compute_type=work.dtype, key_scale=scale, value_scale=scale, sliding_window=window,
    )  # fmt: skip


def latent_attention(batch: latent_workloads.Batch, find: Find) -> Run:
    """As engines call it on ROCm: each row is a sequence, with a list of pages of one key."""
    q = batch.q.flatten(0, 1)
    if batch.lists:
        [(_, slots)] = batch.lists
        counts = _ints([slots.shape[-1]] * len(q), q)
    else:
        slots, counts = latent_workloads.token_slots(batch.tables), batch.lens
        slots = slots[torch.arange(slots.shape[1], device=q.device) < counts[:, None]]
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    out = q.new_empty(*q.shape[:2], VALUE_DIM, dtype=torch.bfloat16)
    pages = batch.pool.k_cache.flatten(0, 1)[:, None]
    scale = torch.ones(1, device=q.device) if batch.layout.fp8 else None
    return _filling(
        out, find("mla_decode_fwd"), q, pages, out, _ints(range(len(q) + 1), q), offsets,
        slots.flatten(), torch.ones_like(counts), 1,
        sm_scale=latent_workloads.SCORING.softmax_scale, q_scale=scale, kv_scale=scale,
    )  # fmt: skip
