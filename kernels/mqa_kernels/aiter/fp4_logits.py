"""MQA logits over a paged MXFP4 cache."""

from contextlib import AbstractContextManager, nullcontext

import torch

from mqa_kernels.aiter.arguments import by_block
from mqa_kernels.aiter.logits import score
from mqa_kernels.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_float,
    check_int,
    check_shape,
    check_tensor,
)
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.index_layout import IndexLayout
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.planning.rows import MAX_CONTEXT, Rows

_LAYOUT = IndexLayout(format="mxfp4", shuffled=True)


def flydsl_pa_mqa_logits_fp4(
    q_fp4: torch.Tensor,
    q_scale: torch.Tensor,
    kv_cache: torch.Tensor,
    kv_scale: torch.Tensor,
    block_tables: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    max_seq_len: int,
    *,
    weight_scale: float = 1.0,
    next_n: int = 1,
    block_k: int = 256,
    kv_block_size: int = 64,
    num_warps: int = 4,
    parallel_unit_num: int | None = None,
    out: torch.Tensor | None = None,
    cta_info: torch.Tensor | None = None,
    total_ctas: int | None = None,
    stream: torch.cuda.Stream | None = None,
) -> torch.Tensor:
    """Scores `q_fp4` `[batch, next_n, heads, 64]`. Returns float32 `[rows, max_seq_len]`.

    Columns past a row's end are -inf, or left alone if both `out` and `cta_info` are given.
    `block_k`, `num_warps`, `parallel_unit_num` and the contents of `cta_info` are not needed.
    """
    scheduled = _has_schedule(cta_info, "total_ctas", total_ctas)
    check_shape("q_fp4", q_fp4.shape, ("batch", "next_n", "heads", _LAYOUT.key_bytes))
    check_choice("next_n", next_n, [q_fp4.shape[1]])
    check_shape("block_tables", block_tables.shape, (len(q_fp4), "max_blocks"))
    cache = _wrap_cache(kv_cache, kv_scale, kv_block_size)
    with _on_stream(stream, q_fp4.device):
        rows = Rows.decode(block_tables, context_lens, len(q_fp4) * next_n)
        return _score(
            q_fp4, q_scale, weights, weight_scale, cache, rows, max_seq_len, out, scheduled
        )


def flydsl_pa_mqa_logits_fp4_prefill(
    q_fp4: torch.Tensor,
    q_scale: torch.Tensor,
    kv_cache: torch.Tensor,
    kv_scale: torch.Tensor,
    block_tables: torch.Tensor,
    weights: torch.Tensor,
    row_to_batch: torch.Tensor,
    local_starts: torch.Tensor,
    local_ends: torch.Tensor,
    max_seq_len: int,
    *,
    weight_scale: float = 1.0,
    block_k: int = 256,
    kv_block_size: int = 64,
    num_warps: int = 4,
    parallel_unit_num: int = 512,
    out: torch.Tensor | None = None,
    cta_info: torch.Tensor | None = None,
    n_ctas: int | None = None,
    stream: torch.cuda.Stream | None = None,
) -> torch.Tensor:
    """As `flydsl_pa_mqa_logits_fp4`, for `q_fp4` `[rows, heads, 64]` with a range to each row.

    Row r scores the keys `[local_starts[r], local_ends[r])` of sequence `row_to_batch[r]`.
    """
    scheduled = _has_schedule(cta_info, "n_ctas", n_ctas)
    cache = _wrap_cache(kv_cache, kv_scale, kv_block_size)
    with _on_stream(stream, q_fp4.device):
        rows = Rows.ranges(block_tables, row_to_batch, local_starts, local_ends)
        check_shape("q_fp4", q_fp4.shape, (len(rows), "heads", _LAYOUT.key_bytes))
        return _score(
            q_fp4, q_scale, weights, weight_scale, cache, rows, max_seq_len, out, scheduled
        )


def _score(
    q_fp4: torch.Tensor,
    q_scale: torch.Tensor,
    weights: torch.Tensor,
    weight_scale: float,
    cache: IndexCache,
    rows: Rows,
    max_seq_len: int,
    out: torch.Tensor | None,
    scheduled: bool,
) -> torch.Tensor:
    check_choice("the dtype of q_fp4", q_fp4.dtype, [torch.uint8])
    check_choice("the dtype of weights", weights.dtype, FLOAT_DTYPES)
    check_float("weight_scale", weight_scale, allow_zero=True)
    width = check_int("max_seq_len", max_seq_len, rows.longest, MAX_CONTEXT)
    q, q_scales = q_fp4.flatten(0, -3), _natural_scales(q_scale, q_fp4).flatten(0, -3)
    clean = out is None or not scheduled
    if out is None:
        out = q.new_empty((len(rows), width), dtype=torch.float32)
    weights = weights.float() * weight_scale
    score(q, weights, cache, rows, width, out, clean=clean, q_scales=q_scales)
    return out


def _natural_scales(q_scale: torch.Tensor, q_fp4: torch.Tensor) -> torch.Tensor:
    """Undoes AITER's shuffle of the queries' scales. Returns `[..., heads, 4]`."""
    *rows, heads, _ = q_fp4.shape
    check_tensor("q_scale", q_scale, (*rows, 1, 4, 16, 4 * -(-heads // 64)), [torch.uint8])
    head = torch.arange(heads, device=q_scale.device)[:, None]
    group = torch.arange(_LAYOUT.scales_per_key, device=q_scale.device)
    return q_scale[..., group // 4, group % 4, head % 16, head // 16]


def _wrap_cache(kv_cache: torch.Tensor, kv_scale: torch.Tensor, block_size: int) -> IndexCache:
    check_choice("kv_block_size", block_size, [_LAYOUT.block_size])
    check_tensor("kv_cache", kv_cache, ("num_blocks", 1, 4, block_size, 16), [torch.uint8])
    check_tensor("kv_scale", kv_scale, kv_cache.shape[:-1], [torch.uint8])
    return IndexCache(_LAYOUT, by_block("kv_cache", kv_cache), by_block("kv_scale", kv_scale))


def _has_schedule(cta_info: torch.Tensor | None, count_name: str, count: int | None) -> bool:
    if (cta_info is None) != (count is None):
        raise InvalidArgument(f"only one of cta_info and {count_name} is set; pass both or neither")
    return cta_info is not None


def _on_stream(stream: object, device: torch.device) -> AbstractContextManager[object]:
    if stream is None:
        return nullcontext()
    if not isinstance(stream, torch.cuda.Stream) or stream.device != device:
        raise InvalidArgument(f"stream is {stream!r}; it must be a torch.cuda.Stream on {device}")
    return torch.cuda.stream(stream)
