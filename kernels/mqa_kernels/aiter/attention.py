"""Causal attention over a paged KV cache."""

from collections.abc import Sequence

import numpy as np
import torch

from mqa_kernels.aiter.arguments import INT32_MAX, check_count, check_output, check_unset, scalar
from mqa_kernels.aiter.kv_cache import with_token_scales, wrap_kv_cache
from mqa_kernels.attention.attend import attend
from mqa_kernels.attention.cache import KVCache
from mqa_kernels.attention.plan import AttentionPlan, plan_attention, suits_paged_decode
from mqa_kernels.attention.scoring import Scoring
from mqa_kernels.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_int,
    check_prefix_sums,
    check_same_device,
    check_tensor,
    host_indices,
)
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.floats import FP8_BY_DTYPE
from mqa_kernels.formats.kv_layout import KVOrder
from mqa_kernels.planning.rows import Rows

_DTYPES = (*FLOAT_DTYPES, *FP8_BY_DTYPE)


def unified_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    max_seqlen_q: int,
    seqused_k: torch.Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: Sequence[int],
    block_table: torch.Tensor,
    softcap: float,
    q_descale: torch.Tensor | None,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
    q_scales: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    output_scale: torch.Tensor | None = None,
    qq_bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    shuffled_kv_cache: bool = False,
    skip_reduce: bool = False,
) -> torch.Tensor:
    """Attends `q` `[tokens, heads, head_dim]`, prefill and decode alike. Fills and returns `out`.

    A query sees `window_size[0] + 1` keys, its own among them, or all if that is not positive.
    If `max_seqlen_q` is 1, token b belongs to sequence b. Rows past the last sequence are left.
    """
    check_choice("causal", causal, [True])
    check_unset("qq_bias", qq_bias, "a bias among the new tokens is not supported")
    check_unset("skip_reduce", skip_reduce, "partial results are not returned")
    check_unset("q_scales", q_scales, "NVFP4 is not supported")
    if torch.uint8 in (q.dtype, k.dtype, v.dtype):
        raise InvalidArgument(
            "q, k or v is uint8, which means NVFP4 and is not supported; view FP8 bytes as FP8"
        )
    check_tensor("q", q, ("tokens", "heads", "head_dim"), _DTYPES)
    check_output("out", out, q.shape, _DTYPES, q.device)
    check_choice("the length of window_size", len(window_size), [2])
    left = check_int("window_size[0]", window_size[0], -INT32_MAX, INT32_MAX - 1)
    window = left + 1 if left >= 0 else None

    offsets = host_indices("cu_seqlens_q", cu_seqlens_q, (len(block_table) + 1,))
    if max_seqlen_q == 1:
        offsets = np.arange(len(offsets)).clip(max=len(q))
    check_prefix_sums("cu_seqlens_q", offsets, len(q))
    rows = Rows.prefill(block_table, seqused_k, offsets)
    cache = wrap_kv_cache(k, v, "shuffled" if shuffled_kv_cache else "plain")
    scoring = Scoring(
        softmax_scale=softmax_scale,
        softcap=softcap,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        q_descale=scalar("q_descale", q_descale),
        k_descale=scalar("k_descale", k_descale),
        v_descale=scalar("v_descale", v_descale) / scalar("output_scale", output_scale),
    )
    plan = plan_attention(cache, rows, heads=q.shape[1], window=window)
    _attend_into(out[: len(rows)], q[: len(rows)], cache, plan, scoring)
    return out


