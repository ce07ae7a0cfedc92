"""MQA logits over a paged MXFP4 cache."""

import torch

from mqa_kernels.aiter.arguments import by_block, indices_on, on_stream
from mqa_kernels.aiter.logits import decode_rows, score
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
from mqa_kernels.operators import operator
from mqa_kernels.planning.device_rows import DeviceRows
from mqa_kernels.planning.rows import MAX_CONTEXT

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
    check_choice("kv_block_size", kv_block_size, [_LAYOUT.block_size])
    with on_stream(stream, q_fp4.device):
        clean = out is None or not scheduled
        queries = _queries(q_fp4, q_scale, weights, weight_scale)
        out = _output(out, q_fp4, max_seq_len)
        _flydsl_pa_mqa_logits_fp4(
            out, *queries, kv_cache, kv_scale, block_tables, context_lens, max_seq_len, clean
        )
    return out


@operator("out")
def _flydsl_pa_mqa_logits_fp4(
    out: torch.Tensor,
    q: torch.Tensor,
    q_scales: torch.Tensor,
    weights: torch.Tensor,
    kv_cache: torch.Tensor,
    kv_scale: torch.Tensor,
    block_tables: torch.Tensor,
    context_lens: torch.Tensor,
    width: int,
    clean: bool,
) -> None:
    rows = decode_rows(q, "block_tables", block_tables, context_lens)
    q, cache = q.flatten(0, 1), _wrap_cache(kv_cache, kv_scale)
    score(out, q, q_scales, weights, cache, rows, width, clean, keys_name="max_seq_len")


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
    check_shape("q_fp4", q_fp4.shape, ("rows", "heads", _LAYOUT.key_bytes))
    check_choice("kv_block_size", kv_block_size, [_LAYOUT.block_size])
    with on_stream(stream, q_fp4.device):
        clean = out is None or not scheduled
        queries = _queries(q_fp4, q_scale, weights, weight_scale)
        out = _output(out, q_fp4, max_seq_len)
        _flydsl_pa_mqa_logits_fp4_prefill(
            out, *queries, kv_cache, kv_scale,
            block_tables, row_to_batch, local_starts, local_ends, max_seq_len, clean,
        )  # fmt: skip
    return out


@operator("out")
def _flydsl_pa_mqa_logits_fp4_prefill(
    out: torch.Tensor,
    q: torch.Tensor,
    q_scales: torch.Tensor,
    weights: torch.Tensor,
    kv_cache: torch.Tensor,
    kv_scale: torch.Tensor,
    block_tables: torch.Tensor,
    row_to_batch: torch.Tensor,
    local_starts: torch.Tensor,
    local_ends: torch.Tensor,
    width: int,
    clean: bool,
) -> None:
    rows = DeviceRows.ranges(
        indices_on(q.device, "block_tables", block_tables),
        indices_on(q.device, "row_to_batch", row_to_batch),
        indices_on(q.device, "local_starts", local_starts),
        indices_on(q.device, "local_ends", local_ends),
    )
    check_shape("q_fp4", q.shape, (len(rows), "heads", _LAYOUT.key_bytes))
    cache = _wrap_cache(kv_cache, kv_scale)
    score(out, q, q_scales, weights, cache, rows, width, clean, keys_name="max_seq_len")


def _queries(
    q_fp4: torch.Tensor, q_scale: torch.Tensor, weights: torch.Tensor, weight_scale: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The queries, their scales `[rows, heads, 4]` without AITER's shuffle, and whole weights."""
    check_choice("the dtype of q_fp4", q_fp4.dtype, [torch.uint8])
    check_choice("the dtype of weights", weights.dtype, FLOAT_DTYPES)
    check_float("weight_scale", weight_scale, allow_zero=True)
    *rows, heads, _ = q_fp4.shape
    check_tensor("q_scale", q_scale, (*rows, 1, 4, 16, 4 * -(-heads // 64)), [torch.uint8])
    # From row, group, head % 16, head // 16.
    scales = q_scale.flatten(0, -4).permute(0, 3, 2, 1).flatten(1, 2)[:, :heads]
    return q_fp4, scales.contiguous(), weights.float() * weight_scale


def _output(out: torch.Tensor | None, q_fp4: torch.Tensor, max_seq_len: int) -> torch.Tensor:
    shape = (q_fp4.shape[:-2].numel(), check_int("max_seq_len", max_seq_len, 0, MAX_CONTEXT))
    return q_fp4.new_empty(shape, dtype=torch.float32) if out is None else out


def _wrap_cache(kv_cache: torch.Tensor, kv_scale: torch.Tensor) -> IndexCache:
    check_tensor("kv_cache", kv_cache, ("num_blocks", 1, 4, _LAYOUT.block_size, 16), [torch.uint8])
    check_tensor("kv_scale", kv_scale, kv_cache.shape[:-1], [torch.uint8])
    return IndexCache(_LAYOUT, by_block("kv_cache", kv_cache), by_block("kv_scale", kv_scale))


def _has_schedule(cta_info: torch.Tensor | None, count_name: str, count: int | None) -> bool:
    if (cta_info is None) != (count is None):
        raise InvalidArgument(f"only one of cta_info and {count_name} is set; pass both or neither")
    return cta_info is not None