def pa_decode_gluon(
    output: torch.Tensor,
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    context_lengths: torch.Tensor,
    block_tables: torch.Tensor,
    softmax_scale: float,
    query_length: int,
    max_context_partition_num: int,
    context_partition_size: int = 256,
    compute_type: torch.dtype = torch.bfloat16,
    query_scale: torch.Tensor | None = None,
    key_scale: torch.Tensor | None = None,
    value_scale: torch.Tensor | None = None,
    exp_sums: torch.Tensor | None = None,
    max_logits: torch.Tensor | None = None,
    temporary_output: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    sliding_window: int = 0,
    ps: bool = True,
) -> None:
    """Attends `query` `[batch * query_length, heads, head_dim]` into `output`.

    `max_context_partition_num`, `compute_type` and the three scratch buffers are not needed.

    Args:
        query_scale: one element, or `[rows, heads, 1]`.
        key_scale, value_scale: one element each, or `[num_blocks, kv_heads, block_size, 1]`.
        sliding_window: as in AITER, a query sees `sliding_window - query_length` keys. Without
            `ps`, and with blocks no longer than `context_partition_size`, it sees `sliding_window`.
    """
    check_unset("alibi_slopes", alibi_slopes, "AITER ignores it here, so call unified_attention")
    num_rows = len(block_tables) * check_count("query_length", query_length)
    check_tensor("query", query, (num_rows, "heads", "head_dim"), _DTYPES)
    check_output("output", output, query.shape, FLOAT_DTYPES, query.device)
    heads = query.shape[1]
    order: KVOrder = "shuffled" if value_cache.ndim == 5 else "shuffled_keys"
    cache = wrap_kv_cache(key_cache, value_cache, order)

    if query_scale is not None and query_scale.numel() != 1:
        check_tensor("query_scale", query_scale, (num_rows, heads, 1), [torch.float32])
        check_same_device(query.device, query_scale=query_scale)
        query, query_scale = query.float() * query_scale, None
    if key_scale is not None and value_scale is not None and key_scale.numel() != 1:
        shape = (cache.num_blocks, cache.layout.kv_heads, cache.layout.block_size, 1)
        check_tensor("key_scale", key_scale, shape, [torch.float32])
        check_tensor("value_scale", value_scale, shape, [torch.float32])
        cache = with_token_scales(cache, key_scale.contiguous(), value_scale.contiguous())
        key_scale = value_scale = None
    scoring = Scoring(
        softmax_scale=softmax_scale,
        sinks=sinks,
        q_descale=scalar("query_scale", query_scale),
        k_descale=scalar("key_scale", key_scale),
        v_descale=scalar("value_scale", value_scale),
    )

    # All but one of AITER's kernels start the window as if the queries followed the context.
    exact = not ps and cache.layout.block_size <= context_partition_size
    window = _decode_window(sliding_window, lost_keys=0 if exact else query_length)
    rows = Rows.decode(block_tables, context_lengths, num_rows)
    paged = suits_paged_decode(rows, heads, cache.layout)
    plan = plan_attention(
        cache, rows, heads=heads, window=window, kernel="paged_decode" if paged else "unified"
    )
    _attend_into(output, query, cache, plan, scoring)


def _decode_window(sliding_window: int, lost_keys: int) -> int | None:
    if check_int("sliding_window", sliding_window, -INT32_MAX, INT32_MAX) <= 0:
        return None
    if sliding_window <= lost_keys:
        raise InvalidArgument(
            f"sliding_window is {sliding_window}, which shows a query no key; "
            f"it must be 0 or above query_length, {lost_keys}"
        )
    return sliding_window - lost_keys


def _attend_into(
    out: torch.Tensor, q: torch.Tensor, cache: KVCache, plan: AttentionPlan, scoring: Scoring
) -> None:
    """The kernels write contiguous floats. Any other output takes a second step."""
    if fp8 := FP8_BY_DTYPE.get(out.dtype):
        exact = attend(q, cache, plan, scoring, out=out.new_empty(out.shape, dtype=torch.float32))
        out.view(torch.uint8).copy_(fp8.encode(exact.output))
    elif out.is_contiguous():
        attend(q, cache, plan, scoring, out=out)
    else:
        out.copy_(attend(q, cache, plan, scoring, out=out.new_empty(out.shape)).output)
